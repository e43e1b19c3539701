"""Find where values leave torch for Python. There is no graph of that, so they are nudged."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import keras
import torch
from torch.overrides import TorchFunctionMode

from kgrad._backend.interface import Flat, Tensor

READS = {
    getattr(torch.Tensor, name) for name in ("numpy", "__array__", "tolist", "item", "__float__")
}


class _Excuses(threading.local):
    depth = 0


_excuses = _Excuses()


@contextlib.contextmanager
def excused() -> Iterator[None]:
    _excuses.depth += 1
    try:
        yield
    finally:
        _excuses.depth -= 1


class HostReads(TorchFunctionMode):
    def __enter__(self) -> list[Any]:
        self._reads: list[Any] = []
        self._depth = _excuses.depth
        super().__enter__()
        return self._reads

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READS and args[0].is_floating_point() and _excuses.depth == self._depth:
            self._reads.append(function)
        return function(*args, **(kwargs or {}))


class _Nudge(TorchFunctionMode):
    """Records the tensors that a function detaches.

    Given an `earlier` run, it replays those instead, and slightly changes the ones that Python code
    reads. If the result then changes, it depends on that code.
    """

    def __init__(self, source: Tensor, past_stops: bool, earlier: "_Nudge | None" = None) -> None:
        super().__init__()
        self.detached: list[Tensor] = []
        self._replay = iter(earlier.detached) if earlier else None
        self._reached, self._past_stops = {id(source): source}, past_stops

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        reached = any(id(leaf) in self._reached for leaf in keras.tree.flatten([args, kwargs]))
        if function in READS and reached and self._replay and args[0].is_floating_point():
            size, value = max(1e-4, 4 * torch.finfo(args[0].dtype).eps), args[0].detach()
            args = (value * (1 + size) if value.any() else value + size, *args[1:])
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.detach:
            result = next(self._replay, result) if self._replay else result
            self.detached.append(result)
            reached &= self._past_stops or _caller() != "stop_gradient"
        if reached:
            tensors = filter(
                torch.is_tensor, result if isinstance(result, tuple | list) else [result]
            )
            self._reached.update({id(t): t for t in tensors if t.is_floating_point()})
        return result


def _caller() -> str:
    """The name of the calling function, which tells `stop_gradient` from a conversion to NumPy."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code.co_name


class _Launches(TorchFunctionMode):
    """Notes whether a kernel of one's own, as of Triton, is given the address of a float tensor."""

    is_seen = False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_seen |= function is torch.Tensor.data_ptr and args[0].is_floating_point()
        return function(*args, **(kwargs or {}))


def nudged_host_sources(fn: Flat, tensors: list[Tensor], past_stops: bool) -> set[int] | None:
    with HostReads() as reads, _Launches() as launches:
        fn(tensors)
    if launches.is_seen and past_stops:
        return None
    found = set()
    for position, source in enumerate(tensors if reads else ()):
        with _Nudge(source, past_stops) as first:
            plain = fn(tensors)
        with _Nudge(source, past_stops, first):
            nudged = fn(tensors)
        if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(plain, nudged)):
            found.add(position)
    return found
