"""What a function did while it ran: the rules it attached and the derivatives it took."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

_thread = threading.local()


@dataclasses.dataclass
class Trace:
    #: Set by the checker: custom rules step aside, so autodiff sees the forward pass.
    bypass_rules: bool = False
    has_rules: bool = False
    has_derivatives: bool = False
    nonlinear_rules: list[str] = dataclasses.field(default_factory=list)

    def require_linear(self, purpose: str, remedy: str) -> None:
        if self.nonlinear_rules:
            raise ValueError(
                f"{purpose} needs gradient rules that are linear in their upstream, but "
                f"{self.nonlinear_rules[0]} is declared `linear=False`. {remedy}"
            )


def open_traces() -> list[Trace]:
    return vars(_thread).setdefault("traces", [])


@contextlib.contextmanager
def tracing(*, bypass_rules: bool = False) -> Iterator[Trace]:
    trace = Trace(bypass_rules)
    open_traces().append(trace)
    try:
        yield trace
    finally:
        open_traces().pop()
