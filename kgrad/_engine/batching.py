"""The keywords that say how data goes through a model."""

import dataclasses
from typing import Self

from kgrad._settings.arguments import optional_count


@dataclasses.dataclass(frozen=True)
class Batching:
    batch_size: int | None = None
    verbose: str | int = "auto"
    steps: int | None = None
    jit_compile: str | bool = "auto"

    @classmethod
    def of(
        cls,
        batch_size: int | None,
        verbose: str | int,
        steps: int | None = None,
        jit_compile: str | bool = "auto",
    ) -> Self:
        if verbose not in ("auto", 0, 1, 2):
            raise ValueError(f"`verbose` must be 'auto', 0, 1 or 2. Received: verbose={verbose!r}")
        if jit_compile not in ("auto", True, False):
            raise ValueError(
                "`jit_compile` must be 'auto', True or False. "
                f"Received: jit_compile={jit_compile!r}"
            )
        batch_size, steps = optional_count("batch_size", batch_size), optional_count("steps", steps)
        return cls(batch_size, verbose, steps, jit_compile)
