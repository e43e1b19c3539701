"""Anderson acceleration (Walker and Ni, 2011), for each row on its own."""

from collections.abc import Callable

from keras import ops

from kgrad._backend import Tensor

_MEMORY = 5
_RIDGE = 1e-5
_TINY = 1e-30


def solve(
    step: Callable[[Tensor], Tensor], start: Tensor, max_steps: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Find `z = step(z)` for a `(batch, size)` matrix.

    Returns the best `z` seen, and each row's residual `|step(z) - z| / |step(z)|`. A row stops
    moving when it has converged, so its result does not depend on the rest of the batch.
    """

    def unfinished(count: Tensor, z: Tensor, best: Tensor, residual: Tensor, *_: Tensor) -> Tensor:
        return ops.logical_and(count < max_steps, ops.any(residual > tolerance))

    def iterate(
        count: Tensor, z: Tensor, best: Tensor, residual: Tensor, images: Tensor, gaps: Tensor
    ) -> tuple[Tensor, ...]:
        image = step(z)
        gap = image - z
        # In units of the largest entry, so that tiny and huge gradients solve alike.
        unit = ops.maximum(ops.max(ops.abs(image), axis=1, keepdims=True), _TINY)
        error = _norm(gap / unit) / ops.maximum(_norm(image / unit), 1.0)
        better = ops.logical_and(ops.logical_or(error < residual, count == 0), residual > tolerance)
        best = ops.where(better[:, None], image, best)
        residual = ops.where(better, error, residual)

        images = ops.concatenate([image[:, None], images[:, :-1]], axis=1)
        gaps = ops.concatenate([gap[:, None], gaps[:, :-1]], axis=1)
        filled = ops.cast(ops.arange(1, _MEMORY, dtype="int32") <= count, z.dtype)[:, None]
        weights = _least_squares((gaps[:, :1] - gaps[:, 1:]) * filled / unit[:, None], gap / unit)
        mixed = image - ops.sum(weights[..., None] * (images[:, :1] - images[:, 1:]), axis=1)
        return count + 1, ops.where(ops.isfinite(mixed), mixed, image), best, residual, images, gaps

    history = ops.stack([ops.zeros_like(start)] * _MEMORY, axis=1)
    unknown = ops.zeros_like(start[:, 0]) + float("inf")
    state = (ops.zeros((), "int32"), start, start, unknown, history, history)
    return ops.while_loop(unfinished, iterate, state)[2:4]


def _norm(rows: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(rows * rows, axis=1))


def _least_squares(basis: Tensor, goal: Tensor) -> Tensor:
    """The `w` that minimises `|goal - w @ basis|` for each row, with a small ridge.

    The elimination is written out because library solvers raise on a singular matrix, or do not
    export.
    """
    size = basis.shape[1]
    lengths = ops.sqrt(ops.sum(basis * basis, axis=2, keepdims=True))
    inverse = ops.where(lengths > 1e-15, 1 / ops.maximum(lengths, 1e-15), ops.zeros_like(lengths))
    basis = basis * inverse
    identity = ops.eye(size, dtype=basis.dtype)
    gram = ops.matmul(basis, ops.transpose(basis, (0, 2, 1))) + _RIDGE * identity
    system = ops.concatenate([gram, ops.matmul(basis, goal[..., None])], axis=2)
    for k in range(size):
        pivot_row = system[:, k : k + 1] / system[:, k : k + 1, k : k + 1]
        system = system - (system[:, :, k : k + 1] - identity[:, k : k + 1]) * pivot_row
    return system[:, :, size] * inverse[:, :, 0]
