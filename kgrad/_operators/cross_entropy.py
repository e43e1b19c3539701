"""The cross-entropy of a linear head, a chunk of rows at a time, so that no logits are kept."""

from typing import Any, NamedTuple

import keras
from keras import ops

from kgrad._backend import Tensor, devices, native
from kgrad._backend.interface import ScanStep, Tensors
from kgrad._core.tensors import dtype_of, is_float

# A chunk has about this many logits. On a CPU they should stay near the cache, and an accelerator
# needs many to be busy.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**22, 2**27
# With fewer rows, adding up the kernel's gradient would take longer than computing it.
_SMALLEST_CHUNK = 64


class Projection(NamedTuple):
    """The logits `inputs @ kernel + bias`, which are not computed yet."""

    inputs: Tensor
    kernel: Tensor
    bias: Tensor | None = None
    soft_cap: float | None = None

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.inputs, self.kernel, self.bias]


class Sweep(NamedTuple):
    """What one pass over the rows has found. What was not asked for is `None`."""

    losses: Tensor
    predictions: Tensor | None
    #: Of the weighted sum of the losses, for each of the projection's `tensors`.
    gradients: list[Tensor | None]


def sweep(
    head: Projection,
    labels: Tensor,
    chunk_size: int | None,
    weights: Tensor | None = None,
    wanted: tuple[bool, ...] = (False, False, False),
    predicts: bool = False,
) -> Sweep:
    """Each row's loss, and the `wanted` gradients of `sum(weights * losses)`.

    Autodiff must not follow this. The `labels` must be in range.
    """
    width, classes = head.kernel.shape
    wide = "float64" if "float64" in map(dtype_of, (head.inputs, head.kernel)) else "float32"
    # In float16, small probabilities would underflow and a sum over rows could overflow.
    narrow = "bfloat16" if dtype_of(head.inputs) == "bfloat16" else wide
    kernel, cap = ops.cast(head.kernel, narrow), head.soft_cap
    bias = None if head.bias is None else ops.cast(head.bias, wide)
    rows = {
        "inputs": ops.cast(ops.reshape(head.inputs, (-1, width)), narrow),
        "labels": ops.reshape(labels, (-1, 1)),
    }
    if any(wanted):
        rows["weights"] = ops.cast(ops.reshape(weights, (-1, 1)), wide)

    def step(sums: Tensors, chunk: Tensors) -> tuple[Tensors, Tensors]:
        x, at = chunk["inputs"], chunk["labels"]
        logits = ops.cast(ops.matmul(x, kernel), wide)
        logits = logits if bias is None else logits + bias
        logits = logits if cap is None else cap * ops.tanh(logits / cap)
        shares = ops.softmax(logits)
        # The label's own share may underflow, but the largest cannot.
        behind = ops.max(logits, 1, keepdims=True) - ops.take_along_axis(logits, at, 1)
        found = {"losses": behind - ops.log(ops.max(shares, 1, keepdims=True))}
        if predicts:
            found["predictions"] = ops.argmax(logits, 1)
        if not any(wanted):
            return sums, found
        slopes = native.less_one_hot(shares, at)
        slopes = slopes if cap is None else slopes * (1 - ops.square(logits / cap))
        # The weights go onto the small factors, which spares a pass over the large one.
        sums, rounded, scales = dict(sums), ops.cast(slopes, narrow), chunk["weights"]
        if wanted[0]:
            found["inputs"] = scales * ops.cast(ops.matmul(rounded, ops.transpose(kernel)), wide)
        if wanted[1]:
            scaled = ops.transpose(ops.cast(scales * ops.cast(x, wide), narrow))
            sums["kernel"] = native.add_product(sums["kernel"], scaled, rounded)
        if wanted[2]:
            sums["bias"] = sums["bias"] + ops.matmul(ops.transpose(scales), slopes)[0]
        return sums, found

    shapes = {"kernel": (width, classes), "bias": (classes,)}
    start = {name: ops.zeros(shapes[name], wide) for name, on in zip(shapes, wanted[1:]) if on}
    budget = _CPU_LOGITS if devices.free_memory() is None else _ACCELERATOR_LOGITS
    size = chunk_size or max(_SMALLEST_CHUNK, budget // classes)
    sums, found = _in_chunks(step, start, rows, size)
    gradients = [found.get("inputs"), sums.get("kernel"), sums.get("bias")]
    return Sweep(
        ops.reshape(found["losses"], ops.shape(labels)),
        ops.reshape(found["predictions"], ops.shape(labels)) if predicts else None,
        [
            None if gradient is None else ops.reshape(gradient, ops.shape(tensor))
            for gradient, tensor in zip(gradients, head.tensors)
        ],
    )


def as_tensor(value: Any) -> Tensor:
    """A weight is read without a copy, since no pass assigns it."""
    is_weight = isinstance(value, keras.Variable)
    return native.read(value, is_constant=True) if is_weight else ops.convert_to_tensor(value)


def checked_labels(labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Labels that are safe to look up, and which were valid. Eagerly, it raises instead."""
    is_valid = ops.logical_and(labels >= 0, labels < classes)
    if is_float(labels):
        is_valid = ops.logical_and(is_valid, labels == ops.floor(labels))
    if (seen := native.values_of(is_valid)) is not None and not seen.all():
        raise ValueError(
            f"Each label must be a whole number from 0 to {classes - 1}. To leave a position out, "
            "give it a valid label and no weight, or compile the loss with `ignore_class`. "
            f"Received: {native.to_numpy(labels)[~seen].flat[0]}"
        )
    return ops.cast(ops.where(is_valid, labels, ops.zeros_like(labels)), "int32"), is_valid


def _in_chunks(step: ScanStep, start: Tensors, rows: Tensors, size: int) -> tuple[Tensors, Tensors]:
    """Fold `step` over chunks of at most `size` rows, some of which may be rows of zeros."""
    total = ops.shape(rows["labels"])[0]
    if isinstance(total, int) or ops.is_tensor(total):
        most = max if isinstance(total, int) else ops.maximum
        count = most((total + size - 1) // size, 1)
        size = most((total + count - 1) // count, 1)
        padding = size * count - total
    else:
        # JAX has a symbol for the number of rows, and must be able to prove that the sizes fit.
        count, padding = total // size + 1, size - total % size

    # A chunk takes every `count`-th row, so that it has rows of each device that shares the batch.
    def split(tensor: Tensor) -> Tensor:
        padded = ops.pad(tensor, ((0, padding), (0, 0)))
        return ops.swapaxes(ops.reshape(padded, (size, count, tensor.shape[1])), 0, 1)

    def join(tensor: Tensor) -> Tensor:
        return ops.reshape(ops.swapaxes(tensor, 0, 1), (size * count, *tensor.shape[2:]))[:total]

    sums, found = native.scan(step, start, {name: split(each) for name, each in rows.items()})
    return sums, {name: join(each) for name, each in found.items()}
