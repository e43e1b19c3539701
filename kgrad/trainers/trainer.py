"""A model whose training step is written once, for TensorFlow, JAX and torch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kgrad._analysis.dry_runs import ensure_built
from kgrad._analysis.steps import TRAIN
from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_training import clear_losses
from kgrad._core.calling import call_model, trains_in_fit
from kgrad._core.passes import running
from kgrad._core.plain_layers import first_order, suitable_kernels
from kgrad._core.protocols import Handed, TakesSteps
from kgrad._core.structures import describe
from kgrad._core.tensors import shapes_agree
from kgrad._core.types import Config, Structure
from kgrad._function.loss import compute_loss
from kgrad._operators.weight_pass import Losses, losses_and_gradients, one_loss, several_losses
from kgrad._structure.layer_tree import all_layers, lacks_weights, uses_dtype
from kgrad.trainers._added_losses import keeping_terms, take_earlier_terms
from kgrad.trainers._constructor import make_functional
from kgrad.trainers._fitting import TRAINING
from kgrad.trainers._handing import first_gradients
from kgrad.trainers._optimizers import (
    OptimizerGroup,
    Part,
    advice_on_attributes,
    holders_of,
    optimizer_for,
    weights_of,
)
from kgrad.trainers._plan import rehearse_eagerly
from kgrad.trainers._saving import Saved
from kgrad.trainers._step import current, mean_over_replicas
from kgrad.trainers._variables import changing, noting_reads

Gradients = list[Tensor | None]
Parts = Part | list[str] | tuple[str, ...]


@keras.saving.register_keras_serializable(package="kgrad")
class Trainer(Saved, TakesSteps):
    """A `keras.Model` with a training step of your own, the same on every back end.

    Override `training_step`, then `compile` and `fit` as ever. Keep networks, variables and seed
    generators as attributes. The step may read and assign any of them, and needs no `call`.

    On TensorFlow and JAX the step is compiled, so branch on a tensor with `keras.ops.cond`. The
    step follows changes to the Python values that it reads, but may not change them itself.

    Args:
        *args: As for `keras.Model`: `inputs` and `outputs` make a Functional model.
        **kwargs: The same.

    Examples:
        >>> class Line(kgrad.Trainer):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)
        ...
        ...     def training_step(self, data):
        ...         x, y = data
        ...         return {"error": self.update(lambda: ops.mean((self.net(x) - y) ** 2))}
        >>> model = Line()
        >>> model.compile(keras.optimizers.SGD(0.25))
        >>> model.fit(np.ones((4, 1)), np.full((4, 1), 2.0), epochs=2, verbose=0).history
        {'error': [4.0, 1.0]}
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        graph = [*args, *(kwargs[name] for name in ("inputs", "outputs") if name in kwargs)]
        if len(graph) == 2:
            make_functional(self, *graph)
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, ours in (("train_step", "training_step"), ("test_step", "evaluation_step")):
            if name in vars(cls):
                raise TypeError(
                    f"{cls.__name__} defines `{name}`, which differs from one back end to the "
                    f"next. In a `kgrad.Trainer`, define `{ours}(self, data)` instead."
                )

    def training_step(self, data: Structure) -> dict[str, Tensor]:
        """Train on one batch. By default this is the step of stock `fit`.

        Args:
            data: `x`, `(x, y)` or `(x, y, sample_weight)`, as tensors.

        Returns:
            Logs by name. `fit` logs a metric's result as it is, and the mean of any other scalar
            over the epoch's rows. It adds the other metrics that the step has updated.
        """
        if not self._has_call():
            raise NotImplementedError(
                f"{type(self).__name__} must define `training_step(self, data)`, or a `call`."
            )
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def loss() -> tuple[Tensor, Structure]:
            y_pred = call_model(self, x, trains_in_fit(self) or None)
            return compute_loss(self, x, y, y_pred, sample_weight, True), y_pred

        value, y_pred = self.update(loss, has_aux=True)
        return {"loss": value, **self.compute_metrics(x, y, y_pred, sample_weight)}

    def evaluation_step(self, data: Structure) -> dict[str, Tensor]:
        """The same for `evaluate` and validation. By default: the compiled loss and metrics."""
        if not self._has_call():
            raise self._no_evaluation()
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = call_model(self, x, False if trains_in_fit(self) else None)
        loss = compute_loss(self, x, y, y_pred, sample_weight, False)
        return {"loss": loss, **self.compute_metrics(x, y, y_pred, sample_weight)}

    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`, but `optimizer` may be a dict.

        Args:
            optimizer: One optimizer, for all trainable weights, or a dict of them. A key names the
                attribute that holds what its optimizer trains: a layer, a variable or a list.
            *args: As for `keras.Model.compile`. The loss is optional.
            **kwargs: The same.
        """
        chosen = optimizer_for(self, optimizer, kwargs.pop("auto_scale_loss", True))
        super().compile(chosen, *args, **kwargs, auto_scale_loss=False)
        self._trainer_state.has_default_optimizer = (
            isinstance(optimizer, str) and optimizer == "rmsprop"
        )
        self._trainer_state.forget_steps()
        self._forget_prepared()

    def compile_from_config(self, config: Config) -> None:
        if type(self).compile is not Trainer.compile:
            super().compile_from_config(config)  # This says what such a subclass must do.
        else:
            self.compile(**keras.saving.deserialize_keras_object(config), auto_scale_loss=False)

    @property
    def optimizers(self) -> dict[Part, keras.Optimizer]:
        """The optimizers by their parts. A lone optimizer has the key `None`."""
        if not self.compiled:
            return {}
        if isinstance(self.optimizer, OptimizerGroup):
            return dict(zip(self.optimizer.parts, self.optimizer.members))
        return {None: self.optimizer}

    @property
    def losses(self) -> list[Tensor]:
        """As in Keras. A network that is called twice for one loss adds its terms both times."""
        return [*take_earlier_terms(self), *super().losses]

    @native.untraced
    def compute_gradients(
        self, f: Callable[[], Any], part: Parts = None, *, has_aux: bool = False
    ) -> tuple[Any, Any]:
        """The loss `f()` and its gradients, as from `kgrad.ops.value_and_weight_gradient`.

        They are free of loss scaling, and on several devices they are those of the whole batch.

        Args:
            f: A function without arguments, which returns a mean over the batch.
            part: A key of the compiled optimizers. With one optimizer, leave it out. With a list
                of keys, `f` runs once and returns a loss for each, and each part gets the gradient
                of its own.
            has_aux: Whether `f` returns `(loss, aux)`.

        Returns:
            `(loss, gradients)`, or `((loss, aux), gradients)`, with a gradient for each trainable
            weight of the part. For a list of parts, `loss` and `gradients` are lists in its order.
        """
        if isinstance(part, list | tuple):
            losses = several_losses(f, has_aux, _require_parts(part))
            values, aux, gradients = self._differentiate(losses, part, apart=True)
            return (values, aux) if has_aux else values, gradients
        (value,), aux, (found,) = self._differentiate(one_loss(f, has_aux), [part])
        return (value, aux) if has_aux else value, found

    @native.untraced
    def compute_task_gradients(
        self, f: Callable[[], Any], part: Part = None, *, has_aux: bool = False
    ) -> tuple[Any, list[Gradients]]:
        """`compute_gradients` for an `f` that returns a list of losses, from one forward pass.

        Returns:
            `(losses, gradients)`, or `((losses, aux), gradients)`, with a list of gradients for
            each loss.
        """
        values, aux, gradients = self._differentiate(several_losses(f, has_aux), [part], apart=True)
        return (values, aux) if has_aux else values, gradients

    @native.untraced
    def apply_gradients(self, gradients: Sequence[Any], part: Parts = None) -> None:
        """Take one step of an optimizer.

        Args:
            gradients: One for each trainable weight of the part, or `None` to leave it alone.
                On several devices, their mean is applied.
            part: As in `compute_gradients`. For a list, `gradients` has such a list for each.
        """
        pairs = _by_part(gradients, part)
        for each, name in pairs:
            _require_one_each(each, weights_of(self, self._optimizer_of(name)[0]))
        for each, name in pairs:
            self._apply(mean_over_replicas(each), name)

    @native.untraced
    def update(self, f: Callable[[], Any], part: Parts = None, *, has_aux: bool = False) -> Any:
        """`compute_gradients`, then `apply_gradients`.

        Returns:
            What `f` returned: the loss before the step, or `(loss, aux)`.
        """
        result, gradients = self.compute_gradients(f, part, has_aux=has_aux)
        for each, name in _by_part(gradients, part):
            self._apply(each, name)
        return result

    @property
    def _has_own_step(self) -> bool:
        return not type(self).training_step.__module__.startswith("kgrad.")

    def _handed_gradients(self, batch: Structure) -> Handed:
        step, roots = functools.partial(self._logs, TRAINING), functools.partial(self._roots, TRAIN)
        run = functools.partial(rehearse_eagerly, self, step, roots, batch)
        return first_gradients(self, run, self._step_optimizer)

    def _differentiate(
        self, f: Losses, parts: Sequence[Part], apart: bool = False
    ) -> tuple[list[Tensor], Any, list[Gradients]]:
        """Each loss is differentiated in its own part, or all in the same if there is only one."""
        step, (parts, optimizers) = current.step, zip(*map(self._optimizer_of, parts))
        weights = [self._built_weights(part, f) for part in parts]
        clear_losses(self)

        def losses() -> tuple[list[Tensor], Any]:
            layers = all_layers(self)
            noting = noting_reads(step.reads) if step.is_first else contextlib.nullcontext()
            with suitable_kernels(layers), keeping_terms(self, layers), noting:
                return f()

        if step.is_rehearsal and steps.is_tracing():  # Nobody can see these gradients.
            values, aux = losses()
            zeros = [[ops.zeros(tuple(w.shape), w.dtype) for w in each] for each in weights]
            return values, aux, [list(each) for _, each in zip(values, itertools.cycle(zeros))]
        # Only an optimizer that steps can lower its scale after an overflow.
        scales = [_loss_scale(optimizer) if step.is_training else None for optimizer in optimizers]
        with first_order(step.is_managed and not apart):
            values, aux, gradients = losses_and_gradients(
                losses,
                weights,
                scales,
                step.sum_factor,
                half=not step.is_training and uses_dtype(self, "float16"),
                apart=apart,
                finds_detours=step.is_first or not step.is_managed,
            )
        means = [
            mean_over_replicas([value, *_scaled(each, *of_part, -1)])
            for value, each, of_part in zip(
                values, gradients, itertools.cycle(zip(weights, scales))
            )
        ]
        return [each[0] for each in means], aux, [each[1:] for each in means]

    def _apply(self, gradients: Gradients, part: Part) -> None:
        step = current.step
        if running.traces or not step.is_training:
            raise ValueError(
                "An optimizer cannot step in `evaluation_step`, in a function that is being "
                "differentiated, or under `using_weights`. To try other weights there, compute "
                "them from the gradients, and give them to `kgrad.ops.using_weights`."
            )
        part = self._optimizer_of(part)[0]
        if step.applied is None:
            self._step_optimizer(gradients, part)
            return
        step.applied.append(part)
        self._trainer_state.thawed.setdefault(part, set()).update(map(id, weights_of(self, part)))
        if step.on_apply is not None:
            step.on_apply(gradients, part)

    def _step_optimizer(self, gradients: Gradients, part: Part) -> None:
        weights, optimizer = weights_of(self, part), self.optimizers[part]
        with changing([*weights, *optimizer.variables]):
            steps.apply(optimizer, _scaled(gradients, weights, _loss_scale(optimizer), 1), weights)

    def _optimizer_of(self, part: Part) -> tuple[Part, keras.Optimizer]:
        optimizers = self.optimizers
        if not optimizers:
            raise ValueError(f"Call `compile` with an optimizer before '{self.name}' can train.")
        if part is None and len(optimizers) == 1:
            if self._trainer_state.has_default_optimizer and (advice := advice_on_attributes(self)):
                raise ValueError(f"The step would use Keras's default optimizer.{advice}")
            return next(iter(optimizers.items()))
        if not isinstance(part, str) or part not in optimizers:
            expected = f"be one of the keys of `optimizer`, {list(optimizers)}"
            if None in optimizers:
                expected = "be left out, unless `compile` is given a dict of optimizers"
            raise ValueError(
                f"`part` must {expected}. Received: part={part!r}{advice_on_attributes(self)}"
            )
        return part, optimizers[part]

    def _built_weights(self, part: Part, f: Callable[[], Any]) -> list[keras.Variable]:
        step = current.step
        if step.is_rehearsal or not step.is_managed:
            for holder in holders_of(self, part):
                if isinstance(holder, keras.Layer) and lacks_weights(holder):
                    ensure_built(holder, f)
        if not (weights := weights_of(self, part)):
            raise ValueError(
                f"{part or self.name!r} has no trainable weights. It is frozen, or the function "
                "does not call it."
            )
        return weights

    def _require_evaluation(self) -> None:
        if type(self).evaluation_step is Trainer.evaluation_step and not self._has_call():
            raise self._no_evaluation()

    def _no_evaluation(self) -> Exception:
        return NotImplementedError(
            f"To evaluate or validate, {type(self).__name__} must define `evaluation_step(self, "
            "data)`, or a `call` and a compiled loss."
        )


