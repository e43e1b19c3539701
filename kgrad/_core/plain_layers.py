"""Run layers in their plain form, where a faster or leaner one would get in the way.

Other threads see the change meanwhile, but only in their speed.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence

import keras

from kgrad._backend import native
from kgrad._backend.keras_internals import CUDNN, REMAT_MODE, UNFUSED
from kgrad._backend.shared_setting import replaced, shared
from kgrad._core.passes import running


def first_order(holds: bool = True) -> contextlib.AbstractContextManager[None]:
    """A context whose passes are each pulled back once, with results that nothing differentiates.

    A pass that a model makes inside itself is not covered by that promise.
    """
    return replaced(running, "is_first_order", holds and not _is_nested())


def without_cudnn(layers: Iterable[keras.Layer]) -> contextlib.ExitStack:
    """For a pass that is pulled back several times, which fused attention allows."""
    return _changed((layer, CUDNN, False) for layer in layers if CUDNN in vars(layer))


def suitable_kernels(layers: Iterable[keras.Layer]) -> contextlib.ExitStack:
    """A context for running these layers, with their fused kernels if the open pass allows it."""
    if not running.is_first_order:
        return unfused(layers)
    fused = [layer for layer in layers if not vars(layer).keys().isdisjoint(UNFUSED)]
    # In float16 a pass is pulled back at several scales.
    stack = without_cudnn(fused if any(trace.half for trace in running.traces) else ())
    stack.enter_context(replaced(running, "fused_layers", [*running.fused_layers, *fused]))
    return stack


def inner_pass() -> contextlib.ExitStack:
    """A context for a new pass. If it begins inside a running model, it ends `first_order`."""
    if not running.is_first_order or not (running.fused_layers or _is_nested()):
        return contextlib.ExitStack()
    stack = unfused(running.fused_layers)
    stack.enter_context(first_order(False))
    return stack


def _is_nested() -> bool:
    return any(trace.orders for trace in running.traces)


def unfused(layers: Iterable[keras.Layer]) -> contextlib.ExitStack:
    """Without cuDNN's recurrent and attention kernels, which have no second derivative."""
    return _changed(
        (layer, name, False) for layer in layers for name in UNFUSED if name in vars(layer)
    )


def without_remat(layers: Sequence[keras.Layer]) -> contextlib.ExitStack:
    """Without rematerialisation, which hides the tensors inside it."""
    owners = [
        *layers,
        *(op for each in layers if isinstance(each, keras.Function) for op in each.operations),
    ]
    changes = [(owner, REMAT_MODE, None) for owner in owners if REMAT_MODE in vars(owner)]
    changes += [
        (layer, name, value.__wrapped__)
        for layer in layers
        for name, value in list(vars(layer).items())
        if native.is_remat(value)
    ]
    stack = _changed(changes)
    stack.enter_context(native.without_remat())
    return stack


def _changed(changes: Iterable[tuple[object, str, object]]) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(
                shared((id(owner), name), functools.partial(replaced, owner, name, value))
            )
        return stack.pop_all()
