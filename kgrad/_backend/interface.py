"""What a back end provides. Where frameworks mostly agree, the common behaviour is the default."""

import abc
import contextlib
import enum
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from kgrad._backend.keras_scopes import Scope

Tensor = Any
FlatFunction = Callable[[list[Tensor]], tuple[list[Tensor], Any]]
Pullback = Callable[[list[Tensor | None], Sequence[bool] | None], list[Tensor | None]]
FlatRule = Callable[[list[Tensor], list[Tensor]], list[Tensor | None]]
Program = Callable[[Callable[[list[Tensor]], Any], Sequence[keras.Variable], list[Any]], Any]
Flat = Callable[[list[Tensor]], list[Tensor]]
HostFunction = Callable[[list[np.ndarray], list[tuple[int, ...]]], list[np.ndarray]]
Tensors = dict[str, Tensor]
ScanStep = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
Function = TypeVar("Function", bound=Callable[..., Any])


class Tier(enum.Enum):
    """How far a program is compiled."""

    #: Op by op, so that the code can read the values of its tensors.
    EAGER = enum.auto()
    #: In the way that is fastest for a few runs, which would not repay much compiling.
    BRIEF = enum.auto()
    #: As with Keras's `jit_compile=False`, "auto" and `True`.
    WITHOUT_XLA = enum.auto()
    AUTO = enum.auto()
    XLA = enum.auto()

    @classmethod
    def of(cls, jit_compile: bool | str) -> "Tier":
        return cls.AUTO if jit_compile == "auto" else cls.XLA if jit_compile else cls.WITHOUT_XLA


class WeightsInUseError(RuntimeError):
    """A running `fit` took the weights away or changed them while kgrad was reading them."""

    def __init__(self) -> None:
        super().__init__(
            f"On {keras.config.backend()}, the weights cannot be read while `fit` is training "
            "them. Ask from a callback of that `fit`, through its `self.model`, or wait for it."
        )


