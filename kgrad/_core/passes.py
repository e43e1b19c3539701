"""What is going on in this thread while a model or a function runs."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from kgrad._core.types import Structure


class Tap(NamedTuple):
    """Intercepts a method of `owner`."""

    owner: object
    attribute: str
    #: Takes the method's first argument and its result, and returns the result to use.
    hook: Callable[[Structure, Structure], Structure]
    #: If set, the hook takes the method and its positional arguments, and makes the call itself.
    around: bool = False
    #: Whether it changes the backward pass.
    overrides: bool = False


@dataclasses.dataclass
class Trace:
    """What a function did while it ran: the rules it attached and the derivatives it took."""

    #: Set by the checker: custom rules step aside, so autodiff sees the forward pass.
    bypass_rules: bool = False
    #: Set by the checker: a missing derivative counts as zero, for it to find and report.
    checking: bool = False
    #: How many more times the code inside may be differentiated because of this trace.
    orders: int = 0
    #: Whether the code inside computes in float16, so that its pullbacks are scaled.
    half: bool = False
    #: Whether it differentiates in weights.
    of_weights: bool = False
    #: Whether `half` is to be set once a float16 layer runs.
    finds_half: bool = False
    has_rules: bool = False
    has_derivatives: bool = False
    calls_host: bool = False
    nonlinear_rules: list[str] = dataclasses.field(default_factory=list)

    def require_linear(self, purpose: str, remedy: str) -> None:
        if self.nonlinear_rules:
            raise ValueError(
                f"{purpose} needs gradient rules that are linear in their upstream, but "
                f"{self.nonlinear_rules[0]} is declared `linear=False`. {remedy}"
            )


class _Running(threading.local):
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        #: The open taps, by the id of their owner, in the order in which they were opened.
        self.taps: dict[int, list[Tap]] = {}
        #: The taps that change a backward pass, in a group for each time that some were opened.
        self.overrides: tuple[dict[int, list[Tap]], ...] = ()
        #: While a rule runs: by the id of each tensor in its `variables`, the weight.
        self.rule_weights: dict[int, Any] = {}
        #: Whether the code that runs is known to draw no random number.
        self.draws_nothing = False
        #: Whether the next pass is pulled back just once, and nothing differentiates that.
        self.is_first_order = False
        #: The layers that are running with their fused kernels, on the strength of that.
        self.fused_layers: list[Any] = []
        #: Whether a model is being probed, at weights and rows that are not its own.
        self.probing = False
        #: How deep each rule has called itself.
        self.rule_depths: collections.Counter[Hashable] = collections.Counter()
        #: By id of the `Regularized` model in a step: the passes that `call` keeps for its loss.
        self.kept_passes: dict[int, dict[int, Any]] = {}


running = _Running()


@contextlib.contextmanager
def tracing(
    *,
    bypass_rules: bool = False,
    checking: bool = False,
    orders: int = 0,
    half: bool | None = False,
    of_weights: bool = False,
) -> Iterator[Trace]:
    trace = Trace(bypass_rules, checking, orders, bool(half), of_weights, half is None)
    running.traces.append(trace)
    try:
        yield trace
    finally:
        running.traces.pop()
