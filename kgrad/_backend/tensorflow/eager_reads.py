"""Find where eager values leave TensorFlow for Python. A tape cannot tell, so they are nudged."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Flat, Tensor
from kgrad._backend.keras_internals import home_of_convert_to_numpy
from kgrad._backend.patches import Patches, Table
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced, shared


class _Thread(threading.local):
    #: The reads of recorded tensors so far, or `None` if nobody asks.
    reads: list[Any] | None = None
    #: By what share to change the values that are read.
    nudge = 0.0


_thread = _Thread()


@contextlib.contextmanager
def host_reads() -> Iterator[list[Any]]:
    reads: list[Any] = []
    with shared("numpy hooks", _numpy_hooks), _reading.applied(), replaced(_thread, "reads", reads):
        yield reads


def excused() -> contextlib.AbstractContextManager[None]:
    return replaced(_thread, "reads", None)


def nudged_host_sources(fn: Flat, tensors: list[Tensor]) -> set[int]:
    """All the positions, if the result follows what Python reads, other than past a stop."""
    stopped: list[Tensor] = []

    def record(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        stopped.append(original(*args, **kwargs))
        return stopped[-1]

    with Patches({(tf, "stop_gradient"): record}).applied():
        plain, replay = fn(tensors), iter(stopped)
    replaying = Patches({(tf, "stop_gradient"): lambda f, *a, **k: next(replay, f(*a, **k))})
    with replaying.applied(), host_reads(), replaced(_thread, "nudge", 1e-2):
        nudged = fn(tensors)
    with excused():
        is_same = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(plain, nudged))
    return set() if is_same else set(range(len(tensors)))


def is_recorded(tensors: list[Tensor]) -> bool:
    """Whether an open tape follows any of these."""
    check = private("tensorflow.python.eager.record", "should_record_backprop", "follow a tape")
    return bool(check(tensors))


def _noted(tensors: Any, value: Any) -> Any:
    """`value`, which Python has computed from the `tensors`."""
    if (reads := _thread.reads) is None:
        return value
    floats = [x for x in tensors if isinstance(x, tf.Tensor) and x.dtype.is_floating]
    if not (floats and is_recorded(floats) and np.asarray(value).dtype.kind in "fV"):
        return value
    reads.append(value)
    return value * (1 + _thread.nudge) + _thread.nudge if _thread.nudge else value


def _leaves(value: Any) -> list[Any]:
    """`tf.nest` would also iterate over buffers and other sequences, which may not allow that."""
    is_nested = isinstance(value, list | tuple)
    return [leaf for each in value for leaf in _leaves(each)] if is_nested else [value]


def _read(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _noted([tensor], original(tensor, *args, **kwargs))


def _after_ufunc(_: Tensor, array: np.ndarray, context: Any = None, is_scalar: bool = False) -> Any:
    return _noted(context[1] if context else [_], array[()] if is_scalar else array)


def _in_function(_: Tensor, function: Any, __: Any, args: Any, kwargs: Any) -> Any:
    result = getattr(function, "_implementation", function)(*args, **kwargs)
    is_array = isinstance(result, np.ndarray | np.generic)
    return _noted(_leaves([args, *kwargs.values()]), result) if is_array else result


class _Conversion:
    """One of NumPy's ways to make an array. These read a tensor's memory, and call no hook."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        array = self._original(*args, **kwargs)
        return array if _thread.reads is None else _noted(_leaves(args[:1]), array)

    # Numba and its like look NumPy's functions up in a dict, where this must find the original.
    def __eq__(self, other: object) -> bool:
        return other is self or other == self._original

    def __hash__(self) -> int:
        return hash(self._original)


@functools.cache
def _eager_class() -> type:
    with tf.init_scope():
        return type(tf.constant(0)).__bases__[0]


@contextlib.contextmanager
def _numpy_hooks() -> Iterator[None]:
    """NumPy reads a tensor's memory without calling any of its methods, unless it has these."""
    hooks = {"__array_wrap__": _after_ufunc, "__array_function__": _in_function}
    with contextlib.ExitStack() as stack:
        for name, hook in hooks.items():
            setattr(_eager_class(), name, hook)
            stack.callback(delattr, _eager_class(), name)
        for name in ("array", "asarray", "asanyarray", "ascontiguousarray"):
            stack.enter_context(replaced(np, name, _Conversion(getattr(np, name))))
        yield


def _table() -> Table:
    methods = ((_eager_class(), name) for name in ("numpy", "__float__"))
    return dict.fromkeys((*methods, (home_of_convert_to_numpy(), "convert_to_numpy")), _read)


_reading = Patches(_table)
