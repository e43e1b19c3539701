"""The calls of a model's layers in one pass, from which the defaults of `wrt` are chosen."""

import collections
import functools
from typing import NamedTuple

from keras import layers

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import remembered
from kgrad._backend import native
from kgrad._core.plain_layers import without_remat
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import Site, all_layers, layer_sites
from kgrad._structure.sites import full_path


class LayerCall(NamedTuple):
    #: Its `path` is what `wrt` calls it.
    site: Site
    #: The shape of one row of its output. It is empty unless that is one float tensor with rows.
    shape: tuple[int, ...]


@remembered
def layer_calls(analysis: Analysis) -> list[LayerCall]:
    """The calls of the model's layers, in the order in which they finish."""
    model, rows, seen = analysis.model, analysis.dry_rows, []
    reachable = {
        site.layer: site
        for site in layer_sites(model)
        if isinstance(site.repeated_by, layers.TimeDistributed | None)
    }

    def examine(x: Structure) -> None:
        outside = native.current_trace()

        def note(site: Site, _: Structure, result: Structure) -> Structure:
            has_rows = is_float(result) and result.shape[:1] == (rows,)
            is_usable = has_rows and native.current_trace() is outside
            seen.append((site, tuple(result.shape[1:]) if is_usable else ()))
            return result

        taps = [call_tap(layer, functools.partial(note, site)) for layer, site in reachable.items()]
        with without_remat(all_layers(model)), tapped(taps), native.not_recording():
            model(x, training=False)

    analysis.dry_run(examine)
    totals, counts = collections.Counter(site.path for site, _ in seen), collections.Counter[str]()
    calls = []
    for site, shape in seen:
        is_numbered = totals[site.path] > 1 or site.repeated_by is not None
        path = full_path(model, site) + f":{counts[site.path]}" * is_numbered
        calls.append(LayerCall(site._replace(path=path), shape))
        counts[site.path] += 1
    return calls
