"""Replay torch's random numbers on one thread, without moving the generator that threads share."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kgrad._backend.private_names import private


class _Private(threading.local):
    #: The generator that stands in for torch's own on this thread.
    generator: torch.Generator | None = None


_private = _Private()


def freeze() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return a context in which this thread always draws what it would draw next from now."""
    start = (_private.generator or torch.default_generator).get_state()
    devices = _accelerators()
    states = [device.get_rng_state() for device in devices]

    @contextlib.contextmanager
    def replay() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # An accelerator's fused kernels take no generator, so its own has to be moved.
            for device, state in zip(devices, states):
                stack.callback(device.set_rng_state, device.get_rng_state())
                device.set_rng_state(state)
            stack.callback(setattr, _private, "generator", _private.generator)
            _private.generator = torch.Generator().set_state(start)
            stack.enter_context(_private_draws()())
            yield

    return replay


def state() -> bytes:
    states = [(_private.generator or torch.default_generator).get_state()]
    states += [device.get_rng_state() for device in _accelerators()]
    # Inside `vmap` or a mode of kgrad's own, `numpy` is not to be had.
    return b"".join(ctypes.string_at(each.data_ptr(), each.numel()) for each in states)


def _accelerators() -> list[Any]:
    devices = [device for device in (torch.cuda, torch.xpu) if device.is_initialized()]
    return devices + [torch.mps] * torch.backends.mps.is_available()


@functools.cache
def _private_draws() -> type:
    mode: Any = private("torch.utils._python_dispatch", "TorchDispatchMode", "repeat random draws")

    class PrivateDraws(mode):
        """Gives the thread's own generator to each random op on the CPU that was given none."""

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
                device = kwargs.get("device") or getattr(args[0], "device", "cpu")
                if str(device) == "cpu" and (seeded := _with_generator(op)) is not None:
                    return seeded(*args, **{**kwargs, "generator": _private.generator})
            return op(*args, **kwargs)

    return PrivateDraws


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload of `op` that has the same arguments and also takes a generator, if any."""

    def arguments(overload: Any) -> set[tuple[str, str]]:
        return {(each.name, str(each.type)) for each in overload._schema.arguments}

    wanted = arguments(op) | {("generator", "Optional[Generator]")}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((overload for overload in overloads if arguments(overload) == wanted), None)
