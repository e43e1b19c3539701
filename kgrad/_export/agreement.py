"""Whether a file, in its own runtime, computes what the live model does."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kgrad._core.types import Shape

Server = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]

TOLERANCE = 1e-4
#: The file is tried at batch sizes other than those at which the graph was measured.
_ALONE, ROWS = 3, 4
# The nudge is about a hundred times the rounding error of the input.
_NUDGE = 1e-5


def disagreement(served: Server, live: Server, examples: Mapping[str, np.ndarray]) -> str | None:
    """A description of how the file differs from the live model, or `None` if they agree.

    `examples` has `ROWS` rows for each input. Rounding flips a ReLU here and there, and both
    gradients are then right. So the median row decides. It may also differ by as much as the live
    result changes when its input is nudged.
    """
    random = np.random.default_rng(0)

    def signs(shape: Shape) -> np.ndarray:  # The first row stays positive, as a logarithm needs.
        return np.concatenate([np.ones((1, *shape[1:])), random.choice([-1, 1], shape)[1:]])

    examples = _scaled(examples, signs)
    nudged = _scaled(examples, lambda shape: 1 + _NUDGE * random.standard_normal(shape))
    for parts in ([slice(row, row + 1) for row in range(_ALONE)], [slice(ROWS)]):
        got, expected, moved = (
            [server({name: x[part] for name, x in data.items()}) for part in parts]
            for server, data in ((served, examples), (live, examples), (live, nudged))
        )
        for name in expected[0]:
            if problem := _compare(
                *([each[name] for each in side] for side in (got, expected, moved))
            ):
                return f"in a batch of {parts[0].stop}, the output '{name}' {problem}"
    return None


def _scaled(
    arrays: Mapping[str, np.ndarray], factors: Callable[[Shape], np.ndarray]
) -> dict[str, np.ndarray]:
    return {
        name: (x * factors(x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x
        for name, x in arrays.items()
    }


def _compare(*sides: Sequence[np.ndarray]) -> str | None:
    if sides[0][0].shape != sides[1][0].shape:
        return f"has the shape {sides[0][0].shape}, not {sides[1][0].shape}"
    got, expected, moved = (
        np.concatenate(list(map(np.atleast_1d, side))).astype(float) for side in sides
    )
    finite = np.isfinite(expected)
    compared = finite.reshape(len(finite), -1).any(axis=1)
    if not finite.any():
        return "cannot be compared: the live model gives NaN for random inputs between -1 and 1"

    def typical(values: np.ndarray) -> float:
        rows = np.where(finite, values, 0).reshape(len(finite), -1)[compared]
        return float(np.median(np.linalg.norm(rows, axis=1)))

    size = np.linalg.norm(expected[finite]) / compared.sum() ** 0.5
    with np.errstate(invalid="ignore", divide="ignore"):
        error, noise = typical(got - expected), typical(np.nan_to_num(moved - expected))
        if not error <= TOLERANCE * size + min(noise, 100 * TOLERANCE * size):
            return f"differs from the live model's by {error / size:.1e}, relative"
    return None
