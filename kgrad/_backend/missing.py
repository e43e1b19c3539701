"""The error for a derivative that a framework lacks, and the order of that derivative."""

import threading

import keras


class MissingDerivativeError(ValueError, NotImplementedError):
    """The framework cannot differentiate an op that often."""


def missing_derivative(op: str, order: int, remedy: str = "") -> MissingDerivativeError:
    return MissingDerivativeError(
        f"The way to the output leads through {op}, which has no derivative of order {order} on "
        f"{keras.config.backend()}. {remedy}{' Or give' if remedy else 'Give'} that step a rule "
        "with `kgrad.custom_gradient`, or put `stop_gradient` on its result to leave it out."
    )


class _Pullbacks(threading.local):
    """The pullbacks that this thread has run, from which the order of the next one follows."""

    def __init__(self) -> None:
        self.count = 0
        #: By order, the count at the latest pullback of that order.
        self._latest: dict[int, int] = {}

    def note(self, order: int) -> None:
        self.count += 1
        self._latest[order] = self.count

    def order_since(self, count: int) -> int:
        """The highest order among the pullbacks after the first `count`, or 0."""
        return max((order for order, at in self._latest.items() if at > count), default=0)


pullbacks = _Pullbacks()
