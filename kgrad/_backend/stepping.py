"""What a back end provides for a step that reads and assigns variables.

The defaults suit a framework that runs Python as it is, on one device.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kgrad._backend.interface import Tensor

Arguments = tuple[Any, ...]
_READS_A_VALUE = re.compile(
    "symbolic `?tf.Tensor`? as a Python|convert a symbolic tf.Tensor|has no attribute 'numpy'"
    "|boolean conversion of traced|where concrete value is expected|was called on traced array"
    "|not 'SymbolicTensor'|is only available when eager execution"
)
_USES_A_LEAK = re.compile("Encountered an unexpected tracer|is out of scope and cannot be used")


class Stepping:
    #: Whether autodiff can follow a variable itself, and sees only what happens inside a pass.
    watches_variables = False

    def is_tracing(self) -> bool:
        return False

    def released(self, tensor: Tensor) -> Tensor:
        """The result of a pass, without its graph if nothing can differentiate it any more."""
        return tensor

    def traces_steps(self, model: keras.Model) -> bool:
        """Whether `fit` traces the model's step, which then sees no values."""
        return False

    def first_batch(self, model: keras.Model, epochs: Any) -> Any:
        """A batch from the iterator of `fit`, drawn so that the later ones are as without kgrad."""
        return next(iter(epochs.data_adapter.get_numpy_iterator()), None)

    def next_spec(self, arguments: Arguments) -> Any:
        """The shapes of the batch in a call of `train_function`, if its data can tell them."""
        return None

    def updating(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """A context in which Keras's own step works after some weights have been frozen."""
        return contextlib.nullcontext()

    def received(self, model: keras.Model, arguments: Arguments) -> Arguments:
        """Comes first in a `train_function`. After it, the variables hold the present state."""
        return arguments

    def lend(self, value: Tensor) -> Tensor:
        """A variable's storage as a tensor that keeps its value, if `reclaim` precedes a change."""
        return value

    def reclaim(self, value: Tensor) -> None:
        """Give the variable with this storage memory that no tensor from `lend` shares."""

    def rehearsing(self) -> contextlib.AbstractContextManager[Any]:
        """What `run` sets up around a step, for a run of it in a scope that is thrown away."""
        return contextlib.nullcontext()

    def untraced(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which an eager branch or loop runs as Python, and so sees values."""
        return contextlib.nullcontext()

    def on_replicas(self, model: keras.Model, action: Callable[[], object]) -> None:
        """Outside a step, run code that steps an optimizer."""
        action()

    def creating(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """A context in which new variables are laid out over the model's devices."""
        return contextlib.nullcontext()

    def run(
        self,
        model: keras.Model,
        step: Callable[[Any], dict[str, Tensor]],
        arguments: Sequence[Any],
        outside: Sequence[keras.Variable],
    ) -> Any:
        """Be `train_step(*arguments)` or `test_step`. `outside` are variables of no model's."""
        return step(*arguments)

    def guarded(
        self, model: keras.Model, make: Callable[[], Any], outside: Sequence[keras.Variable] = ()
    ) -> Any:
        """The `train_function` or its like from `make()`, such that no error loses the weights."""
        return make()

    def replicas(self) -> int:
        """How many copies of the step run side by side, each on a part of the batch."""
        return 1

    def sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors

    def pooling(self, metrics: Sequence[keras.Metric]) -> contextlib.AbstractContextManager[Any]:
        """A context in which the metrics' results are those of all processes together."""
        return contextlib.nullcontext()

    def start_replicas(self, weights: Sequence[keras.Variable]) -> None:
        """Give each replica the weights of the first."""

    def can_drift(self, variable: keras.Variable) -> bool:
        """Whether each replica keeps what it has assigned to the variable to itself."""
        return True

    def apply(
        self, optimizer: keras.Optimizer, gradients: list[Tensor], weights: list[keras.Variable]
    ) -> None:
        """One step of the optimizer, with gradients that are the same on each replica."""
        optimizer.apply(gradients, weights)


@contextlib.contextmanager
def naming_mistakes() -> Iterator[None]:
    """Turn the frameworks' errors for code that cannot be traced into ones that say what to do."""
    try:
        yield
    except Exception as error:  # The frameworks use many kinds, and Keras changes some of them.
        if _READS_A_VALUE.search(str(error)):
            raise TypeError(
                "The code is compiled, so its tensors have no values yet, but it reads one in "
                "Python, as `if`, `while`, `float` and NumPy do. Use `keras.ops.cond` or "
                "`keras.ops.where`, or return the tensor. To debug, compile a `Trainer` with "
                "`run_eagerly=True`, or leave `jit` out."
            ) from error
        if _USES_A_LEAK.search(str(error)):
            raise ValueError(
                "A tensor was taken out of the function that computed it, such as through a list "
                "or an attribute, or by an assignment inside `vectorized_map`. Return it instead: "
                "with `has_aux=True`, a differentiated function returns `(loss, anything_else)`."
            ) from error
        raise
