"""Replay torch's random numbers on one thread, without moving the generators that threads share."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kgrad._backend.interface import Tensor
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced

# Fused kernels count as random, but draw only if this argument is above zero.
_RATES = ("dropout_p", "dropout")


class _Private(threading.local):
    #: By the type of device, the state that stands in for its generator's on this thread.
    states: dict[str, Tensor] | None = None
    #: Whether a query runs. Its draws need not be those of any pass of `fit`.
    in_query = False


_private = _Private()


def apart_from_fit() -> contextlib.AbstractContextManager[None]:
    """A context that never touches a shared generator, which a running `fit` may be using."""
    return replaced(_private, "in_query", True)


def freeze() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return a context in which this thread always draws what it would draw next from now."""
    start = _states()

    @contextlib.contextmanager
    def replay() -> Iterator[None]:
        with replaced(_private, "states", dict(start)), _private_draws()():
            yield

    return replay


def state() -> bytes:
    # Inside `vmap` or a mode of kgrad's own, `numpy` is not to be had.
    return b"".join(ctypes.string_at(x.data_ptr(), x.numel()) for x in _states().values())


def _states() -> dict[str, Tensor]:
    kinds = ["cpu", *(kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized())]
    kinds += ["mps"] * torch.backends.mps.is_available()
    own = _private.states or {}
    return {kind: own[kind] if kind in own else _module(kind).get_rng_state() for kind in kinds}


def _module(kind: str) -> Any:
    return torch if kind == "cpu" else getattr(torch, kind)


@functools.cache
def _private_draws() -> type:
    mode: Any = private("torch.utils._python_dispatch", "TorchDispatchMode", "repeat random draws")

    class PrivateDraws(mode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.Tag.nondeterministic_seeded not in op.tags:
                return op(*args, **(kwargs or {}))
            return _draw(op, args, kwargs or {})

    return PrivateDraws


def _draw(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a random op from the thread's own state."""
    names = [each.name for each in op._schema.arguments]
    given, states = dict(zip(names, args)) | kwargs, _private.states
    device = torch.device(given.get("device") or getattr(args[0], "device", "cpu"))
    is_idle = any(name in names and not given.get(name) for name in _RATES)
    if states is None or is_idle or given.get("generator") is not None or device.type == "meta":
        return op(*args, **kwargs)
    kind, module = device.type, _module(device.type)
    start = states[kind] if kind in states else module.get_rng_state()
    if (seeded := _with_generator(op)) is not None:
        generator = torch.Generator(device).set_state(start)
        result = seeded(*args, **{**kwargs, "generator": generator})
        states[kind] = generator.get_state()
        return result
    if _private.in_query:
        return _unfused_dropout(op, *args)
    # A fused kernel takes no generator, so the shared one is borrowed for this one op.
    with contextlib.ExitStack() as stack:
        stack.callback(module.set_rng_state, module.get_rng_state())
        module.set_rng_state(start)
        result = op(*args, **kwargs)
        states[kind] = module.get_rng_state()
    return result


def _unfused_dropout(op: Any, *args: Any) -> tuple[Tensor, Tensor]:
    if op is not torch.ops.aten.native_dropout.default:
        raise ValueError(
            f"The model draws random numbers in torch's fused `{op.overloadpacket.__name__}`, "
            "which a query cannot do without changing the dropout masks of a running `fit`. "
            "Switch that dropout off in inference, or use `kgrad.ops`."
        )
    x, rate, is_on = args
    share = 1.0 if is_on is False else 1.0 - rate
    kept = _draw(torch.ops.aten.bernoulli_.float, (torch.empty_like(x), share), {})
    return x * kept / (share or 1.0), kept.bool()


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload of `op` that has the same arguments and also takes a generator, if any."""

    def arguments(overload: Any) -> set[tuple[str, str]]:
        return {(each.name, str(each.type)) for each in overload._schema.arguments}

    wanted = arguments(op) | {("generator", "Optional[Generator]")}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((overload for overload in overloads if arguments(overload) == wanted), None)