class Backend(abc.ABC):
    #: Whether `program` compiles, and so wants every batch to have one size.
    compiles = True
    #: Whether it has a graph of its own to run, when XLA is not to be used.
    compiles_without_xla = False
    #: Compiling takes about as long as it saves in this many runs, or some more.
    brief_runs = 4
    #: Whether `attach` runs a rule at once rather than in the backward pass.
    traces_rules = False
    #: Whether tracing code takes less time than running it on a few rows.
    traces_cheaply = False

    @abc.abstractmethod
    def vjp(
        self, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable] = ()
    ) -> tuple[list[Tensor], Pullback, Any]:
        """Run `fn(primals) -> (outputs, aux)`; return the outputs, a pullback and `aux`.

        The pullback can be called many times and differentiated. An upstream of `None` is zeros. It
        returns a gradient for each primal, then each variable; `None` where there is no path. Its
        second argument may flag the gradients that are wanted, so that the others cost nothing.
        """

    def vjp_apart(
        self, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable] = ()
    ) -> tuple[list[Tensor], Pullback, Any]:
        """A `vjp` in which an output whose upstream is `None` costs nothing, and is no path."""
        return self.vjp(fn, primals, variables)

    @abc.abstractmethod
    def attach(
        self, primals: list[Tensor], outputs: list[Tensor], rule: FlatRule, kept_from: int = 0
    ) -> list[Tensor]:
        """Return `outputs`, whose gradient is now `rule(upstreams, returned[kept_from:])`.

        It keeps no other tensor alive.
        """

    def attach_late(
        self,
        primals: list[Tensor],
        outputs: list[Tensor],
        rule: FlatRule,
        kept_from: int = 0,
        *,
        late: Callable[[], Tensor | None],
    ) -> list[Tensor]:
        """`attach`, with one more upstream at the end: what `late` gives in the backward pass.

        Where rules are traced before that, a `None` arrives as a 1.
        """
        return self.attach(primals, outputs, lambda up, kept: rule([*up, late()], kept), kept_from)

    def may_be_differentiated(self, tensor: Tensor) -> bool:
        return True

    @abc.abstractmethod
    def map_range(self, fn: Callable[[Tensor], Tensor], count: int, chunk: int) -> Tensor:
        """Stack `fn(i)` for i below `count`, `chunk` at a time. `fn` only calls pullbacks."""

    @abc.abstractmethod
    def map_rows(self, fn: Flat, tensors: list[Tensor]) -> list[Tensor]:
        """Stack the results of `fn` for each row alone, as a batch of one, in vectorised ops.

        `fn` may take derivatives, but the result has none. Not every `fn` can be vectorised.
        """

    @abc.abstractmethod
    def scan(self, step: ScanStep, carry: Tensors, stacked: Tensors) -> tuple[Tensors, Tensors]:
        """As `keras.ops.scan`, with no derivative. It holds one step's values at a time."""

    def less_one_hot(self, matrix: Tensor, columns: Tensor) -> Tensor:
        """Lower by 1 the entry of each row that `columns` names. It may overwrite `matrix`."""
        positions = keras.ops.arange(matrix.shape[1], dtype="int32")
        return keras.ops.where(positions == columns, matrix - 1, matrix)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """`total + left @ right`, which may overwrite `total`."""
        return total + keras.ops.cast(keras.ops.matmul(left, right), total.dtype)

    def program(self, tier: Tier, keeps_effects: bool = False) -> Program:
        """Return `run(fn, variables, arrays)`, which computes `fn(arrays)`.

        The `variables` that `fn` uses go in with their present values, those of an open scope too.
        What `fn` assigns is dropped, unless the program `keeps_effects`. It traces `fn` once per
        set of shapes and keeps no reference to it, so a cached program keeps no model alive.
        """

        def run(fn: Callable[[list[Tensor]], Any], _: Any, arrays: list[Any]) -> Any:
            with contextlib.nullcontext() if keeps_effects else Scope():
                return fn(list(map(_as_tensor, arrays)))

        return run

    @abc.abstractmethod
    def watch_batches(
        self, model: keras.Model, arguments: tuple[Any, ...]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        """Return the batches in a call of `train_function`, and arguments that replay them."""

    def past_kernels(self, run: Callable[[], Any]) -> Any:
        """`run()`, in which a kernel without a derivative fails only once that is needed."""
        return run()

    def last_pull(self) -> contextlib.AbstractContextManager[Any]:
        """A context whose first pullback is the last of its pass, and may free what that kept."""
        return contextlib.nullcontext()

    def not_recording(self) -> contextlib.AbstractContextManager[Any]:
        """A context whose results will not be differentiated, so that it can save the work."""
        return contextlib.nullcontext()

    def in_turn(self) -> contextlib.AbstractContextManager[Any]:
        """A context whose passes each wait for the pullbacks before, and so do not pile up."""
        return contextlib.nullcontext()

    def is_recorded(self, tensor: Tensor) -> bool:
        """Whether a gradient may be asked of it. Compiled code drops one that is not."""
        return True

    def has_float64(self) -> bool:
        """Whether the framework's tensors can hold float64."""
        return True

    @abc.abstractmethod
    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which float32 products keep all their bits, where a GPU would use TF32."""

    @abc.abstractmethod
    def call_host(
        self, fn: HostFunction, tensors: list[Tensor], like: list[tuple[Sequence[Any], str]]
    ) -> list[Tensor]:
        """`fn(arrays, shapes)` as tensors of the shapes and dtypes `like`, with no derivative."""

    def calls_host(self) -> bool:
        """Whether the graph being traced has a call of Python that the framework would save."""
        return False

    def excusing_host_reads(self) -> contextlib.AbstractContextManager[Any]:
        """A context whose reads `host_reads` leaves out, because a rule covers them."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def host_sources(self, fn: Flat, tensors: list[Tensor], past_stops: bool) -> set[int] | None:
        """The positions of the `tensors` that reach a result of `fn` by way of Python code.

        A `stop_gradient` after that code cuts the path. One before it does too, unless `past_stops`
        is set. The result is `None` if `fn` reads values that cannot be followed.
        """

    def host_reads(self) -> contextlib.AbstractContextManager[list[Any]]:
        """Lists the reads of tensors into Python that autodiff would pass over in silence."""
        return contextlib.nullcontext([])

    def loses_upstream(
        self, pull: Flat, upstreams: list[Tensor], pulled: list[Tensor]
    ) -> bool | None:
        """Whether `pulled = pull(upstreams)` depends on them in a way that autodiff cannot see.

        The result is `None` if there is no graph to read. The caller can then compare values.
        """
        return None

    @abc.abstractmethod
    def lacking_op(self, error: Exception) -> str | None:
        """The op for which the framework has no derivative, if that is what `error` says."""

    def unchecked(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a missing derivative counts as zero, for the checker to find."""
        return contextlib.nullcontext()

    def screening(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a value that would crash a device's kernel raises before it."""
        return contextlib.nullcontext()

    def without_remat(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which `keras.remat(f)` is `f`, where it would hide the inside of `f`."""
        return contextlib.nullcontext()

    def is_remat(self, value: object) -> bool:
        """Whether `value` is a wrapper that `keras.remat` made around its `__wrapped__`."""
        return False

    def local(self, tensor: Tensor) -> Tensor:
        """`tensor`, in a form that a rule made here may close over."""
        return tensor

    def current_trace(self) -> object:
        """An object that identifies the running trace.

        It is another one inside a compiled `cond`, loop or function, whose tensors cannot be used
        outside.
        """
        return None

    def read(self, variable: keras.Variable, is_constant: bool = False) -> Tensor:
        """The variable's present value as a tensor that a later assignment leaves alone.

        If it `is_constant`, no pass assigns it.
        """
        return variable.value

    def finish_first(self, tensor: Tensor) -> Tensor:
        """The identity. Its backward pass, and so the weight update, waits for `tensor`."""
        return tensor

    def reading(
        self, variables: Sequence[keras.Variable]
    ) -> contextlib.AbstractContextManager[Any]:
        """A context that raises `WeightsInUseError` if a running `fit` spoils these reads."""
        return contextlib.nullcontext()

    def values_of(self, tensor: Tensor) -> np.ndarray | None:
        """The tensor's values, or `None` if it is being traced and has none."""
        return self.to_numpy(tensor) if hasattr(tensor, "numpy") else None

    def freeze_randomness(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Return a context in which the framework's own generator always starts as it is now."""
        return contextlib.nullcontext

    def holds_anywhere(self, flag: Tensor) -> bool:
        """Whether an eager flag is set, for any element of a `vectorized_map` around it."""
        return bool(flag)

    def random_state(self) -> bytes | None:
        """Changes with each draw from the framework's own generator, if Keras uses that."""
        return None

    def trace(self, fn: Callable[[Any], Any], arrays: Any) -> Callable[[], Hashable]:
        """Trace `fn(arrays)` for its effects in Python, and throw the graph away.

        The result gives a fingerprint of the graph: its ops and its constants.
        """
        fn(arrays)
        return lambda: None

    def is_traced(self, value: object) -> bool:
        """Whether `value` is a tensor that belongs to a trace, and has no values."""
        return False

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which ops run at once, even while a function is being traced."""
        return contextlib.nullcontext()

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        """The tensor's values, possibly as a read-only view."""
        return np.asarray(tensor)

    def untraced(self, function: Function) -> Function:
        """Hide `function` from the framework's Python rewriter."""
        return function

    def require_shape(self, tensor: Tensor, like: Tensor, message: str) -> Tensor:
        """Check at run time the dimensions that were unknown while tracing."""
        return tensor

    def warn_if(self, condition: Tensor, message: str) -> None:
        """Tell the user `message` whenever any per-row flag in `condition` turns out true."""
        if self.to_numpy(condition).any():
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def replica_count(self) -> int:
        """The number of replicas whose losses are summed in the current context."""
        return 1

    def is_lent(self, variable: keras.Variable) -> bool:
        """Whether a running `fit` holds the variable's value, so that writing it would be lost."""
        return False

    def is_frozen_by_trace(self, variable: keras.Variable) -> bool:
        """Whether the running trace would treat the variable as a constant."""
        return False


def only_wanted(
    pull: Callable[[list[Tensor]], Any], sources: list[Tensor], wanted: Sequence[bool] | None
) -> list[Tensor | None]:
    """`pull` of the `wanted` sources, with `None` in the places of the others."""
    flags = [True] * len(sources) if wanted is None else wanted
    found = iter(pull(list(itertools.compress(sources, flags))))
    return [next(found) if is_wanted else None for is_wanted in flags]


def _as_tensor(array: Any) -> Tensor:
    """Keras would turn float64 into its own default."""
    is_float = isinstance(array, np.ndarray | np.generic) and array.dtype.kind == "f"
    return keras.ops.convert_to_tensor(array, array.dtype.name if is_float else None)
