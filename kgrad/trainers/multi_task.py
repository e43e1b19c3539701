"""Training on several outputs whose gradients conflict or differ in size.

It uses only kgrad's public names, so a copy of this file is a start for a method of your own.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kgrad.trainers.model_trainer import ModelTrainer

Tensor = Any
_METHODS = ("pcgrad", "config", "norm")
# In float32, a smaller eigenvalue of the tasks' cosines cannot be told from zero.
_RANK_TOLERANCE = 1e-5


@keras.saving.register_keras_serializable(package="kgrad")
class MultiTask(ModelTrainer):
    """Trains `model` with each output's weighted loss as a task of its own.

    Regularizers and penalties are added as they are. It logs `gradient_cosine`, the lowest cosine
    of any two tasks' gradients in the shared weights, or 1 if no two tasks have such a gradient.

    Args:
        model: The model to train, which may be `Regularized`.
        method: How the gradients combine in the weights that several tasks reach. A weight that
            one task reaches keeps that gradient, except with "norm".

            - "pcgrad" takes from each what conflicts with another, and adds them up (Yu and
              others, 2020).
            - "config" moves at the same angle to all of them (Liu, Chu and Thuerey, 2025).
            - A function gives the tasks' weights, `(tasks,)`, from their Gram matrix.
            - "norm" weights each whole task so that all have about the same gradient norm
              (after Wang, Teng and Perdikaris, 2021).
        seed: For the random order in which "pcgrad" goes through the tasks.
        **kwargs: As for `ModelTrainer`.

    Examples:
        >>> x = keras.Input((2,))
        >>> shared = keras.layers.Dense(4, "tanh")(x)
        >>> net = keras.Model(x, [keras.layers.Dense(1, name=name)(shared) for name in "ab"])
        >>> model = kgrad.MultiTask(net, method="config")
        >>> model.compile("adam", ["mse", "mae"])
        >>> sorted(model.fit(np.ones((4, 2)), [np.ones(4), np.zeros(4)], verbose=0).history)
        ['a_loss', 'b_loss', 'gradient_cosine', 'loss']
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        method: str | Callable[[Tensor], Tensor] = "pcgrad",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not callable(method) and method not in _METHODS:
            raise ValueError(
                f"`method` must be one of {list(_METHODS)}, or a function of the Gram matrix. "
                f"Received: method={method!r}"
            )
        super().__init__(model, **kwargs)
        self.method, self.seed_generator = method, keras.random.SeedGenerator(seed)
        if method == "norm":
            self.balance = _Balance(dtype="float32", name="balance")

    def training_step(self, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def losses() -> tuple[list[Tensor], tuple[Any, int]]:
            y_pred = self(x, training=True)
            of_tasks, added = self.compute_loss_terms(x, y, y_pred, sample_weight)
            return of_tasks + ([sum(added)] if added else []), (y_pred, len(of_tasks))

        (values, (y_pred, tasks)), gradients = self.compute_task_gradients(losses, has_aux=True)
        # What a float8 layer gets in place of some gradients is a statistic, which is no direction.
        is_statistic = [weight.overwrite_with_gradient for weight in self.trainable_weights]
        statistics = list(zip(*gradients))
        gradients = [[None if on else g for g, on in zip(each, is_statistic)] for each in gradients]
        by_weight = list(zip(*gradients))
        is_shared = [sum(g is not None for g in each[:tasks]) > 1 for each in by_weight]
        gram = _gram([each for each, on in zip(by_weight, is_shared) if on], tasks)
        if self.method == "norm":
            factors = self.balance(ops.stack([_norm(each) for each in gradients[:tasks]]))
        else:
            factors = self._factors(gram)
        combined = [
            _weighted_sum(each, ops.unstack(factors) if on or self.method == "norm" else [])
            for each, on in zip(by_weight, is_shared)
        ]
        self.apply_gradients(
            [_largest(s) if on else g for g, s, on in zip(combined, statistics, is_statistic)]
        )
        metrics = self.compute_metrics(x, y, y_pred, sample_weight)
        return {"loss": sum(values), "gradient_cosine": _lowest_cosine(gram), **metrics}

    def _factors(self, gram: Tensor) -> Tensor:
        if self.method == "pcgrad":
            return _pcgrad(gram, self.seed_generator)
        factors = ops.convert_to_tensor((self.method if callable(self.method) else _config)(gram))
        if tuple(factors.shape) != tuple(gram.shape[:1]):
            raise ValueError(
                f"`method` must return one weight for each of the {gram.shape[0]} tasks. "
                f"Received shape: {tuple(factors.shape)}"
            )
        return factors


def _gram(by_weight: list[tuple[Tensor | None, ...]], tasks: int) -> Tensor:
    """The tasks' dot products. After an overflow, zeros: the optimizer will skip that step."""
    gram = ops.zeros((tasks, tasks), "float32")
    for gradients in by_weight:
        like = next(gradient for gradient in gradients if gradient is not None)
        filled = [ops.zeros_like(like) if g is None else g for g in gradients[:tasks]]
        rows = ops.cast(ops.reshape(ops.stack(filled), (tasks, -1)), "float32")
        gram += ops.matmul(rows, ops.transpose(rows))
    return ops.where(ops.all(ops.isfinite(gram)), gram, 0.0)


def _norm(gradients: list[Tensor | None]) -> Tensor:
    squares = [ops.sum(ops.square(ops.cast(g, "float32"))) for g in gradients if g is not None]
    return ops.sqrt(sum(squares, ops.zeros((), "float32")))


def _weighted_sum(gradients: tuple[Tensor | None, ...], factors: list[Tensor]) -> Tensor | None:
    """A gradient beyond the `factors` counts as it is."""
    terms = [
        gradient * ops.cast(factors[at], gradient.dtype) if at < len(factors) else gradient
        for at, gradient in enumerate(gradients)
        if gradient is not None
    ]
    return functools.reduce(ops.add, terms) if terms else None


def _largest(statistics: tuple[Tensor | None, ...]) -> Tensor | None:
    present = [each for each in statistics if each is not None]
    return functools.reduce(ops.maximum, present) if present else None


def _cosines(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix of cosines, with zeros for a task that has no gradient, and the norms."""
    norms = ops.sqrt(ops.diagonal(gram))
    return ops.divide_no_nan(gram, ops.outer(norms, norms)), norms


def _lowest_cosine(gram: Tensor) -> Tensor:
    cosines, norms = _cosines(gram)
    return ops.clip(ops.min(ops.where(ops.outer(norms, norms) > 0, cosines, 1.0)), -1, 1)


def _pcgrad(gram: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
    """Row i of `mixes` holds task i's projected gradient, as factors of the original ones."""
    tasks = gram.shape[0]
    mixes = own = ops.eye(tasks, dtype="float32")
    orders = ops.argsort(keras.random.uniform((tasks, tasks), dtype="float32", seed=seed))
    for turn in ops.unstack(ops.one_hot(orders, tasks, dtype="float32"), axis=1):
        conflicts = ops.minimum(ops.matmul(mixes, gram), 0) * turn * (1 - own)
        mixes = mixes - ops.divide_no_nan(conflicts, ops.diagonal(gram))
    return ops.sum(mixes, axis=0)


def _config(gram: Tensor) -> Tensor:
    """The direction has the dot product 1 with each unit gradient, or as near as can be.

    The step is as long as the gradients' projections on it together.
    """
    cosines, norms = _cosines(gram)
    values, vectors = ops.linalg.eigh(cosines)
    inverses = ops.where(values > _RANK_TOLERANCE, ops.divide_no_nan(1.0, values), 0.0)
    of_units = ops.sum(vectors * inverses * ops.sum(vectors, axis=0), axis=1)
    overlaps = ops.sum(cosines * of_units, axis=1)
    square = ops.sum(of_units * overlaps)
    # For opposite gradients there is no such direction, and only rounding is left.
    length = ops.where(square > 1e-3, ops.divide_no_nan(ops.sum(norms * overlaps), square), 0.0)
    return ops.divide_no_nan(of_units, norms) * length


class _Balance(keras.Layer):
    """Follows the mean norm over each task's own, from 1, a tenth of the way in each step."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.factors = self.add_weight(shape, "ones", trainable=False, name="factors")

    def call(self, norms: Tensor) -> Tensor:
        wanted = ops.sum(norms) / ops.sum(ops.cast(norms != 0, norms.dtype)) / norms
        # A task without a gradient, and a step that has overflowed, leave the factor as it is.
        wanted = ops.where(ops.isfinite(wanted), wanted, self.factors.value)
        return self.factors.assign(0.9 * self.factors + 0.1 * wanted)

    def load_own_variables(self, store: Any) -> None:
        if not self.built and len(store.keys()):
            self.build(store["0"].shape)
        super().load_own_variables(store)
