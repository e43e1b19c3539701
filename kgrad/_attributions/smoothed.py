"""SmoothGrad (Smilkov and others, 2017)."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from kgrad._attributions.attribution import Attribution
from kgrad._attributions.explaining import prepare_explanation
from kgrad._attributions.sampling import Neighbourhood, Sampling
from kgrad._attributions.text import TokenLog
from kgrad._backend import Tensor
from kgrad._core.tensors import as_matrix, split_axis
from kgrad._core.types import Data, TargetLike, Wrt
from kgrad._engine.features import check_id_columns
from kgrad._engine.loop import Kernel, Step
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._function.selection import Selection
from kgrad._settings.arguments import require_count, require_number


def smoothgrad(
    model: keras.Model,
    x: Data,
    *,
    samples: int = 32,
    noise: float = 0.1,
    seed: int | None = None,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Attribution:
    """The mean gradient over noisy copies of each row.

    Use it for a saliency map that is less speckled than a plain gradient.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        samples: The number of copies.
        noise: The standard deviation of the Gaussian noise, as a share of each example's range
            (largest entry minus smallest, per input). Where that range is zero, it is absolute.
        seed: Seeds the noise, which then does not depend on `batch_size` or the back end.
        batch_size: The copies, over all rows, that are evaluated at once.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        An `Attribution`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> kgrad.smoothgrad(model, [[1.0, 2.0]], target="sum").values.round(4).tolist()
        [[3.0, 3.0]]
    """
    samples, noise = require_count("samples", samples), require_number("noise", noise, minimum=0)
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    query = prepare_explanation(Question(model, selection, batching), x)
    dtype, log = query.dtype, TokenLog(query)
    entropy = np.random.randint(2**31) if seed is None else require_count("seed", seed, minimum=0)

    def draws_for(step: Step) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        # A generator for each row, so that its noise is the same however the rows are batched.
        sources = [
            np.random.default_rng([entropy, step.first_row + row]) for row in range(step.rows)
        ]
        size, group = query.shapes_of(step.batch.x).point_size, step.copies
        for done in range(0, samples, group):
            draws = np.zeros((group, step.padded_rows, size), dtype)
            for row, source in enumerate(sources):
                draws[:, row] = noise * source.standard_normal((group, size), "float32")
            yield draws, (np.arange(done, done + group) < samples).astype(dtype) / samples

    sampling = Sampling(Kernel(_explained_class), Kernel(_at_noisy_points))
    found = sampling.over_data(query, samples, query.shapes, draws_for, edit=log.note)
    results = ((query.like_point(means), classes) for _, (classes, means) in found)
    name = "smoothed gradient" if noise else "gradient"
    values, classes = collect(query, name, results, query.shapes.point_size)
    check_id_columns(query, values)
    return Attribution(values, query, name, classes=classes, log=log)


def _explained_class(around: Neighbourhood) -> Tensor:
    return around.explained_class


def _at_noisy_points(around: Neighbourhood, noise: Tensor, weights: Tensor) -> list[Tensor]:
    offsets = split_axis(noise, 2, around.leaves)
    points = [leaf + offset * _range(leaf) for leaf, offset in zip(around.leaves, offsets)]
    return around.mean_gradient(points, weights)


def _range(leaf: Tensor) -> Tensor:
    matrix = as_matrix([leaf])
    spread = ops.max(matrix, axis=1) - ops.min(matrix, axis=1)
    spread = ops.where(spread > 0, spread, ops.ones_like(spread))
    return ops.reshape(spread, (-1, *[1] * (len(leaf.shape) - 1)))
