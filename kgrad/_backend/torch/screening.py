"""Check on the host what a kernel would assert on its device.

On CUDA a failed assertion cannot be caught, and ends the process's use of the device. A probe keeps
labels and ids valid, but a model may compute an index from any number or weight.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgrad._backend.interface import Tensor
from kgrad._backend.private_names import private


def _within(values: Tensor, low: float, high: float) -> bool:
    return values.is_meta or bool(((values >= low) & (values <= high)).all())


def _along_axis(x: Tensor, axis: int, index: Tensor, *_: Any) -> bool:
    return _within(index, 0, (x.shape or (1,))[axis] - 1)


def _along_axes(x: Tensor, indices: Sequence[Tensor | None], *_: Any) -> bool:
    sizes = iter(x.shape)
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        covered = [
            next(sizes, 0) for _ in range(index.ndim if index is not None and is_mask else 1)
        ]
        if index is not None and not is_mask and not _within(index, -covered[0], covered[0] - 1):
            return False
    return True


def _class_labels(scores: Tensor, labels: Tensor, _: Any, __: int, ignored: int) -> bool:
    classes = scores.shape[min(1, scores.ndim - 1)]
    return _within(labels.masked_fill(labels == ignored, 0), 0, classes - 1)


#: By the name of each op that asserts something of its values, whether it accepts its arguments.
_ACCEPTS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("gather", "index_add", "index_copy", "index_select"), _along_axis),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _along_axis),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _along_axes),
    **dict.fromkeys(
        ("embedding", "_embedding_bag", "_embedding_bag_forward_only"),
        lambda table, ids, *_: _along_axis(table, 0, ids),
    ),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _class_labels),
    "take": lambda x, index: _within(index, -x.numel(), x.numel() - 1),
    "binary_cross_entropy": lambda x, labels, *_: _within(x, 0, 1) and _within(labels, 0, 1),
    "bernoulli": lambda x, *p: not x.is_floating_point() or bool(p) or _within(x, 0, 1),
    "multinomial": lambda x, *_: _within(x, 0, torch.finfo(x.dtype).max) and not _has_empty_row(x),
}


def _has_empty_row(x: Tensor) -> bool:
    return not _within(x.any(-1), 1, 1)


@functools.cache
def screening() -> type:
    mode: Any = private("torch.utils._python_dispatch", "TorchDispatchMode", "probe a model")

    class Screening(mode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = op.overloadpacket.__name__
            # Drawing in place reads no probability from the tensor itself.
            accepts = None if name == "bernoulli_" else _ACCEPTS.get(name.removesuffix("_"))
            if accepts and not accepts(*args):
                raise IndexError(
                    f"torch's `{name}` was given an id, a label or a probability that is out of "
                    "range. Check the data against the sizes of the model's tables and outputs."
                )
            return op(*args, **(kwargs or {}))

    return Screening
