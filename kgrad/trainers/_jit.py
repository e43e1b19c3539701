"""Compile a function that reads and assigns variables, for a loop of one's own."""

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.dry_runs import trace_ahead
from kgrad._analysis.following import Following
from kgrad._analysis.snapshot import Snapshot
from kgrad._backend import Tensor, native, steps
from kgrad._backend.interface import Program, Tier
from kgrad._backend.keras_scopes import in_stateless_scope
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.structures import map_present, replace_leaves
from kgrad._core.types import Structure
from kgrad.trainers._step import current


def jit(f: Callable[..., Any], *, jit_compile: bool | str = "auto") -> Callable[..., Any]:
    """`f`, compiled. It may read and assign variables, which end as after a plain call.

    Tensors and arrays among the arguments may change from call to call. `f` is traced again for
    each new shape, and whenever another argument or a Python value that it reads has changed. So
    keep a number that changes often in an array or a variable. Its Python runs only while it is
    traced, so it may not change such values itself. On torch, `f` runs as it is.

    Args:
        f: A function that returns tensors, in any nesting, or nothing.
        jit_compile: Whether XLA compiles it. As in Keras, "auto" means always on JAX, and with an
            accelerator on TensorFlow. Without XLA, TensorFlow runs a graph and JAX runs `f` itself.
            As in `compile`, XLA stays off if a layer's `supports_jit` is false.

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
    what = f"The function '{getattr(f, '__name__', type(f).__name__)}' under `jit`"
    tier, following = Tier.of(jit_compile), Following[_Compiled](what)
    is_compiled = native.compiles and (tier is not Tier.WITHOUT_XLA or native.compiles_without_xla)
    plain = native.program(Tier.EAGER, keeps_effects=True)
    #: The numbers among the arguments of the latest call that was traced, by name.
    latest: dict[str, float] = {}

    @native.untraced
    def compiled(*args: Any, **kwargs: Any) -> Structure:
        call = _Call(f, args, kwargs)
        key = call.key()
        # Inside a trace or a pass, `f` becomes a part of that.
        is_inside = running.traces or in_stateless_scope() or steps.is_tracing()
        if is_inside or current.step.is_first or not is_compiled:
            with naming_mistakes():
                return plain(call.of_tensors, (), call.arrays)

        def make() -> _Compiled:
            layers = Snapshot(call.roots()).found(keras.Layer)
            chosen = tier if _allows_xla(layers, jit_compile, what) else Tier.WITHOUT_XLA
            if chosen is Tier.WITHOUT_XLA and not native.compiles_without_xla:
                return _Compiled(plain, [])
            numbers = {
                n: float(x) for n, x in call.settings().items() if isinstance(x, int | float)
            }
            following.blame({name for name, x in numbers.items() if latest.get(name, x) != x})
            latest.update(numbers)
            with steps.rehearsing():
                scope = trace_ahead(call.roots, call.rehearse, call.arrays, what)
            return _Compiled(native.program(chosen, keeps_effects=True), scope.used)

        with naming_mistakes():
            found = following.get(call.roots, make, key)
            return found.program(call.of_tensors, found.variables, call.take_arrays())

    return functools.wraps(f, updated=())(compiled)


def _allows_xla(layers: list[keras.Layer], jit_compile: bool | str, what: str) -> bool:
    unfit = [layer.name for layer in layers if not layer.supports_jit]
    if unfit and jit_compile is True:
        warnings.warn(
            f"{what} runs without XLA, which layer '{unfit[0]}' does not support.", stacklevel=2
        )
    return not unfit


class _Compiled(NamedTuple):
    program: Program
    variables: list[keras.Variable]


class _Call:
    """One call of `f`, as a function of the arrays among its arguments and of their masks."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._f = f
        self._paths, leaves = zip(*tree.flatten_with_path((args, kwargs, None)))
        self._positions = [at for at, leaf in enumerate(leaves) if _is_array(leaf)]
        given = [leaves[at] for at in self._positions]
        masks = [get_mask(leaf) if ops.is_tensor(leaf) else None for leaf in given]
        self._masked = tuple(at for at, mask in enumerate(masks) if mask is not None)
        self.arrays: list[Any] = [*map(_narrowed, given), *(masks[at] for at in self._masked)]
        self._others = {at: leaf for at, leaf in enumerate(leaves[:-1]) if not _is_array(leaf)}
        self._blank = replace_leaves((args, kwargs), self._positions, [None] * len(given))

    def take_arrays(self) -> list[Any]:
        """A program may keep this call, and must not keep its arrays alive."""
        arrays, self.arrays = self.arrays, []
        return arrays

    def key(self) -> Hashable:
        shapes = tuple((tuple(array.shape), array.dtype) for array in self.arrays)
        return self._paths, self._masked, shapes, tuple(map(_key_of, self._others.values()))

    def settings(self) -> dict[str, Any]:
        """The arguments that are not arrays, by name."""
        names = getattr(getattr(inspect.unwrap(self._f), "__code__", None), "co_varnames", ())

        def name(_: int, first: int | str, *rest: Any) -> str:
            if isinstance(first, int):
                first = names[first] if first < len(names) else f"args[{first}]"
            return first + "".join(f"[{key!r}]" for key in rest)

        return {name(*self._paths[at]): leaf for at, leaf in self._others.items()}

    def roots(self) -> dict[str, object]:
        return {getattr(self._f, "__name__", "f"): self._f, **self.settings()}

    def rehearse(self, tensors: list[Tensor]) -> None:
        self.of_tensors(tensors)

    def of_tensors(self, tensors: list[Tensor]) -> Structure:
        given = list(tensors[: len(self._positions)])
        for at, mask in zip(self._masked, tensors[len(given) :]):
            given[at] = with_mask(given[at], mask)
        args, kwargs = replace_leaves(self._blank, self._positions, given)
        return map_present(_as_result, self._f(*args, **kwargs))


def _is_array(leaf: Any) -> bool:
    is_variable = isinstance(leaf, keras.Variable)
    return isinstance(leaf, np.ndarray | np.generic) or (ops.is_tensor(leaf) and not is_variable)


def _narrowed(array: Any) -> Any:
    """NumPy's default float becomes that of Keras, as in `fit`."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    return np.asarray(array, keras.config.floatx() if array.dtype == np.float64 else None)


def _key_of(leaf: Any) -> Hashable:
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
