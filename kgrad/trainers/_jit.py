"""Compile a function that reads and assigns variables, for a loop of one's own."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_scopes import in_stateless_scope
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.passes import running
from kgrad._core.structures import map_present, replace_leaves
from kgrad._core.types import Structure


def jit(f: Callable[..., Any], *, jit_compile: bool | str = "auto") -> Callable[..., Any]:
    """`f`, compiled. It may read and assign variables, which end as after a plain call.

    Tensors and arrays among the arguments may change from call to call. `f` is traced again for
    each new shape, and for each new value of any other argument, so pass a number that changes as
    an array. Python code in `f` runs only while it is traced. On torch, `f` runs as it is.

    Args:
        f: A function that returns tensors, in any nesting, or nothing.
        jit_compile: Whether XLA compiles it. As in Keras, "auto" means always on JAX, and with an
            accelerator on TensorFlow. Without XLA, TensorFlow runs a graph and JAX runs `f` itself.

    Returns:
        A function with the arguments of `f`.

    Examples:
        >>> total = keras.Variable(0.0)
        >>> add = kgrad.jit(lambda x: total.assign_add(ops.sum(x)))
        >>> results = [add(np.ones(3)) for _ in range(2)]
        >>> total.numpy().item()
        6.0
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function. Received: f={f!r}")
    if jit_compile not in (True, False, "auto"):
        raise ValueError(
            f"`jit_compile` must be True, False or 'auto'. Received: jit_compile={jit_compile!r}"
        )
    programs: dict[Hashable, Callable[..., Any]] = {}

    @native.untraced
    def compiled(*args: Any, **kwargs: Any) -> Structure:
        paths, leaves = zip(*tree.flatten_with_path((args, kwargs, None)))
        positions = [at for at, leaf in enumerate(leaves) if _is_array(leaf)]
        arrays = [_narrowed(leaves[at]) for at in positions]
        if running.traces or in_stateless_scope() or steps.is_tracing():
            # It becomes part of what is being traced or differentiated.
            plain = _of_tensors(f, args, kwargs, positions)
            return plain(list(map(ops.convert_to_tensor, arrays)))
        key = paths, tuple(map(_key_of, leaves))
        if key not in programs:
            programs[key] = steps.jit(_of_tensors(f, args, kwargs, positions), jit_compile)
        with naming_mistakes():
            return programs[key](arrays)

    return functools.wraps(f, updated=())(compiled)


def _of_tensors(
    f: Callable[..., Any], args: Any, kwargs: Any, positions: list[int]
) -> Callable[[list[Tensor]], Structure]:
    # The first call's arrays are left out, so that the program does not keep them alive.
    blank = replace_leaves((args, kwargs), positions, [None] * len(positions))

    def run(tensors: list[Tensor]) -> Structure:
        args, kwargs = replace_leaves(blank, positions, tensors)
        return map_present(_as_result, f(*args, **kwargs))

    return run


def _is_array(leaf: Any) -> bool:
    is_variable = isinstance(leaf, keras.Variable)
    return isinstance(leaf, np.ndarray | np.generic) or (ops.is_tensor(leaf) and not is_variable)


def _narrowed(array: Any) -> Any:
    """NumPy's default float becomes that of Keras, as in `fit`."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    return np.asarray(array, keras.config.floatx() if array.dtype == np.float64 else None)


def _key_of(leaf: Any) -> Hashable:
    if _is_array(leaf):
        return tuple(leaf.shape), leaf.dtype
    if isinstance(leaf, keras.Variable):
        return id(leaf)  # The program keeps it alive.
    if not isinstance(leaf, Hashable):
        raise TypeError(
            "An argument of a function under `jit` must be a tensor, an array or hashable. Convert "
            f"it with `np.asarray`. Received: {type(leaf).__name__}"
        )
    return type(leaf), leaf


def _as_result(leaf: Any) -> Tensor:
    if isinstance(leaf, keras.Variable):
        return ops.copy(leaf.value)
    if not (_is_array(leaf) or isinstance(leaf, int | float)):
        raise TypeError(
            f"A function under `jit` must return tensors, or `None`. It returned {leaf!r:.100}."
        )
    return leaf if ops.is_tensor(leaf) else ops.convert_to_tensor(_narrowed(leaf))
