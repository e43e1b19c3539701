"""One pass of a function without arguments, differentiated in the variables that it reads."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_scopes import Scope, current_values, stored_value
from kgrad._core.linearization import Linearization
from kgrad._core.passes import tracing
from kgrad._core.structures import describe, distinct
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._function.detours import without_detours
from kgrad._operators.auxiliary import Carrier, split_aux
from kgrad._rules.scaling import own_scales

#: Returns scalars to differentiate, and anything else.
Losses = Callable[..., tuple[list[Tensor], Any]]


class WeightPass:
    """`f(*inputs) -> (y, aux)` at the present `weights`. Call `finish` after the last pull.

    A tensor that was computed outside `f` is a constant, on every back end.

    Args:
        inputs: Tensors that are differentiated too. Their gradients come before the weights'.
        half: Whether pulls recover what float16 would flush to zero.
        apart: Whether there are several losses, each to be pulled back alone.
        finds_detours: Whether to refuse a path through NumPy on torch, which slows each op.
    """

    def __init__(
        self,
        f: Losses,
        weights: Sequence[keras.Variable],
        inputs: Sequence[Tensor] = (),
        *,
        half: bool | None = False,
        apart: bool = False,
        finds_detours: bool = True,
    ) -> None:
        self._weights, self._scope = weights, Scope()
        values, runs, carrier = current_values(weights), [], Carrier()
        is_watched = steps.watches_variables and all(
            value is stored_value(weight) for weight, value in zip(weights, values)
        )

        def run(point: list[Tensor]) -> Structure:
            scope = Scope(zip(weights, point[len(inputs) :]), in_place=True)
            if is_watched:
                y, aux = f(*point)
            else:
                with tracing(of_weights=True), scope:
                    y, aux = f(*point[: len(inputs)])
            runs.append((aux, scope))
            return y

        def with_tensors(values: list[Tensor]) -> tuple[Structure, Any]:
            y = without_detours(run, values) if finds_detours else run(values)
            aux, self._scope = runs[0]
            return y, (carrier.tensors_of(aux), self._scope.effects())

        point, variables = ([*inputs], weights) if is_watched else ([*inputs, *values], ())
        self._linearized = Linearization(
            with_tensors, point, variables=variables, half=half, apart=apart
        )
        carried, self._effects = self._linearized.aux
        self.aux = carrier.rebuilt(carried, steps.released)
        self.y = list(map(steps.released, self._linearized.y))

    def pull(
        self,
        upstreams: Sequence[Tensor | None],
        is_last: bool,
        wanted: Sequence[bool] | None = None,
    ) -> list[Tensor | None]:
        """A gradient for each weight, or `None` where there is no path or it is not `wanted`."""
        self._linearized.wanted = wanted
        is_last &= not self._linearized.is_scaled
        with native.last_pull() if is_last else contextlib.nullcontext():
            gradients = self._linearized.pull(upstreams)
        return [g if on else None for g, on in zip(gradients, self._linearized.connected)]

    def finish(self) -> None:
        """Make the assignments of `f`. On torch they would spoil what a later pull reads."""
        values, losses = (list(map(steps.released, each)) for each in self._effects)
        self._scope.replay((values, losses))


def losses_and_gradients(
    f: Losses,
    parts: Sequence[Sequence[keras.Variable]],
    scales: Sequence[Any] = (None,),
    share: Tensor | None = None,
    **options: Any,
) -> tuple[list[Tensor], Any, list[list[Tensor | None]]]:
    """The losses, the auxiliary result, and the gradients of each loss times its scale.

    Each loss has its own list of weights and its own scale, unless there is just one for all.
    `share` is by how much a replica's mean overweights its rows, which a clipping rule must undo.
    """
    weights = distinct(itertools.chain(*parts))
    with own_scales() as set_scale:
        run, gradients = WeightPass(f, weights, (), **options), []
    for at, (loss, (part, scale)) in enumerate(zip(run.y, itertools.cycle(zip(parts, scales)))):
        upstreams = [None] * len(run.y)
        upstreams[at] = ops.ones_like(loss) if scale is None else scale
        set_scale(scale if share is None else share * (1 if scale is None else scale))
        wanted = set(map(id, part))
        flags = [id(weight) in wanted for weight in weights]
        found = dict(zip(map(id, weights), run.pull(upstreams, at == len(run.y) - 1, flags)))
        gradients.append([found[id(weight)] for weight in part])
    for at, part in enumerate(parts):
        if all(gradient is None for each in gradients[at :: len(parts)] for gradient in each):
            raise ValueError(
                f"The loss depends on none of the weights, such as '{part[0].path}'. Call the "
                "model inside the function: what was computed outside it is a constant. "
                "`stop_gradient`, rounding and `argmax` also cut the path."
            )
    run.finish()
    return run.y, run.aux, gradients


def one_loss(f: Callable[[], Any], has_aux: bool) -> Losses:
    """The user's function of one loss, checked."""
    _require_function(f)

    def losses() -> tuple[list[Tensor], Any]:
        value, aux = split_aux(f()) if has_aux else (f(), None)
        return [_require_scalar(value)], aux

    return losses


def several_losses(f: Callable[[], Any], has_aux: bool, count: int | None = None) -> Losses:
    _require_function(f)

    def losses() -> tuple[list[Tensor], Any]:
        values, aux = split_aux(f()) if has_aux else (f(), None)
        is_list = isinstance(values, list | tuple if count else list)
        if not is_list or not values or len(values) != (count or len(values)):
            each = f", one for each of the {count} parts" if count else ""
            raise ValueError(
                f"`f` must return a list of losses{each}. It returned {describe(values)}."
            )
        return list(map(_require_scalar, values)), aux

    return losses


def _require_function(f: Any) -> None:
    if not callable(f) or isinstance(f, keras.Layer):
        raise TypeError(
            "`f` must be a function without arguments that computes the loss, as in `lambda: "
            "loss(y, model(x))`. A loss that was computed outside it has no gradient. "
            f"Received: f={describe(f)}"
        )


def _require_scalar(value: Any) -> Tensor:
    if isinstance(value, keras.Variable):
        value = native.read(value)
    if ops.is_tensor(value) and is_float(value) and not len(value.shape):
        return value
    remedy = "Take `ops.mean` over the batch, and compute it with `keras.ops`."
    if isinstance(value, tuple):
        remedy = "To return more beside it, pass `has_aux=True`."
    kind = getattr(value, "dtype", type(value).__name__)
    raise ValueError(
        f"The loss must be a scalar tensor of floats. {remedy} "
        f"Received: {describe(value)}, of type {kind}"
    )
