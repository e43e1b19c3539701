"""A batch of sequences times one kernel, as a single product of matrices.

TensorFlow multiplies row by row, and lays the kernel out again for each. Its gradient then forms a
whole kernel for each row. For short texts, that takes several times as long as the arithmetic.
"""

from typing import Any

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.patches import Patches


def _matmul(original: Any, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_plain = not args and not any(kwargs.values()) and all(map(_is_known, (a, b)))
    if not is_plain or a.shape.rank <= 2 or b.shape.rank != 2:
        return original(a, b, *args, **kwargs)
    product = original(tf.reshape(a, (-1, a.shape[-1])), b)
    return tf.reshape(product, (*a.shape[:-1], b.shape[1]))


def _is_known(tensor: Tensor) -> bool:
    """Whether it is dense, and has a size that is known and not zero."""
    return isinstance(tensor, tf.Tensor) and bool(tensor.shape.num_elements())


flattened = Patches({(tf, "matmul"): _matmul})
