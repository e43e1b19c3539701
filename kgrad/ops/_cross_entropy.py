"""The loss of a vocabulary head, without its logits."""

from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.structures import describe
from kgrad._core.tensors import is_float, shapes_agree
from kgrad._core.types import Rule
from kgrad._operators.cross_entropy import Projection, as_tensor, checked_labels, sweep
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.arguments import optional_count, require_number


@native.untraced
def linear_cross_entropy(
    inputs: Any,
    kernel: Any,
    labels: Any,
    *,
    bias: Any = None,
    soft_cap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """The cross-entropy of the logits `inputs @ kernel + bias`, without ever holding them all.

    Use it for the last layer of a language model, whose logits would fill the memory. It computes
    them for a chunk of rows at a time, and again in the backward pass. For stock `fit`, see
    `kgrad.ChunkedHead`.

    Args:
        inputs: The hidden states, of shape `(..., width)`.
        kernel: Of shape `(width, classes)`. For a tied embedding, pass its transpose.
        labels: The classes, of shape `(...)`.
        bias: Of shape `(classes,)`.
        soft_cap: If given, the logits are `soft_cap * tanh(z / soft_cap)`, as in Gemma 2.
        chunk_size: The most rows in a chunk. It changes only speed and memory.

    Returns:
        The loss at each label, in float32 or wider. Its negative is the label's log-probability.

    Raises:
        ValueError: If a label is out of range. Compiled code gives NaN for it instead.
        NotImplementedError: For a second derivative.

    Examples:
        >>> loss = kgrad.ops.linear_cross_entropy(ops.ones((2, 3)), ops.zeros((3, 8)), [5, 0])
        >>> ops.convert_to_numpy(ops.exp(loss)).round(3)
        array([8., 8.], dtype=float32)
    """
    if any(map(keras.backend.is_keras_tensor, (inputs, kernel, labels, bias))):
        raise TypeError(
            "`linear_cross_entropy` was given a symbolic tensor. In a Functional model, call it "
            "inside the `call` of a layer that holds the kernel."
        )
    cap = None if soft_cap is None else require_number("soft_cap", soft_cap, positive=True)
    size = optional_count("chunk_size", chunk_size)
    given = [as_tensor(each) for each in (inputs, kernel, bias) if each is not None]
    head, labels = Projection(*given), ops.convert_to_tensor(labels)
    _require_shapes(head, labels)
    labels, is_valid = checked_labels(labels, head.kernel.shape[1])
    wanted = tuple(each is not None and native.may_be_differentiated(each) for each in head.tensors)

    @custom_gradient(order=1)
    def linear_cross_entropy(tensors: list[Tensor]) -> tuple[Tensor, Rule]:
        head = Projection(*tensors)._replace(soft_cap=cap)

        def grad(upstream: Tensor) -> list[Tensor | None]:
            weights = ops.where(is_valid, upstream, float("nan"))
            return sweep(head, labels, size, weights, wanted).gradients[: len(tensors)]

        return ops.where(is_valid, sweep(head, labels, size).losses, float("nan")), grad

    return linear_cross_entropy(given)


def _require_shapes(head: Projection, labels: Tensor) -> None:
    x, kernel, bias = head.tensors
    if not (
        is_float(x)
        and is_float(head.kernel)
        and len(head.kernel.shape) == 2
        and shapes_agree(head.inputs.shape, (*labels.shape, head.kernel.shape[0]))
        and (bias is None or shapes_agree(bias.shape, head.kernel.shape[1:]))
    ):
        raise ValueError(
            "Expected floats `inputs` of shape (..., width) and `kernel` of (width, classes), "
            "`labels` of (...), and `bias` of (classes,). Transpose an embedding's table. "
            f"Received: inputs={describe(x)}, kernel={describe(kernel)}, "
            f"labels={describe(labels)}, bias={describe(bias)}"
        )