def _loss_scale(optimizer: keras.Optimizer) -> Tensor | None:
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if not is_dynamic and optimizer.loss_scale_factor is None:
        return None
    return optimizer.scale_loss(ops.ones((), "float32"))


def _scaled(
    gradients: Gradients, weights: list[keras.Variable], scale: Tensor | None, power: int
) -> Gradients:
    """Each gradient times `scale ** power`. A float8 layer's are statistics, and have no scale."""
    if scale is None:
        return gradients
    factor = scale if power > 0 else 1 / scale
    return [
        g if g is None or weight.overwrite_with_gradient else g * ops.cast(factor, g.dtype)
        for g, weight in zip(gradients, weights)
    ]


def _require_parts(parts: Sequence[Part]) -> int:
    if not parts or len(set(map(str, parts))) < len(parts):
        raise ValueError(f"A list of parts must name each one once. Received: part={parts!r}")
    return len(parts)


def _by_part(gradients: Any, part: Parts) -> list[tuple[Any, Part]]:
    if not isinstance(part, list | tuple):
        return [(gradients, part)]
    if not isinstance(gradients, list | tuple) or len(gradients) != _require_parts(part):
        raise ValueError(
            f"`gradients` must have a list for each of the parts {list(part)}. "
            f"Received: {describe(gradients)}"
        )
    return list(zip(gradients, part))


def _require_one_each(gradients: Any, weights: list[keras.Variable]) -> None:
    if not isinstance(gradients, list | tuple) or len(gradients) != len(weights):
        raise ValueError(
            f"`gradients` must be a list with one entry for each of the part's {len(weights)} "
            f"trainable weights, without the weights. Received: {describe(gradients)}"
        )
    for gradient, weight in zip(gradients, weights):
        shape = getattr(gradient, "shape", None)
        if gradient is not None and (shape is None or not shapes_agree(shape, weight.shape)):
            raise ValueError(
                f"The gradient for '{weight.path}' must have its shape, {tuple(weight.shape)}. "
                f"Is it from another part? Received: {describe(gradient)}"
            )
