"""The layer whose product with a kernel is a model's one output."""

import functools
from typing import Any

import keras

from kgrad._analysis.cache import cache_of
from kgrad._analysis.graph import stock_graph
from kgrad._backend.keras_internals import graph_steps, outside_any_trace
from kgrad._core.calling import call_model
from kgrad._core.passes import Tap
from kgrad._core.structures import layout_of, map_present
from kgrad._core.taps import call_tap, tapped
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.linear_heads import is_linear_head


def last_operations(model: keras.Layer) -> list[Any]:
    """The model, and each part of it in turn that gives its one output, as far as graphs show."""
    if (graph := stock_graph(model)) is None or len(graph.outputs) != 1:
        return [model]
    last = [call for call in graph_steps(graph) if call.outputs[0] is graph.outputs[0]]
    return [model, *(last_operations(last[0].operation) if last else ())]


def final_layer(model: keras.Layer, x: Structure) -> tuple[Any, bool]:
    """What gives the model's output, and whether a loss is added after that has run."""
    path = last_operations(model)
    if is_linear_head(path[-1]) or stock_graph(path[-1]) or not isinstance(path[-1], keras.Layer):
        return path[-1], any(getattr(each, "activity_regularizer", None) for each in path)
    key = _traced, layout_of(x)
    return cache_of(model).conclusions.get(key, lambda: _traced(model, x)) or (path[-1], False)


def _traced(model: keras.Layer, x: Structure) -> tuple[Any, bool] | None:
    """Where the user's code hides the last layer from the graphs, it is run without values."""
    layers, seen, found = all_layers(model), list[Any](), list[Any]([None])

    def note(layer: Any, _: Structure, result: Structure) -> Structure:
        seen.append((layer, result))
        return result

    class Tracing(keras.Layer):
        def call(self, x: Structure) -> Structure:
            taps = [call_tap(h, functools.partial(note, h)) for h in filter(is_linear_head, layers)]
            taps += [Tap(each, "add_loss", functools.partial(note, None)) for each in layers]
            with tapped(taps):
                y = call_model(model, x, True)
            for at, (layer, result) in enumerate(seen):
                if result is y:
                    found.append((layer, any(later is None for later, _ in seen[at:])))
            return y

    specs = map_present(lambda leaf: keras.KerasTensor(tuple(leaf.shape), leaf.dtype), x)
    outside_any_trace(lambda: Tracing(autocast=False).compute_output_spec(specs))
    return found[-1]
