"""Attributions as functions of tensors, with the defaults that they have on data."""

import keras
from keras import ops

from kgrad._attributions.class_activation import ClassActivation
from kgrad._attributions.explaining import Explanation
from kgrad._attributions.integrated import require_integrable
from kgrad._attributions.quadrature import gauss_legendre
from kgrad._attributions.sampling import Neighbourhood
from kgrad._core.structures import describe
from kgrad._core.tensors import dtype_of, flat_matmul
from kgrad._core.types import Structure, TensorFunction
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch
from kgrad._function.selection import Selection


def grad_cam(
    model: keras.Model, example: Structure, selection: Selection, _: int
) -> TensorFunction:
    query = ClassActivation(model, example, selection, Batching())

    def compute(x: Structure) -> Structure:
        maps = query.coarse_maps(*query.function.open(x), None)[0]
        if not all(isinstance(size, int) for size in query.size_of(x)):
            raise ValueError(
                "An exported Grad-CAM map has a fixed size. Pass `input_signature=[keras.InputSpec("
                f"shape=(None, height, width, channels), dtype=...)]`. Received: {describe(x)}"
            )
        for axis, matrix in enumerate(query.resizers(maps, x), 1):
            resizer = ops.convert_to_tensor(matrix, dtype_of(maps))
            maps = ops.moveaxis(flat_matmul(ops.moveaxis(maps, axis, -1), resizer), -1, axis)
        return maps

    return compute


def integrated_gradients(
    model: keras.Model, example: Structure, selection: Selection, steps: int
) -> TensorFunction:
    query = Explanation(model, example, selection, Batching())
    require_integrable(query)

    def compute(x: Structure) -> Structure:
        around = Neighbourhood(query, Batch(x), skip_affine=True).settle()
        alphas, weights = (ops.convert_to_tensor(a, query.dtype) for a in gauss_legendre(steps))
        zeros = [ops.zeros_like(leaf) for leaf in around.leaves]
        return query.like_point(around.shares(zeros, alphas, weights))

    return compute


ATTRIBUTIONS = {"grad_cam": grad_cam, "integrated_gradients": integrated_gradients}
