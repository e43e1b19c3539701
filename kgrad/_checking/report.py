"""What `check_gradients` found."""

import dataclasses
from collections.abc import Sequence

from kgrad._display.tables import html_table, text_table

_HEADER = ("tensor", "order", "against", "error", "allowed", "result")
_ALIGN = "<><>><"


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    order: int
    against: str
    error: float
    allowed: float
    note: str = ""
    #: Whether the measurement was too imprecise to have shown a fault.
    blunt: bool = False

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


class GradientReport:
    """The result of `check_gradients`. It prints as a table with a row per tensor and order.

    Examples:
        >>> report = kgrad.check_gradients(ops.sin, [1.0, 2.0])
        >>> report.passed, report.failures
        (True, [])
    """

    def __init__(self, findings: Sequence[Finding]) -> None:
        self._findings = list(findings)

    @property
    def passed(self) -> bool:
        """Whether no gradient was found wrong. See `inconclusive` too."""
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """The inputs, by argument name, and the weights, by path, whose gradient is wrong."""
        return list(dict.fromkeys(row.name for row in self._findings if not row.passed))

    @property
    def inconclusive(self) -> list[str]:
        """The inputs and weights whose gradient could not be measured well enough to tell."""
        names = dict.fromkeys(row.name for row in self._findings if row.blunt)
        return [name for name in names if name not in self.failures]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return text_table(_HEADER, self._rows(), _ALIGN)

    def _repr_html_(self) -> str:
        return html_table(_HEADER, self._rows(), _ALIGN)

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                *(row.name, str(row.order), row.against, f"{row.error:.1e}", f"{row.allowed:.1e}"),
                ("WRONG" if not row.passed else "inconclusive" if row.blunt else "ok")
                + (f": {row.note}" if row.note else ""),
            )
            for row in self._findings
        ]


class GradientCheckError(AssertionError):
    """A gradient is wrong. `report` is the `GradientReport`.

    Examples:
        >>> wrong = kgrad.custom_gradient(lambda x: (2 * x, lambda upstream: upstream))
        >>> try:
        ...     kgrad.check_gradients(wrong, [1.0])
        ... except kgrad.GradientCheckError as error:
        ...     print(error.report.failures)
        ['x']
    """

    def __init__(self, report: GradientReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"Wrong gradient for {self.report.failures}.\n\n{self.report}"
