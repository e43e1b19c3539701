"""What is checked, as a flat function of its float inputs and trainable weights."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kgrad._analysis.integers import as_tensors, as_tested_tensors
from kgrad._analysis.probes import attempts
from kgrad._backend import Tensor, native
from kgrad._backend.interface import Program, Tier
from kgrad._backend.keras_internals import float64_is_honoured
from kgrad._core.calling import call_model
from kgrad._core.linearization import Linearization
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import Trace, tracing
from kgrad._core.state import isolated, run_program
from kgrad._core.structures import describe, float_positions, floats_of, leaf_names, replace_leaves
from kgrad._core.tensors import dtype_of, is_float
from kgrad._core.types import Structure
from kgrad._data.arrays import as_arrays
from kgrad._data.frames import is_frame
from kgrad._rules.weights import rule_weights
from kgrad._structure import layer_tree
from kgrad._structure.inputs import check_shapes, declared_inputs

Flat = Callable[[list[Tensor]], list[Tensor]]
_EPSILON = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


class Runner:
    """Calls `fn` with NumPy in and out: compiled where it can be, else eagerly."""

    def __init__(
        self, fn: Flat, state: Sequence[keras.Variable], bypass_rules: bool = False
    ) -> None:
        self._fn, self._state, self._bypass_rules = fn, state, bypass_rules
        self._programs = [native.program(Tier.of(native.traces_rules)), native.program(Tier.EAGER)]
        self.trace = Trace()

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        def run(program: Program) -> list[np.ndarray]:
            return run_program(program, self._traced, self._state, list(arrays))

        # Code that needs values cannot be traced. A real fault comes again from the eager run.
        program, results = next(attempts(run, self._programs))
        self._programs = self._programs[self._programs.index(program) :]
        return [result.astype("float64") for result in results]

    def _traced(self, tensors: list[Tensor]) -> list[Tensor]:
        with tracing(bypass_rules=self._bypass_rules, checking=True) as self.trace:
            return self._fn(tensors)


@dataclasses.dataclass
class Subject:
    fn: Flat
    reference: Flat | None
    input_names: list[str]
    inputs: list[np.ndarray]
    weight_names: list[str]
    weights: list[keras.Variable]
    #: Every variable that `fn` reads, trainable or not.
    state: list[keras.Variable]
    #: The rounding error of the coarsest float type that takes part.
    epsilon: float
    half: bool

    @property
    def names(self) -> list[str]:
        return self.input_names + self.weight_names

    def values(self) -> list[np.ndarray]:
        return [*self.inputs, *(weight.numpy() for weight in self.weights)]

    @contextlib.contextmanager
    def moved(self, changes: dict[int, np.ndarray]) -> Iterator[None]:
        """Give the tensors at these positions other values for a while.

        Weights are really assigned, since a foreign op may read them behind Keras's back.
        """
        originals = {position: self.get(position) for position in changes}
        try:
            for position, value in changes.items():
                self.set(position, value)
            yield
        finally:
            for position, value in originals.items():
                self.set(position, value)

    def set(self, position: int, value: np.ndarray) -> None:
        if position < len(self.inputs):
            self.inputs[position] = np.asarray(value, self.inputs[position].dtype)
        else:
            weight = self.weights[position - len(self.inputs)]
            weight.assign(np.asarray(value, weight.dtype))

    def backward(self, fn: Flat) -> Flat:
        """`(inputs, upstreams) -> gradients` of `fn`."""
        count, weights, half = len(self.inputs), self.weights, self.half

        def gradients(tensors: list[Tensor]) -> list[Tensor]:
            linearized = Linearization(
                lambda x: (fn(x), None), tensors[:count], variables=weights, half=half
            )
            return linearized.pull(tensors[count:])

        return gradients

    def derivative(self, upstreams: list[np.ndarray]) -> "Subject":
        """The backward pass as a subject of its own; the upstreams become inputs."""
        return dataclasses.replace(
            self,
            fn=self.backward(self.fn),
            reference=self.reference and self.backward(self.reference),
            input_names=self.input_names + ["upstream"] * len(upstreams),
            inputs=self.inputs + upstreams,
        )

    def get(self, position: int) -> np.ndarray:
        weight = position - len(self.inputs)
        return self.inputs[position] if weight < 0 else self.weights[weight].numpy()


def make_subject(subject: Any, inputs: Structure, reference: Any, training: bool) -> Subject:
    for name, value in (("subject", subject), ("reference", reference or subject)):
        if not callable(value) or inspect.isclass(value):
            raise TypeError(
                f"`{name}` must be a function, or an instance of a layer or model. "
                f"Received: {name}={value!r}"
            )
    subject = layer_tree.unwrap(subject)
    layer = subject if isinstance(subject, keras.Layer) else None
    arguments = _named_arguments(subject, inputs)

    def call(function: Any, values: list[Any]) -> Structure:
        if isinstance(function, keras.Layer) and len(values) > 1:
            return function(*values, training=training)
        if isinstance(function, keras.Layer):
            return call_model(function, values[0], training)
        return function(*values)

    x = _as_arguments(layer, arguments, lambda values: call(subject, values))
    # The first call builds any layer that is not built yet.
    with isolated():
        call(subject, x)
    with isolated() as scope:
        outputs = floats_of(call(subject, x))
    if layer is not None:
        # This raises if the layer holds a framework's own variable.
        rule_weights(layer, layer.variables)
    state = {id(v): v for v in (*getattr(layer, "variables", ()), *scope.reads.values())}
    weights = [v for v in state.values() if v.trainable and is_float(v)]
    positions, floats = float_positions(x), floats_of(x)
    if not outputs or not (floats or weights) or any(0 in tuple(t.shape) for t in floats):
        raise ValueError(
            "There is nothing to check: `subject` needs a float output, and float `inputs` that "
            f"are not empty or trainable weights. Received: inputs={describe(inputs)}"
        )
    masks = [get_mask(tensor) for tensor in floats]

    def flatten(function: Any) -> Flat:
        return lambda tensors: floats_of(
            call(function, replace_leaves(x, positions, map(with_mask, tensors, masks)))
        )

    names = _names(arguments, x)
    paths = layer_tree.weight_paths(layer) if layer is not None else {}
    dtypes = [dtype_of(tensor) for tensor in (*floats, *outputs, *weights)]
    dtypes += [dtype for dtype in _EPSILON if layer_tree.uses_dtype(layer, dtype)]
    dtypes += [] if float64_is_honoured() else ["float32"]
    return Subject(
        fn=flatten(subject),
        reference=reference and flatten(reference),
        input_names=[names[position] for position in positions],
        inputs=[ops.convert_to_numpy(tensor) for tensor in floats],
        weight_names=[paths.get(id(weight), weight.path) for weight in weights],
        weights=weights,
        state=list(state.values()),
        epsilon=max(_EPSILON[dtype] for dtype in dtypes),
        half="float16" in dtypes,
    )


def _named_arguments(subject: Any, inputs: Structure) -> dict[str, Any]:
    """`inputs` is one argument, or a list of them if the subject needs several."""
    try:
        signature = inspect.signature(getattr(subject, "call", subject))
    except ValueError:
        # A built-in function has no signature.
        return {"inputs": inputs}
    parameters = list(signature.parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [p.name for p in positional if p.default is p.empty]
    variadic = not positional and any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if isinstance(inputs, list | tuple) and variadic:
        return {f"args[{position}]": value for position, value in enumerate(inputs)}
    if len(required) <= 1:
        return {positional[0].name if positional else "inputs": inputs}
    if isinstance(inputs, dict) and set(inputs) == set(required):
        return {name: inputs[name] for name in required}
    if not isinstance(inputs, list | tuple) or not len(required) <= len(inputs) <= len(positional):
        raise ValueError(
            f"`subject` takes the arguments {required}, so `inputs` must be a list with a value "
            f"for each. Received: inputs={describe(inputs)}"
        )
    return dict(zip([p.name for p in positional], inputs))


def _as_arguments(
    layer: Any, arguments: dict[str, Any], call: Callable[[list[Any]], Any]
) -> list[Any]:
    values = list(arguments.values())
    if declared_inputs(layer) is not None:
        arrays = as_arrays(layer, values[0])
        check_shapes(layer, arrays)
        return [as_tensors(layer, arrays)]
    values = [as_arrays(None, value) if is_frame(value) else value for value in values]
    return list(as_tested_tensors(layer, tuple(values), call, lambda x: _names(arguments, x)))


def _names(arguments: Iterable[str], x: Sequence[Structure]) -> list[str]:
    return [name for key, value in zip(arguments, x) for name in leaf_names(value, key)]
