"""The answers that the analysis gives."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from keras import activations

from kgrad._backend import Tensor

Value = TypeVar("Value")


class Until(enum.Enum):
    """What ends a verdict."""

    #: It holds for all weights and data, until the model or the function itself changes.
    CHANGED = enum.auto()
    #: It also ends when one of the weights that are all zero now becomes anything else.
    ZERO_MOVES = enum.auto()
    #: It was seen only at the present weights or rows, so it is never kept.
    NEXT_CALL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Verdict(Generic[Value]):
    """An answer to "may I assume...", with its reason and what would end it."""

    value: Value
    #: A clause that can follow "because" in an error message.
    reason: str
    until: Until = Until.CHANGED


class Rows(enum.IntEnum):
    """What a row's result depends on. The later members allow fewer shortcuts."""

    #: It depends on that row alone, so rows may be batched, copied and padded freely.
    INDEPENDENT = 0
    #: It also depends on noise, a state or the size of the batch, but not on the other rows.
    POSITIONAL = 1
    #: No probe could tell, so it is treated as coupled.
    UNKNOWN = 2
    COUPLED = 3


class Head(NamedTuple):
    """What kind of values an output holds."""

    #: One of these:
    #: - "softmax" or "sigmoid": that activation was seen to make it, from `logits`.
    #: - "distribution": its sum has no derivative, however it is computed.
    #: - "logits": a classifier's own logits. "scores": logits that the user asked for.
    #: - "plain": none of the above. "unknown": nothing could tell.
    kind: str = "unknown"
    logits: Tensor | None = None
    #: The axis of the classes; `None` if they are spread over all axes but the first.
    axis: int | None = -1
    #: For a distribution that a probe found, the bounds of the sum that real rows must show.
    total: tuple[float, float] | None = None
    #: For one output that stands for two classes, the value above which it predicts class 1.
    threshold: float | None = None
    #: Whether the activation has another backward pass, which a way through `logits` would skip.
    is_overridden: bool = False

    def activate(self, logits: Tensor) -> Tensor:
        if self.kind == "softmax":
            return activations.softmax(logits, axis=self.axis)
        return activations.sigmoid(logits)


def strictest(verdicts: Iterable[Verdict[Rows]]) -> Verdict[Rows]:
    return max(verdicts, key=lambda verdict: verdict.value)


def describe_coupling(rows: Verdict[Rows]) -> str:
    """The start of a message about rows that are coupled, or may be."""
    hedge = "may " if rows.value is Rows.UNKNOWN else ""
    return f"The rows of a batch {hedge}affect each other, because {rows.reason}"


def require_own_rows(rows: Verdict[Rows], what: str) -> None:
    """Refuse `what`, which is defined for each example, if the rows may affect each other."""
    if rows.value < Rows.UNKNOWN:
        return
    remedy = (
        "Call `kgrad.gradient` once on real rows, so that the model is probed on those. In "
        "`kgrad.ops`, pass `lambda x: model(x)` to promise that its rows are independent."
        if rows.value is Rows.UNKNOWN
        else "`kgrad.ops.gradient` and `jvp` differentiate a batch as a whole; for "
        "`kgrad.ops.jacobian`, make the batch one example, as in "
        "`kgrad.ops.jacobian(lambda x: model(x[0])[None], x[None])`."
    )
    raise ValueError(f"{what} is defined for each example. {describe_coupling(rows)}. {remedy}")
