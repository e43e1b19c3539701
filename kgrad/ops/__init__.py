"""Derivatives of functions of tensors. They nest, compile, and train when used in a loss."""

from kgrad.ops._cross_entropy import linear_cross_entropy
from kgrad.ops._directional import gradient, hvp, jvp, value_and_gradient, vjp
from kgrad.ops._host import numpy_function
from kgrad.ops._per_example import divergence, hessian, jacobian, laplacian, partial_derivative
from kgrad.ops._weights import repeatable, using_weights, value_and_weight_gradient

__all__ = [
    "divergence",
    "gradient",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "laplacian",
    "linear_cross_entropy",
    "partial_derivative",
    "numpy_function",
    "repeatable",
    "using_weights",
    "value_and_gradient",
    "value_and_weight_gradient",
    "vjp",
]
