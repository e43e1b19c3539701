"""Run the user's own code on a few rows, at weights that are not its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import keras
import numpy as np

from kgrad._analysis.draws import Draw, Values
from kgrad._analysis.verdicts import Verdict
from kgrad._backend import native
from kgrad._backend.interface import Tier, WeightsInUseError
from kgrad._backend.keras_scopes import Scope
from kgrad._backend.shared_setting import replaced
from kgrad._core.passes import running, tracing
from kgrad._core.state import run_program
from kgrad._core.structures import distinct, floats_of
from kgrad._core.types import Structure

Case = TypeVar("Case")
Outcome = TypeVar("Outcome")


class Probe:
    """A function of nested tensors, ready to be run on small arrays. It changes no state."""

    def __init__(
        self, function: Callable[[Structure], Structure], variables: Sequence[keras.Variable]
    ) -> None:
        self._function, self._variables = function, variables
        self._program = native.program(Tier.BRIEF)

    def run(self, values: Values, arrays: Structure) -> Structure:
        """The function of `arrays`, while those variables read as in `values`."""

        def quietly(tensors: Structure) -> Structure:
            with replaced(running, "probing", True), tracing(checking=True), native.screening():
                return self._function(tensors)

        variables = distinct([*self._variables, *(variable for variable, _ in values)])
        # Its results are compared, at tolerances that TF32 would exceed.
        with Scope(values), native.unchecked(), native.full_precision(), np.errstate(all="ignore"):
            return run_program(self._program, quietly, variables, arrays)

    def first_finite(
        self, draws: Iterable[Draw], batches: Callable[[Structure], list[Structure]] | None = None
    ) -> Verdict[Structure]:
        """The result at the first of the draws that gives a finite one, or else at the last.

        If `batches` makes several of a draw's rows, the result is a list with one for each.
        """

        def run(draw: Draw) -> Structure:
            if batches is None:
                return self.run(draw.weights, draw.x)
            return [self.run(draw.weights, batch) for batch in batches(draw.x)]

        for draw, result in attempts(run, draws):
            verdict = Verdict(result, "a probe showed it", draw.until)
            if all(np.isfinite(leaf).all() for leaf in floats_of(result)):
                break
        return verdict


def attempts(
    action: Callable[[Case], Outcome], cases: Iterable[Case]
) -> Iterator[tuple[Case, Outcome]]:
    """Each case on which `action` works, with its outcome. If none does, the last error is raised.

    The user's code may reject invented weights or rows with any exception. Going on is safe,
    because nothing is concluded from a case that failed.
    """
    errors, has_worked = [], False
    for case in cases:
        try:
            outcome = action(case)
        except WeightsInUseError:
            raise
        except Exception as error:
            errors = [error]
        else:
            has_worked = True
            yield case, outcome
    if not has_worked:
        raise errors[0]


def attempt(action: Callable[[], Outcome]) -> Outcome | None:
    """The outcome of `action`, or `None` if it fails, which the caller must take as not knowing."""
    return next(attempts(lambda case: case(), [action, lambda: None]))[1]
