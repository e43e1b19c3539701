"""Make a `Scope` reach the torch code that would otherwise not see it."""

from typing import Any

import keras
import torch
import torch.utils.checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from kgrad._backend.interface import Tensor
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._backend.keras_scopes import Scope, current_values, stored_value
from kgrad._backend.patches import Table

_buffer_variables = WeakIdKeyDictionary()


def _variable_of(buffer: Tensor) -> keras.Variable:
    """A variable that shares the memory of a module's buffer, which Keras does not track."""

    def make() -> keras.Variable:
        dtype = keras.backend.standardize_dtype(buffer.dtype)
        variable = keras.Variable(buffer, dtype=dtype, trainable=False, autocast=False)
        variable.value.data = buffer
        return variable

    variable = _buffer_variables.get(buffer)
    if variable is None or not buffer.is_set_to(stored_value(variable)):
        variable = _buffer_variables[buffer] = outside_any_trace(make)
    return variable


def _module_call(_: Any, layer: Any, *args: Any, training: Any = None, **kwargs: Any) -> Any:
    """A wrapped module reads its parameters and writes its buffers, past Keras's variables."""
    module, stored = layer.module, map(id, map(stored_value, layer.weights))
    values = dict(zip(stored, current_values(layer.weights)))
    named = {name: values[id(p)] for name, p in module.named_parameters() if id(p) in values}
    buffers = {name: _variable_of(buffer) for name, buffer in module.named_buffers()}
    copies = [value.clone() for value in current_values(buffers.values())]
    named.update(zip(buffers, copies))
    layer.train(training is not False)
    outputs = torch.func.functional_call(module, named, args, kwargs)
    for (name, variable), copy in zip(buffers.items(), copies):
        # The kernel of a batch normalisation writes its statistics without counting a version.
        if module.training or named[name] is not copy or copy._version:
            variable.assign(named[name].detach())
    return outputs


def _checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass runs `function` again, perhaps after the scope has ended."""
    start: list[list[tuple[keras.Variable, Tensor]]] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if start:
            with Scope(start[0]):
                return function(*args, **kwargs)
        with Scope() as scope:
            outputs = function(*args, **kwargs)
        values = zip(scope.used, current_values(scope.used))
        start.append([(v, x.clone() if id(v) in scope.assignments else x) for v, x in values])
        scope.replay()
        return outputs

    return original(run, *args, **kwargs)


TABLE: Table = {
    (keras.layers.TorchModuleWrapper, "call"): _module_call,
    (torch.utils.checkpoint, "checkpoint"): _checkpoint,
}
