"""Attributions as functions of tensors, with the defaults that they have on data."""

import keras
from keras import ops

from kgrad._attributions.class_activation import coarse_maps, prepare_grad_cam, resizers
from kgrad._attributions.explaining import prepare_explanation
from kgrad._attributions.integrated import require_integrable
from kgrad._attributions.quadrature import gauss_legendre
from kgrad._attributions.sampling import Neighbourhood
from kgrad._core.structures import describe
from kgrad._core.tensors import dtype_of, flat_matmul
from kgrad._core.types import Structure, TensorFunction
from kgrad._engine.query import Batch
from kgrad._engine.question import Question
from kgrad._function.selection import Selection


def grad_cam(
    model: keras.Model, example: Structure, selection: Selection, _: int
) -> TensorFunction:
    query, features = prepare_grad_cam(Question(model, selection), example)

    def compute(x: Structure) -> Structure:
        maps = coarse_maps(query.function, features, query.function.open(x), None)[0]
        if not all(isinstance(size, int) for size in features.size_in(x)):
            raise ValueError(
                "An exported Grad-CAM map has a fixed size. Pass `input_signature=[keras.InputSpec("
                f"shape=(None, height, width, channels), dtype=...)]`. Received: {describe(x)}"
            )
        for axis, matrix in enumerate(resizers(query.model, maps, features, x), 1):
            resizer = ops.convert_to_tensor(matrix, dtype_of(maps))
            maps = ops.moveaxis(flat_matmul(ops.moveaxis(maps, axis, -1), resizer), -1, axis)
        return maps

    return compute


def integrated_gradients(
    model: keras.Model, example: Structure, selection: Selection, steps: int
) -> TensorFunction:
    query = prepare_explanation(Question(model, selection), example)
    require_integrable(query)

    def compute(x: Structure) -> Structure:
        around = Neighbourhood(query, Batch(x), skip_affine=True).settle()
        alphas, weights = (ops.convert_to_tensor(a, query.dtype) for a in gauss_legendre(steps))
        zeros = [ops.zeros_like(leaf) for leaf in around.leaves]
        return query.like_point(around.shares(zeros, alphas, weights))

    return compute


ATTRIBUTIONS = {"grad_cam": grad_cam, "integrated_gradients": integrated_gradients}
