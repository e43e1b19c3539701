"""Derivatives along lists of columns, of any order. A prefix that several share is taken once."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization, OneWayError
from kgrad._core.structures import blank_like, float_positions, floats_of, replace_leaves
from kgrad._core.tensors import as_matrix, example_size, split_axis, static_size
from kgrad._core.types import Structure
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.matrices import require_rows

Along = tuple[int, ...]
_Found = dict[Along, list[Tensor]]


def partial_derivatives(
    subject: FunctionAtPoint,
    partials: Mapping[str, Along],
    alongside: Callable[[FunctionAtPoint], dict[str, Structure]],
) -> dict[str, Structure]:
    """The `partials`, together with the results of `alongside`.

    `alongside` makes the innermost pass, and its results must include the "value".
    """
    if not floats_of(subject.x):
        raise subject.no_path()

    def up_to(order: int, x: Structure) -> tuple[_Found, dict[str, Structure]]:
        if not order:
            others = alongside(dataclasses.replace(subject, x=x))
            require_rows(floats_of([x, others["value"]]), "The output, like `x`,")
            return {(): floats_of(others["value"])}, others
        wanted = {along[:order] for along in partials.values() if len(along) >= order}
        parents = sorted({along[:-1] for along in wanted})

        def lower(point: Structure) -> tuple[list[list[Tensor]], Structure]:
            found, others = up_to(order - 1, point)
            return [found[parent] for parent in parents], (found, others)

        no_path = subject.no_path if order == 1 else None
        linearized = Linearization(lower, x, half=subject.half, no_path=no_path)
        found, others = linearized.aux
        return found | _one_more(linearized, parents, wanted), others

    found, others = up_to(max(map(len, partials.values())), subject.x)
    blank, floats = blank_like(others["value"]), float_positions(others["value"])
    return others | {
        name: replace_leaves(blank, floats, found[along]) for name, along in partials.items()
    }


def _one_more(linearized: Linearization, parents: list[Along], wanted: Collection[Along]) -> _Found:
    """Differentiate once more, by pullbacks or by pushforwards, whichever costs less.

    A pullback gives all columns for one output. A pushforward costs twice as much, and gives all
    outputs for one column.
    """
    sizes = list(map(static_size, linearized.y))
    columns = {along[-1] for along in wanted}
    if not all(sizes) or sum(filter(None, sizes)) > 2 * len(columns):
        with contextlib.suppress(OneWayError, NotImplementedError):
            if not linearized.trace.nonlinear_rules:
                pushed = {
                    column: linearized.like_y(linearized.push(_unit(linearized.inputs, column)))
                    for column in sorted(columns)
                }
                return {along: pushed[along[-1]][parents.index(along[:-1])] for along in wanted}

    @functools.cache
    def gradients(parent: int) -> list[Tensor]:
        rest = [[None] * len(outputs) for outputs in linearized.y]
        outputs = linearized.y[parent]
        upstreams = (_unit(outputs, entry) for entry in range(example_size(outputs)))
        return [
            as_matrix(linearized.pull(tree.flatten([rest[:parent], each, rest[parent + 1 :]])))
            for each in upstreams
        ]

    found = {}
    for along in sorted(wanted):
        parent, column = parents.index(along[:-1]), along[-1]
        slopes = as_matrix([gradient[:, column : column + 1] for gradient in gradients(parent)])
        found[along] = split_axis(slopes, 1, linearized.y[parent])
    return found


def _unit(like: list[Tensor], entry: int) -> list[Tensor]:
    """Tensors that are 1 at this entry of each flattened example, and 0 elsewhere."""
    zeros = ops.zeros_like(as_matrix(like))
    flags = ops.arange(example_size(like), dtype="int32") == entry
    return split_axis(zeros + ops.cast(flags, zeros.dtype), 1, like)
