"""The calls of a model's layers in one pass: what the defaults of `wrt` are chosen from."""

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

from keras import layers

from kgrad._analysis.samples import finite_rows, varied
from kgrad._backend import native
from kgrad._core.plain_layers import without_remat
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._engine.loop import Batch, Step
from kgrad._engine.query import Query
from kgrad._engine.shapes import dry_run
from kgrad._structure.layer_tree import Place, all_layers, places
from kgrad._structure.sites import full_path


class LayerCall(NamedTuple):
    place: Place
    #: What `wrt` calls it.
    name: str
    #: The shape of one row of its output; `None` unless that is one float tensor with rows.
    shape: tuple[int, ...] | None


def layer_calls(query: Query) -> list[LayerCall]:
    """In the order in which they finish."""
    return query.remember("calls", lambda: _layer_calls(query))


def _layer_calls(query: Query) -> list[LayerCall]:
    model, rows, seen = query.model, query.intake.fixed_rows or 2, []
    outside: list[object] = []

    def note(place: Place, _: Structure, result: Structure) -> Structure:
        usable = (
            is_float(result)
            and result.shape[:1] == (rows,)
            and native.current_trace() is outside[0]
        )
        seen.append((place, tuple(result.shape[1:]) if usable else None))
        return result

    def examine(x: Structure) -> None:
        outside.append(native.current_trace())
        model(x, training=False)

    reachable = {
        id(p.layer): p
        for p in places(model)
        if isinstance(p.repeated_by, layers.TimeDistributed | None)
    }
    taps = [call_tap(place.layer, functools.partial(note, place)) for place in reachable.values()]
    with without_remat(all_layers(model)), tapped(taps):
        dry_run(examine, query.source.first, query.intake)
    totals, counts, calls = (
        collections.Counter(place.path for place, _ in seen),
        collections.Counter[str](),
        [],
    )
    for place, shape in seen:
        numbered = totals[place.path] > 1 or place.repeated_by is not None
        calls.append(
            LayerCall(place, full_path(model, place) + f":{counts[place.path]}" * numbered, shape)
        )
        counts[place.path] += 1
    return calls


def on_sample(
    query: Query, compute: Callable[[Structure], Structure], *, moved: bool = False
) -> tuple[Structure, Structure]:
    """A few rows of the data, and `compute` of them, both as arrays."""
    x = query.intake.cast(finite_rows(query.source.first, query.intake.fixed_rows or 2))
    x = varied(x) if moved else x
    step = Step.whole(
        native.brief_program(), lambda batch: compute(batch.x), query.model.variables, Batch(x)
    )
    return x, step.run()
