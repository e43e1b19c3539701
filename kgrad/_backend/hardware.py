"""What a back end knows of the devices that a query runs on. The defaults suit one CPU."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kgrad._backend.interface import Tensor

_OUT_OF_MEMORY = re.compile("out of memory|resource_exhausted|can't allocate memory", re.IGNORECASE)


class Devices:
    #: How many numbers a batch's forward pass should hold on a CPU. Once a batch outgrows the
    #: cache, convolutions slow down by half.
    cache_budget = 2**23
    #: Whether one program runs on all the devices. If not, each device gets batches of its own.
    shares_batches = False
    #: The exceptions among which `is_out_of_memory` finds the framework's.
    errors: tuple[type[Exception], ...] = (MemoryError, RuntimeError, ValueError)

    def free_memory(self) -> int | None:
        """The bytes that are free on one accelerator, or `None` if Keras computes on the CPU."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return type(error) is MemoryError or _OUT_OF_MEMORY.search(str(error)) is not None

    def count(self) -> int:
        """How many devices the user's distribution shares the rows among."""
        return 1

    def placing(self, number: int) -> contextlib.AbstractContextManager[Any]:
        """A context in which a program runs on that one of them."""
        return contextlib.nullcontext()

    def spread(self, arrays: Any, variables: Sequence[keras.Variable]) -> Any:
        """Nested arrays with their rows shared out, for a program that reads these variables."""
        return arrays

    def placed_like(self, array: np.ndarray, variable: keras.Variable) -> Tensor:
        """A value for `variable`, which is laid out over the devices as its own is."""
        return keras.ops.convert_to_tensor(array, variable.dtype)

    def start_copy(
        self, tensor: Tensor, to_numpy: Callable[[Tensor], np.ndarray]
    ) -> Callable[[], np.ndarray]:
        """Begin to copy `tensor` to the host without waiting. The result waits for the copy."""
        return functools.partial(to_numpy, tensor)
