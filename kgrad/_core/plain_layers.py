"""Run layers in their plain form, where a faster or leaner one would get in the way.

Other threads see the change meanwhile, but only in their speed.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence

import keras

from kgrad._backend import native
from kgrad._backend.keras_internals import REMAT_MODE, UNFUSED
from kgrad._backend.shared_setting import replaced, shared


def unfused(layers: Iterable[keras.Layer]) -> contextlib.ExitStack:
    """Without cuDNN's recurrent and attention kernels, which allow only one pullback."""
    return _changed(
        (layer, name, value)
        for layer in layers
        for name, value in UNFUSED.items()
        if name in vars(layer)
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
