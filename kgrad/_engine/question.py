"""What a call asks of a model, apart from the data."""

import dataclasses
from types import EllipsisType
from typing import NamedTuple, Self

import keras

from kgrad._function.loss import DataLoss
from kgrad._function.selection import Selection
from kgrad._settings.arguments import optional_count


@dataclasses.dataclass(frozen=True)
class Batching:
    """The keywords that say how data goes through a model."""

    batch_size: int | None = None
    verbose: str | int = "auto"
    steps: int | None = None
    jit_compile: str | bool = "auto"
    #: Whether the function that was called has such a `steps`.
    has_steps: bool = False
    #: Whether even the first run is compiled, as more will follow.
    compiles_at_once: bool = False

    @classmethod
    def of(
        cls,
        batch_size: int | None,
        verbose: str | int,
        steps: int | None | EllipsisType = ...,
        jit_compile: str | bool = "auto",
    ) -> Self:
        if verbose not in ("auto", 0, 1, 2):
            raise ValueError(f"`verbose` must be 'auto', 0, 1 or 2. Received: verbose={verbose!r}")
        if jit_compile not in ("auto", True, False):
            raise ValueError(
                "`jit_compile` must be 'auto', True or False. "
                f"Received: jit_compile={jit_compile!r}"
            )
        count = None if isinstance(steps, EllipsisType) else optional_count("steps", steps)
        batch_size = optional_count("batch_size", batch_size)
        return cls(batch_size, verbose, count, jit_compile, has_steps=steps is not ...)


class Question(NamedTuple):
    #: As the user passed it.
    model: keras.Layer
    selection: Selection
    batching: Batching = Batching()
    #: If there is one, it is differentiated in place of the target.
    loss: DataLoss | None = None
    #: Whether the loss is that of all rows as one batch, and not each example's own.
    of_all_rows: bool = False
    #: Whether the derivative is in the weights, so that the input need not have one.
    of_weights: bool = False
    #: Whether weights for the whole output take the place of the target.
    has_upstream: bool = False
