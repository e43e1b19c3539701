"""Integrated gradients with `steps="auto"`: the points that the rows ask for, in full batches."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from keras import tree

from kgrad._attributions.paths import FLOAT32_ROUNDING, MAX_HELD, Path
from kgrad._attributions.sampling import Neighbourhood
from kgrad._attributions.text import (
    SHORTEST,
    TokenLog,
    cut,
    trimmed_length,
    trims_padding,
    used_length,
)
from kgrad._core.structures import map_present
from kgrad._core.types import Structure
from kgrad._data.rows import join_rows, padded_to, resize_rows
from kgrad._engine.loop import Argument, Kernel, Step, steps_of
from kgrad._engine.memory import MAX_ROWS, rows_within_budget
from kgrad._engine.query import Batch, Query
from kgrad._engine.scheduling import outcomes
from kgrad._engine.shapes import Shapes
from kgrad._structure.layer_tree import half_dtype

# The rows that are worked on together hold at most this many numbers.
_HELD_NUMBERS = 2**25
# The last rounds have few rows left, so a batch has no more points than this for each row.
_POINTS_PER_ROW = 4
# Texts get a program of their own length if that spares them this many tokens of padding.
_TOKENS_PER_PROGRAM = 32
_ROUNDING = {None: FLOAT32_ROUNDING, "float16": 2e-3, "bfloat16": 2e-2}


class Integrals(NamedTuple):
    """For each row of a batch."""

    shares: list[np.ndarray]
    delta: np.ndarray
    classes: np.ndarray
    steps: np.ndarray
    is_inexact: np.ndarray


def to_tolerance(
    query: Query, shapes: Shapes, start: Argument, is_data: bool, tolerance: float, log: TokenLog
) -> Iterator[Integrals]:
    """For each batch. `is_data` says whether the baseline `start` is a model input."""
    held = max(1, min(MAX_ROWS, _HELD_NUMBERS // (MAX_HELD * shapes.point_size)))
    batches = steps_of(
        query, None, held if query.is_free else query.capacity(), start, edit=log.note
    )
    found = outcomes(
        (step._replace(copies=_POINTS_PER_ROW) for step in batches),
        lambda step: functools.partial(_of_batch, step, is_data, tolerance),
    )
    return (integrals for _, integrals in found)


def refined(step: Step, found: Integrals, is_data: bool, tolerance: float) -> Integrals:
    """What fixed steps have `found` for this batch, with the inexact rows done again."""
    rows = np.flatnonzero(found.is_inexact)
    if step.query.is_free:
        step = _part(step, rows.tolist(), len(rows))
    parts = outcomes(
        [step._replace(copies=_POINTS_PER_ROW)],
        lambda part: functools.partial(_of_batch, part, is_data, tolerance),
    )
    again = join_rows([integrals for _, integrals in parts])
    again = again if step.query.is_free else _take(again, rows.tolist())

    def merged(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = np.array(old)
        result[rows] = new
        return result

    return tree.map_structure(merged, found, Integrals(*again))


def _of_batch(step: Step, is_data: bool, tolerance: float) -> Integrals:
    groups = list(_groups(step))
    found = join_rows([_integrate(group, is_data, tolerance, step) for _, group in groups])
    order = np.argsort(np.concatenate([rows for rows, _ in groups]))
    return Integrals(*map_present(lambda leaf: leaf[order], found))


def _groups(step: Step) -> Iterator[tuple[list[int], Step]]:
    """Texts go apart by their length, so that none is given the padding of a longer one."""
    if not trims_padding(step.query):
        yield list(range(step.rows)), step
        return
    masks, by_length = step.batch.x["padding_mask"], collections.defaultdict(list)
    for row in range(step.rows):
        by_length[trimmed_length(masks[row : row + 1])].append(row)
    for length, rows in by_length.items():
        used = max(used_length(masks[rows]), SHORTEST)
        is_worth_it = len(rows) * (length - used) >= _TOKENS_PER_PROGRAM
        x, baseline = cut((step.batch.x, step.batch.argument), used if is_worth_it else length)
        batch = _take(step.batch._replace(x=x, argument=baseline), rows)
        yield rows, step._replace(batch=Batch(*batch), rows=len(rows))


def _integrate(step: Step, is_data: bool, tolerance: float, whole: Step) -> list[Structure]:
    query, rounding = step.query, _ROUNDING[half_dtype(step.query.model)]
    shapes = query.shapes_of(step.batch.x)
    size = _batch_size(step, shapes)
    chosen, classes = _explained(step, size)
    paths = [Path(tolerance, rounding) for _ in range(step.rows)]
    active = dict(enumerate(paths))
    while active:
        for rows, positions in _round(active, size) if query.is_free else _in_place(active, step):
            part = _part(step, rows, size)
            alphas = np.nan_to_num(np.array(positions, query.dtype))
            shared = map_present(
                lambda leaf: resize_rows(leaf, size), [_take(chosen, rows), alphas]
            )
            values, shares = part.run(Kernel(_at_positions, (is_data,), True), *shared)
            for row, position, value, vector in zip(rows, positions, values, shares):
                if not np.isnan(position):
                    paths[row].add(position, value, vector.copy())
        for path in active.values():
            path.advance()
        active = {row: path for row, path in active.items() if path.positions}

    matrix = np.array([path.shares for path in paths])
    ends = np.cumsum([spec.size for spec in shapes.point_specs])[:-1]
    pieces = zip(np.split(matrix.astype(query.dtype), ends, axis=1), shapes.point_specs)
    shares = [piece.reshape(-1, *spec.shape) for piece, spec in pieces]
    return [
        [padded_to(a, b.shape) for a, b in zip(shares, query.shapes_of(whole.batch.x).point_specs)],
        (matrix.sum(axis=1) - [path.change for path in paths]).astype(query.dtype),
        classes,
        np.array([path.steps for path in paths]),
        np.isfinite(matrix).all(axis=1) & [not path.is_accurate for path in paths],
    ]


def _batch_size(step: Step, shapes: Shapes) -> int:
    if not step.query.is_free:
        return step.padded_rows
    capacity = rows_within_budget(shapes.activations, shapes.weights)
    # These are the powers of four, so that calls with other numbers of rows share programs.
    wanted = step.copies * 4 ** ((step.rows.bit_length() - 1) // 2)
    return step.query.batching.batch_size or min(capacity, wanted)


def _explained(step: Step, size: int) -> tuple[np.ndarray | None, np.ndarray]:
    """For each row, the entries of the output that are explained, and their class."""
    starts = range(0, step.rows, size)
    parts = (_part(step, list(range(at, min(at + size, step.rows))), size) for at in starts)
    return tuple(join_rows([part.run(Kernel(_at_data, is_one_pass=True)) for part in parts]))


def _round(paths: dict[int, Path], size: int) -> Iterator[tuple[list[int], list[float]]]:
    """Batches of the points that are wanted. Halving more panels fills the last one up."""
    spare = -sum(len(path.positions) for path in paths.values()) % size
    for path in itertools.islice(itertools.cycle(paths.values()), spare // 2):
        path.choose_another()
    points = [(row, at) for row, path in paths.items() for at in path.positions]
    for start in range(0, len(points), size):
        rows, positions = zip(*points[start : start + size])
        yield list(rows), list(positions)


def _in_place(paths: dict[int, Path], step: Step) -> Iterator[tuple[list[int], list[float]]]:
    """Batches in which each row keeps its place. One that wants no point has the position NaN."""
    wanted = [paths[row].positions if row in paths else [] for row in range(step.rows)]
    for positions in itertools.zip_longest(*wanted, fillvalue=np.nan):
        yield list(range(step.rows)), list(positions)


def _part(step: Step, rows: list[int], size: int) -> Step:
    batch = resize_rows(_take(step.batch, rows), size)
    return step._replace(batch=Batch(*batch), rows=len(rows))


def _take(arrays: Structure, rows: list[int]) -> Structure:
    return tree.map_structure(lambda leaf: None if leaf is None else leaf[rows], arrays)


def _at_data(query: Query, batch: Batch) -> Structure:
    around = Neighbourhood(query, batch, skip_affine=False).settle()
    return around.chosen, around.explained_class


def _at_positions(query: Query, batch: Batch, is_data: bool) -> Structure:
    chosen, alphas = batch.shared
    around = Neighbourhood(query, batch, False, chosen)
    return around.value_and_shares(around.baseline(is_data), alphas)
