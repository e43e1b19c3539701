"""A model as a function from what `wrt` names to what `output` and `logits` name."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._models import inputs, layer_tree
from kgrad._models.heads import Head, HeadFinder
from kgrad._models.masks import get_mask, with_mask
from kgrad._models.state import isolated
from kgrad._models.taps import call_tap, tapped
from kgrad._models.targets import Target
from kgrad._models.tensors import describe, is_float, replace_leaves, widened
from kgrad._models.tracing import open_traces


class Pass(NamedTuple):
    """One run of a model."""

    outputs: Any
    #: The head of each leaf of `outputs`.
    heads: list[Head]


class _Captured(BaseException):
    """Ends a pass early. Not an `Exception`, so that Keras does not rewrite it."""


class ModelFunction:
    def __init__(
        self,
        model: keras.Layer,
        *,
        target: Any = None,
        output: str | int | None = None,
        wrt: str | None = None,
        logits: bool = False,
        allow_per_row: bool = False,
    ) -> None:
        check_keywords(output=output, wrt=wrt, logits=logits)
        self.model = layer_tree.unwrap(model)
        if not isinstance(self.model, keras.Layer):
            raise TypeError(
                "`model` must be a Keras model or layer. For a plain function use `kgrad.ops`. "
                f"Received: model={model!r}"
            )
        layer_tree.require_honest_precision(self.model)
        self.target = Target(target, allow_per_row=allow_per_row)
        self.output, self.wrt, self.logits = output, wrt, logits

    def input_position(self, x: Any) -> int | None:
        """The leaf of `x` that `wrt` names, if it names one."""
        names = inputs.input_names(self.model, x)
        return names.index(self.wrt) if self.wrt in names else None

    def inner_layer(self, x: Any) -> layer_tree.Place | None:
        if self.wrt is None or self.input_position(x) is not None:
            return None
        return layer_tree.find_layer(self.model, self.wrt, inputs.input_names(self.model, x))

    def point_names(self, x: Any) -> list[str]:
        return [self.wrt] if self.wrt else inputs.input_names(self.model, x)

    def no_derivative(self, x: Any) -> ValueError:
        return inputs.no_derivative_error(self.model, self.point_names(x))

    def open(self, x: Any, training: bool | None = False) -> tuple[Any, Callable[[Any], Pass]]:
        """Return the value of `wrt` at `x`, and the model as a function of that value."""
        if place := self.inner_layer(x):
            point = self._capture(place, x, training)
            return point, lambda value: self._run_with(place, value, x, training)
        position = self.input_position(x)
        if position is None:
            return x, lambda value: self.run(value, training)
        point = tree.flatten(x)[position]
        return point, lambda value: self.run(replace_leaves(x, [position], [value]), training)

    def run(self, x: Any, training: bool | None = False) -> Pass:
        return self.watch(lambda: call_model(self.model, x, training))

    def watch(self, forward: Callable[[], Any]) -> Pass:
        """Run `forward`, which ends as the model does, and note the heads of its outputs."""
        finder = HeadFinder(self.model)
        with tapped(finder.taps):
            outputs = forward()
        return Pass(outputs, [finder.head_of(leaf) for leaf in tree.flatten(outputs)])

    def pick(self, run: Pass) -> tuple[Tensor, Head]:
        """The tensor that `output` and `logits` name, and its head."""
        position = self.output_position(run.outputs)
        y, head = tree.flatten(run.outputs)[position], run.heads[position]
        if not is_float(y) or not len(y.shape):
            raise ValueError(
                "The output must be a float tensor with one row per example; choose another with "
                f"`output`. Model '{self.model.name}' gave {describe(y)} of {y.dtype}."
            )
        if not self.logits:
            return y, head
        if head.logits is None:
            raise ValueError(
                f"`logits=True` needs an output that comes straight from a softmax or sigmoid "
                f"layer or `activation`, and that of model '{self.model.name}' does not. If it "
                "already gives logits, drop the argument."
            )
        return head.logits, Head("scores" if head.kind == "softmax" else "plain", axis=head.axis)

    def output_position(self, outputs: Any) -> int:
        names = output_names(self.model, outputs)
        if self.output is None and len(names) == 1:
            return 0
        if self.output in names:
            return names.index(self.output)
        if isinstance(self.output, int) and -len(names) <= self.output < len(names):
            # Positions count as the user wrote them; dict leaves are stored sorted by key.
            flat_dict = isinstance(outputs, dict) and len(outputs) == len(names)
            return names.index(self._dict_order(outputs)[self.output]) if flat_dict else self.output
        raise ValueError(
            f"Model '{self.model.name}' has the output(s) {names}: pass one name or position as "
            f"`output`. Received: output={self.output!r}"
        )

    def _dict_order(self, outputs: dict[str, Any]) -> list[str]:
        return list(self.model.output if isinstance(self.model, keras.Function) else outputs)

    def _capture(self, place: layer_tree.Place, x: Any, training: bool | None) -> Any:
        captured = []

        def capture(_: Any, result: Any) -> None:
            captured.append(result)
            raise _Captured

        try:
            # The scope drops this pass's effects, so the real one draws the same dropout masks.
            with isolated(), tapped([call_tap(place.layer, capture)]):
                call_model(self.model, x, training)
        except _Captured:
            # In a half type, a small gradient would underflow on arrival.
            return widened(captured[0])
        raise ValueError(
            f"Layer '{place.path}' never runs in this call of model '{self.model.name}', so it has "
            f"no output to differentiate. Choose a layer that does. Received: wrt={self.wrt!r}"
        )

    def _run_with(self, place: layer_tree.Place, value: Any, x: Any, training: bool | None) -> Pass:
        fired: list[bool] = []

        def substitute(new: Tensor, old: Tensor) -> Tensor:
            # A new tensor, so that the mask of this pass does not stick to the caller's.
            return with_mask(ops.cast(new, old.dtype) * 1, get_mask(old)) if is_float(old) else old

        def replace(_: Any, result: Any) -> Any:
            if fired:
                raise ValueError(
                    f"Layer '{place.path}' runs several times in one call, so it has no single "
                    "output. Put a named `keras.layers.Identity` after the use that you mean and "
                    f"pass its name. Received: wrt={self.wrt!r}"
                )
            fired.append(True)
            for trace in open_traces()[-1:]:  # Rules that ran before this layer are not on the way.
                trace.nonlinear_rules.clear()
            return tree.map_structure(substitute, value, result)

        with tapped([call_tap(place.layer, replace)]):
            return self.run(x, training)


def check_keywords(*, output: Any, wrt: Any, logits: Any) -> None:
    if isinstance(output, bool) or not isinstance(output, str | int | None):
        raise TypeError(f"`output` must be a name or a position. Received: output={output!r}")
    if not isinstance(wrt, str | None):
        raise TypeError(
            "`wrt` must be the name of an input, or the name or path of a layer, such as "
            f"`layer.name`. Received: wrt={wrt!r}"
        )
    if not isinstance(logits, bool):
        raise TypeError(f"`logits` must be True or False. Received: logits={logits!r}")


def output_names(model: keras.Layer, outputs: Any) -> list[str]:
    paths = [path for path, _ in tree.flatten_with_path(outputs)]
    declared = getattr(model, "output_names", None)
    if not isinstance(outputs, dict) and declared and len(declared) == len(paths):
        return list(declared)
    return ["/".join(map(str, path)) or "output" for path in paths]


def trains_in_fit(model: keras.Layer) -> bool:
    """Whether `fit` runs `model` in training mode: only if its `call` takes that argument."""
    return "training" in inspect.signature(model.call).parameters


def call_model(model: keras.Layer, x: Any, training: bool | None) -> Any:
    """Call `model`, naming the mode even if its `call` does not, so that sublayers inherit it."""
    return model(x) if training is None else model(x, training=training)
