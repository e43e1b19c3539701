"""Whether a model mixes the rows of a batch in training, though it does not in inference."""

import functools

import keras

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import remembered
from kgrad._analysis.probes import attempt
from kgrad._analysis.row_probe import probe_rows
from kgrad._analysis.verdicts import Rows, strictest
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._core.calling import call_model, trains_in_fit
from kgrad._core.plain_layers import suitable_kernels
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers, half_dtype, is_kgrads, row_coupling_layers
from kgrad._structure.stock import LAYERS, hub_name, stock_name


@remembered
def mixer_in_training(analysis: Analysis) -> str | None:
    """What does so, in words that can begin a sentence."""
    model = analysis.model
    if coupling := row_coupling_layers(model):
        return f"Layer '{coupling[0].name}', a trainable BatchNormalization,"
    if strictest(analysis.rows).value >= Rows.UNKNOWN or not any(map(_may_mix, all_layers(model))):
        return None

    def forward(x: Structure) -> Structure:
        with suitable_kernels(all_layers(model)):
            return call_model(model, x, True)

    settings = analysis.sample(), "", analysis.variables, half_dtype(model), False
    found = outside_any_trace(lambda: attempt(functools.partial(probe_rows, forward, *settings)))
    is_apart = found is not None and strictest(found.rows).value < Rows.UNKNOWN
    return None if is_apart else f"Model '{model.name}'"


def _may_mix(layer: keras.Layer) -> bool:
    """Only code that is told the mode can differ by it."""
    is_known = stock_name(layer) in (*LAYERS, "Functional", "Sequential") or hub_name(layer)
    return not (is_known or is_kgrads(layer)) and trains_in_fit(layer)
