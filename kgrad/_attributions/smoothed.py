"""SmoothGrad (Smilkov and others, 2017)."""

import keras
import numpy as np
from keras import ops

from kgrad._attributions.attribution import Attribution
from kgrad._attributions.sampling import Neighbourhood, plan
from kgrad._backend import Tensor
from kgrad._core.tensors import as_matrix, split_axis
from kgrad._core.types import Data, Structure, TargetLike
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch, Step
from kgrad._engine.query import Query
from kgrad._models.inputs import float_dtype
from kgrad._models.selection import Selection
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
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Attribution:
    """The mean gradient over noisy copies of each row.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        samples: The number of copies.
        noise: The standard deviation of the Gaussian noise, as a share of each example's range
            (largest entry minus smallest, per input). Where that range is zero, it is absolute.
        seed: Seeds the noise, which then does not depend on `batch_size` or the back end.
        batch_size: The copies, over all rows, that are evaluated at once.
        target, output, wrt, logits: What is differentiated, as in `kgrad.gradient`.
        verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        An `Attribution`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> kgrad.smoothgrad(model, [[1.0, 2.0]], seed=0).values.round(4).tolist()
        [[3.0, 3.0]]
    """
    samples, noise = require_count("samples", samples), require_number("noise", noise, minimum=0)
    selection = Selection.of(target, output, wrt, logits, per_row=True)
    query = Query(model, x, selection, Batching.of(batch_size, verbose, steps, jit_compile))
    rows, group = plan(query, samples)
    size, dtype = query.survey.point_size, float_dtype(query.model)
    entropy = np.random.randint(2**31) if seed is None else require_count("seed", seed, minimum=0)

    def kernel(batch: Batch) -> Structure:
        draws, weights = batch.shared
        around = Neighbourhood(query, batch)
        offsets = split_axis(draws, 2, around.leaves)
        points = [leaf + offset * _range(leaf) for leaf, offset in zip(around.leaves, offsets)]
        return around.mean_gradient(points, weights)

    def average(step: Step) -> Structure:
        # A generator for each row, so that its noise is the same however the rows are batched.
        sources = [np.random.default_rng([entropy, step.start + row]) for row in range(step.rows)]
        parts: list[np.ndarray] = []
        for done in range(0, samples, group):
            draws = np.zeros((group, step.padded_rows, size), dtype)
            for row, source in enumerate(sources):
                draws[:, row] = noise * source.standard_normal((group, size), "float32")
            weights = (np.arange(done, done + group) < samples).astype(dtype) / samples
            part = step.run(draws, weights)
            parts = [np.add(*pair) for pair in zip(parts, part)] if parts else part
        return query.like_point(parts)

    results = map(average, query.steps("smoothgrad", kernel, rows))
    name = "smoothed gradient" if noise else "gradient"
    return Attribution(query.collect(name, results, size), query, name)


def _range(leaf: Tensor) -> Tensor:
    matrix = as_matrix([leaf])
    spread = ops.max(matrix, axis=1) - ops.min(matrix, axis=1)
    spread = ops.where(spread > 0, spread, ops.ones_like(spread))
    return ops.reshape(spread, (-1, *[1] * (len(leaf.shape) - 1)))
