"""Whether a file, in its own runtime, computes what the live model does."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from kgrad._analysis.probes import attempt
from kgrad._backend import native
from kgrad._backend.keras_scopes import Scope
from kgrad._core.lazy import lazy
from kgrad._core.structures import to_tensors
from kgrad._core.tensors import is_float
from kgrad._export.joined import JoinedEndpoints

Arrays: TypeAlias = list[np.ndarray]
#: Takes an array for each input, and gives one for each output.
Server: TypeAlias = Callable[[Arrays], Arrays]

TOLERANCE = 1e-4
# The nudge is about a hundred times the rounding error of a float32.
_NUDGE = 1e-5
# A graph is measured on two and three rows, so the file is tried on one, and on more. Rows with
# over `_LARGE_ROW` numbers go in the smaller batch, since a derivative may multiply their memory.
_BATCH, _SMALL_BATCH, _LARGE_ROW = 13, 4, 2**12
#: Each turns numbers between 0 and 1 into a row, of several scales, signs and kinds.
_STYLES: list[Callable[[np.ndarray], np.ndarray]] = [
    lambda unit: 0.05 + 0.9 * unit,
    lambda unit: 2 * unit - 1,
    lambda unit: 6 * unit - 3,
    lambda unit: 0 * unit,
    lambda unit: -0.05 - 3 * unit,
    lambda unit: np.round(8 * unit - 4),
    lambda unit: 0.02 * unit - 0.01,
    lambda unit: 20 * unit - 10,
    lambda unit: 6 + 10 * unit,
    lambda unit: 255 * unit,
    lambda unit: 200 * unit - 100,
    lambda unit: 1000 + 1000 * unit,
]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The rows on which a file is verified, and what the live model gives for them."""

    graph: JoinedEndpoints
    variables: Sequence[keras.Variable]
    live: Server
    #: Real rows for the model's own inputs. Without them, rows are invented.
    example: Arrays | None

    @lazy
    def rows(self) -> Arrays:
        """The example, or else those invented rows for which the live model is finite."""
        if self.example is not None:
            return self.example + self.graph.directions_for(self.example)
        plain = self.graph.plain_rows(len(_STYLES))
        rows = map(self._valid_row, _STYLES, _batches(plain, 1))
        if kept := [row for row in rows if row is not None]:
            return list(map(np.concatenate, zip(*kept)))
        warnings.warn(
            "The model is not finite for any row that kgrad invented, so its file is not fully "
            "verified. Pass real rows as `example=`.",
            stacklevel=2,
        )
        return plain

    def disagreement(self, served: Server) -> str | None:
        """A description of how the file differs from the live model, or `None` if they agree."""
        count = len(self.rows[0])
        size = _BATCH if sum(x[0].size for x in self.rows) <= _LARGE_ROW else _SMALL_BATCH
        filled = [x[np.arange(-(-count // size) * size) % count] for x in self.rows]
        batches = [next(_batches(filled, 1)), *_batches(filled, size)]
        results = [(served(batch), self.live(batch)) for batch in batches]
        for at, name in enumerate(self.graph.output_names):
            floor = _typical_size([expected[at] for _, expected in results])
            for batch, (got, expected) in zip(batches, results):
                if problem := self._compare(batch, at, got[at], expected[at], floor):
                    return f"in a batch of {len(batch[0])}, the output '{name}' {problem}"
        return None

    def _valid_row(self, style: Callable[[np.ndarray], np.ndarray], plain: Arrays) -> Arrays | None:
        """A row in that style. Its integers stay plain if they must, as they may be ids."""
        random, inputs = np.random.default_rng(_STYLES.index(style)), self.graph.input_count
        for kinds in ("fiu", "f"):
            row = [
                _cast(style(random.random(x.shape)), x.dtype)
                if x.dtype.kind in kinds and at < inputs
                else x
                for at, x in enumerate(plain)
            ]
            results = attempt(functools.partial(self.live, row))
            if results is not None and all(np.isfinite(each).all() for each in results):
                return row
        return None

    def _compare(
        self, batch: Arrays, at: int, got: np.ndarray, expected: np.ndarray, floor: float
    ) -> str | None:
        """Each row must agree, unless rounding decides its result, as it does at a kink."""
        if got.shape != expected.shape:
            return f"has the shape {got.shape}, not {expected.shape}"
        sizes = _norms(np.where(np.isfinite(expected), expected, 0)) + floor
        errors = _distances(got, expected)
        if (errors <= TOLERANCE * sizes).all():
            return None
        above, below = (self._nudged(batch, sign)[at] for sign in (1, -1))
        noise = np.nan_to_num(_distances(above, below), posinf=0)
        if not (is_wrong := errors > TOLERANCE * sizes + 2 * noise).any():
            return None
        worst = (errors / np.maximum(sizes, 1e-300))[is_wrong].max()
        return f"differs from the live model's by {worst:.1e}, relative, in {is_wrong.sum()} row(s)"

    def _nudged(self, batch: Arrays, sign: int) -> Arrays:
        """The live results if the inputs and weights had been rounded differently."""
        random = np.random.default_rng(0)

        def nudge(x: np.ndarray, at_zero: float) -> np.ndarray:
            step = sign * _NUDGE * (np.abs(x) + at_zero * (x == 0))
            return (x + step * random.standard_normal(x.shape)).astype(x.dtype)

        floats = [variable for variable in self.variables if is_float(variable)]
        values = [ops.convert_to_tensor(nudge(each.numpy(), 0), each.dtype) for each in floats]
        # Whole numbers stay, since they may be ids. A zero moves, which breaks ties among zeros.
        moved = [
            np.where((x == x.round()) & (x != 0), x, nudge(x, 1)) if is_float(x) else x
            for x in batch
        ]
        with Scope(zip(floats, values)):
            return list(map(native.to_numpy, self.graph(*to_tensors(moved))))


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _batches(arrays: Arrays, size: int) -> Iterator[Arrays]:
    for start in range(0, len(arrays[0]), size):
        yield [x[start : start + size] for x in arrays]


def _norms(values: np.ndarray) -> np.ndarray:
    rows = np.atleast_1d(values).astype("float64")
    return np.linalg.norm(rows.reshape(len(rows), -1), axis=1)


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row. It is infinite unless NaN and infinities are the same in both."""
    first, second = first.astype("float64"), second.astype("float64")
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(invalid="ignore"):
        distances = _norms(np.where(is_same, 0, first - second))
    return np.where(np.isnan(distances), np.inf, distances)


def _typical_size(results: Arrays) -> float:
    """A size against which the rounding in a small row is measured, such as a saturated one."""
    norms = np.concatenate([_norms(np.where(np.isfinite(each), each, 0)) for each in results])
    return float(np.median(norms) + 1e-2 * min(norms.max(), 1))
