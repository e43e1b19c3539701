"""Find by experiment what each row of a function's outputs depends on.

Some rows of a batch are watched. A pullback from them must be zero in the other rows, and their
values and gradients must stay the same when those others change, and in a batch of another size.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.draws import Draw, Values, draws, whole_columns, with_numbers
from kgrad._analysis.probes import Probe, attempt, attempts
from kgrad._analysis.verdicts import Rows, Verdict
from kgrad._backend import Tensor
from kgrad._backend.keras_scopes import Scope
from kgrad._core.linearization import Linearization
from kgrad._core.passes import tracing
from kgrad._core.plain_layers import first_order
from kgrad._core.structures import blank_like, float_positions, floats_of, map_present, widened
from kgrad._core.tensors import at_least_float32, is_float, ramp
from kgrad._core.types import Structure, TensorFunction

# By the half type that takes part: the share of a value that counts as a change, and its rounding.
_TOLERANCES = {None: (1e-4, 4e-6), "float16": (1e-2, 8e-3), "bfloat16": (5e-2, 6e-2)}
# With more weights than this, one draw that tells is enough.
_LARGE_MODEL = 2**20


class RowFindings(NamedTuple):
    #: A verdict for each leaf of the outputs.
    rows: Sequence[Verdict[Rows]]
    #: The structure of the outputs.
    layout: Structure
    #: The variables that one batch leaves changed for the next, and that matter to it.
    carried: Sequence[keras.Variable] = ()


class _Run(NamedTuple):
    #: `None` for an output that is not of floats or has no rows.
    outputs: list[Any]
    #: For each float input, the gradient of the watched rows. Empty if there is no derivative.
    gradients: list[np.ndarray]
    #: The values that the function assigned.
    state: list[np.ndarray]


def probe_rows(
    function: TensorFunction,
    x: Structure,
    name: str,
    variables: Sequence[keras.Variable],
    half: str | None,
    any_size: bool,
    is_invented: bool = False,
    labels: int = 0,
) -> RowFindings:
    """`name` is for messages. If the function should take `any_size` of batch and does not, or
    fails on every draw, its error is raised. `is_invented` says that `x` is no real data. Its
    last leaves, that many, are `labels`.
    """
    experiment = _Experiment(function, variables, half, any_size)
    is_large = sum(math.prod(variable.shape) for variable in variables) > _LARGE_MODEL
    seen: list[list[Rows]] = []
    with np.errstate(all="ignore"):
        experiment.find_numbers(variables, x, labels)
        every = draws(variables, x, experiment.kept)
        for draw, found in attempts(experiment.examine, _until_enough(every, seen)):
            seen.append(found)
            until = draw.until
            if is_large and experiment.has_moved and Rows.UNKNOWN not in found:
                break
    rows = [max(set(each) - {Rows.UNKNOWN}, default=Rows.UNKNOWN) for each in zip(*seen)]
    # A solver on the host may never return from a NaN, so it is not given one without need.
    if not experiment.has_moved or (is_invented and not experiment.calls_host):
        rows = _after_nan(experiment, draw, rows)
    reasons = {
        Rows.INDEPENDENT: f"{name} kept its rows apart in a probe",
        Rows.POSITIONAL: f"{name} depends on noise, a state or the size of the batch",
        Rows.UNKNOWN: f"in a probe, {name} gave no finite result, or passed a NaN on to other rows",
        Rows.COUPLED: f"in a probe of {name}, one row's result followed the others",
    }
    verdicts = [Verdict(each, reasons[each], until) for each in rows]
    return RowFindings(verdicts, experiment.layout, experiment.carried)


def _until_enough(every: Iterable[Draw], seen: list[list[Rows]]) -> Iterator[Draw]:
    """The fallbacks come only while some output has not been seen in any draw."""
    for draw in every:
        if draw.is_fallback and seen and {Rows.UNKNOWN} not in map(set, zip(*seen)):
            return
        yield draw


def _after_nan(experiment: "_Experiment", draw: Draw, rows: list[Rows]) -> list[Rows]:
    """The verdicts once a NaN has been tried, which gets through a saturated mixing of rows.

    It also gets through what cancels, such as a softmax's shift by the largest value of the batch.
    So where the outputs respond to numbers, it leaves the question open.
    """
    spread = attempt(lambda: experiment.spread_of_nan(draw)) or rows
    ceiling = Rows.UNKNOWN if experiment.has_moved else Rows.COUPLED
    return [max(old, min(new, ceiling)) for old, new in zip(rows, spread)]


class _Experiment:
    def __init__(
        self,
        function: TensorFunction,
        variables: Sequence[keras.Variable],
        half: str | None,
        any_size: bool,
    ) -> None:
        self._function, self._any_size = function, any_size
        self._share, self._rounding = _TOLERANCES[half]
        self._probes = [
            Probe(functools.partial(self._pass, pulls), variables) for pulls in (True, False)
        ]
        self._assigned: list[keras.Variable] = []
        self._connected: list[bool] = []
        #: Flags the entries of a row that take only values of the data.
        self.kept: Structure = None
        self.layout: Structure = None
        self.carried: list[keras.Variable] = []
        #: Whether any output was seen to respond to its input. If none did, all are saturated.
        self.has_moved = False
        self.calls_host = False

    def find_numbers(self, variables: Sequence[keras.Variable], x: Structure, labels: int) -> None:
        """Tell the whole floats that are numbers from those that are ids, by their derivatives."""
        flags = tree.flatten(whole_columns(x))
        count = len(flags) - labels
        flags[count:] = [each if each is None else np.True_ for each in flags[count:]]
        self.kept, positions = tree.pack_sequence_as(x, flags), float_positions(x)
        if not any(flags[at].any() for at in positions if at < count):
            return
        draw = next(draws(variables, x, self.kept))
        run = attempt(lambda: self._run(draw.weights, draw.x, np.ones_like(draw.watched), -1))
        for at, gradient, has_path in zip(positions, run.gradients if run else (), self._connected):
            # With a path but no gradient in any entry, the data has saturated the function.
            if at < count and has_path:
                flags[at] = flags[at] & ~gradient.any(axis=0) & gradient.any()
        self.kept = tree.pack_sequence_as(x, flags)

    def examine(self, draw: Draw) -> list[Rows]:
        """What each output depends on at this draw."""
        found = self._examine(draw, -1)
        if len(found) > 1 and max(found) is not Rows.INDEPENDENT:
            # The gradients are of all outputs together, so each must now be looked at alone.
            found = [self._examine(draw, at)[at] for at in range(len(found))]
        return found

    def spread_of_nan(self, draw: Draw) -> list[Rows]:
        """A NaN in the other rows passes through saturated units, where no number does."""

        def spoil(leaf: np.ndarray) -> np.ndarray:
            return np.where(draw.watched.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, np.nan)

        before, after = (
            self._run(draw.weights, x, draw.watched, -1).outputs
            for x in (draw.x, with_numbers(draw.x, self.kept, spoil))
        )
        spoilt = [
            old is not None and (np.isfinite(old) & np.isnan(new))[draw.watched].any()
            for old, new in zip(before, after)
        ]
        return [Rows.COUPLED if flag else Rows.INDEPENDENT for flag in spoilt]

    def _examine(self, draw: Draw, pulled: int) -> list[Rows]:
        watched = draw.watched
        first, changed = (
            self._run(draw.weights, x, watched, pulled) for x in (draw.x, draw.changed)
        )
        # Reversed and alone, the watched rows are at other places in a batch of another size.
        order = np.flatnonzero(watched)[::-1]
        alone = next_batch = None
        if self._any_size:
            x = map_present(lambda leaf: leaf[order], draw.x)
            alone = self._run(draw.weights, x, watched[order], pulled)
        if assigned := self._assigned:
            state = list(zip(assigned, map(ops.convert_to_tensor, first.state)))
            next_batch = self._run(draw.weights + state, draw.x, watched, pulled)

        def verdict(at: int, y: np.ndarray | None) -> Rows:
            if y is None:
                return Rows.INDEPENDENT
            if alone and np.shape(alone.outputs[at]) != y[order].shape:
                raise ValueError("The shape of a row's result follows the size of the batch.")
            if not (np.isfinite(y) & np.isfinite(changed.outputs[at]))[watched].any():
                return Rows.UNKNOWN
            self.has_moved |= _spread(y) > self._rounding * _largest(y)
            self.has_moved |= any(map(_largest, first.gradients))
            if self._leaks(first, watched) or self._differ(at, first, watched, changed, watched):
                return Rows.COUPLED
            if next_batch and self._differ(at, first, watched, next_batch, watched):
                self.carried = assigned
                return Rows.POSITIONAL
            is_placed = alone and self._differ(at, first, order, alone, slice(None), loosely=True)
            return Rows.POSITIONAL if is_placed else Rows.INDEPENDENT

        return [verdict(at, y) for at, y in enumerate(first.outputs)]

    def _leaks(self, run: _Run, watched: np.ndarray) -> bool:
        """Whether the pullback reaches other rows. A softmax may subtract the whole batch's
        largest value, and what rounding leaves of that does not count.
        """
        return any(
            _largest(g[~watched]) > self._share * _largest(g[watched]) for g in run.gradients
        )

    def _differ(
        self, at: int, old: _Run, rows: Any, new: _Run, new_rows: Any, loosely: bool = False
    ) -> bool:
        """A batch of another size is summed in another order, so it is compared `loosely`."""
        spread = _spread(old.outputs[at])
        # An offset may round a change of the value away. A gradient has no offset, so only where
        # there is none does the last bit of the value count.
        rounding = self._rounding * (5 if loosely else bool(old.gradients))
        share = self._share * (10 if loosely else 1)
        for before, after in zip(old.outputs[at][rows], new.outputs[at][new_rows]):
            size = _largest(before)
            if _largest(after - before) > share * min(spread, size) + rounding * size:
                return True
        # Rounding may flip a few ReLUs, which changes a few entries of a gradient a lot.
        allowed = max(3e-2 if loosely else 1e-3, 3 * self._share)
        return any(
            _norm(after[new_rows] - before[rows]) > allowed * _norm(before[rows])
            for before, after in zip(old.gradients, new.gradients)
        )

    def _run(self, values: Values, x: Structure, watched: np.ndarray, pulled: int) -> _Run:
        """With the pullback from output `pulled`, or from all for -1, if the function has one."""
        arrays = x, watched.astype("float32"), np.asarray(pulled, "int32")
        probe, result = next(attempts(lambda each: each.run(values, arrays), self._probes))
        self._probes = self._probes[self._probes.index(probe) :]
        return _Run(*result)

    def _pass(self, pulls: bool, tensors: Structure) -> Structure:
        (x, watched, pulled), gradients = tensors, []

        def has_rows(y: Tensor) -> bool:
            return is_float(y) and tuple(y.shape[:1]) == tuple(watched.shape)

        def upstream(at: int, y: Tensor) -> Tensor | None:
            flags = ops.reshape(watched, (-1, *[1] * (len(y.shape) - 1)))
            flags *= ops.cast(ops.logical_or(pulled == at, pulled < 0), "float32")
            return flags * ops.cast(ramp(y[:1]), "float32") if has_rows(y) else None

        with Scope() as scope, tracing() as trace, first_order():
            if pulls and floats_of(x):
                linearized = Linearization(lambda value: (self._function(value), None), x)
                outputs = linearized.y
            else:
                linearized, outputs = None, self._function(x)
        if linearized:
            upstreams = map(upstream, float_positions(outputs), linearized.outputs)
            with tracing() as backward:  # A rule may call NumPy where the forward pass does not.
                gradients = widened(linearized.plain_pull(list(upstreams)))
            self.calls_host |= backward.calls_host
            self._connected = linearized.connected
        self.calls_host |= trace.calls_host
        self.layout, self._assigned = blank_like(outputs), scope.assigned
        kept = [at_least_float32(y) if has_rows(y) else None for y in tree.flatten(outputs)]
        return kept, gradients, scope.effects()[0]


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype("float64")


def _largest(values: np.ndarray) -> float:
    return float(np.abs(_finite(values)).max(initial=0))


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(_finite(values)))


def _spread(values: np.ndarray) -> float:
    """The largest difference between two rows."""
    return _largest(np.fmax.reduce(values) - np.fmin.reduce(values))
