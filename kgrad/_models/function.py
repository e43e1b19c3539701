"""A model as a function from what `wrt` names to what `output` and `logits` name."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.state import isolated
from kgrad._core.structures import describe, replace_leaves, widened
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._models import inputs, layer_tree
from kgrad._models.heads import Head, HeadFinder
from kgrad._models.selection import Selection
from kgrad._models.taps import call_tap, tapped
from kgrad._models.targets import Target


class ForwardPass(NamedTuple):
    """One run of a model."""

    outputs: Structure
    #: The head of each leaf of `outputs`.
    heads: list[Head]


class _Captured(BaseException):
    """Ends a pass early. Not an `Exception`, so that Keras does not rewrite it."""


@dataclasses.dataclass(frozen=True)
class ModelFunction:
    model: keras.Layer
    selection: Selection
    #: What a test found the output's head to be, for when no layer shows it.
    tested_head: Head = Head()

    @classmethod
    def of(cls, model: keras.Layer, selection: Selection) -> Self:
        inner = layer_tree.unwrap(model)
        if not isinstance(inner, keras.Layer):
            raise TypeError(
                "`model` must be a Keras model or layer. For a plain function use `kgrad.ops`. "
                f"Received: model={model!r}"
            )
        layer_tree.require_honest_precision(inner)
        return cls(inner, selection)

    @property
    def target(self) -> Target:
        return self.selection.target

    @property
    def wrt(self) -> str | None:
        return self.selection.wrt

    def input_position(self, x: Structure) -> int | None:
        """The leaf of `x` that `wrt` names, if it names one."""
        names = inputs.input_names(self.model, x)
        return names.index(self.wrt) if self.wrt in names else None

    def inner_layer(self, x: Structure) -> layer_tree.Place | None:
        if self.wrt is None or self.input_position(x) is not None:
            return None
        return layer_tree.find_layer(self.model, self.wrt, inputs.input_names(self.model, x))

    def point_names(self, x: Structure) -> list[str]:
        return [self.wrt] if self.wrt else inputs.input_names(self.model, x)

    def no_derivative(self, x: Structure) -> ValueError:
        return inputs.no_derivative_error(self.model, self.point_names(x))

    def open(
        self, x: Structure, training: bool | None = False
    ) -> tuple[Any, Callable[[Any], ForwardPass]]:
        """Return the value of `wrt` at `x`, and the model as a function of that value."""
        if place := self.inner_layer(x):
            point = self._capture(place, x, training)
            return point, lambda value: self._run_with(place, value, x, training)
        position = self.input_position(x)
        if position is None:
            return x, functools.partial(self.run, training=training)
        point = tree.flatten(x)[position]
        return point, lambda value: self.run(replace_leaves(x, [position], [value]), training)

    def run(self, x: Structure, training: bool | None = False) -> ForwardPass:
        return self.watch(functools.partial(call_model, self.model, x, training))

    def watch(self, forward: Callable[[], Any]) -> ForwardPass:
        """Run `forward`, which ends as the model does, and note the heads of its outputs."""
        finder = HeadFinder(self.model)
        with tapped(finder.taps):
            outputs = forward()
        return ForwardPass(outputs, [finder.head_of(leaf) for leaf in tree.flatten(outputs)])

    def pick(self, run: ForwardPass) -> tuple[Tensor, Head]:
        """The tensor that `output` and `logits` name, and its head."""
        position = self.output_position(run.outputs)
        y, head = tree.flatten(run.outputs)[position], run.heads[position]
        if not is_float(y) or not len(y.shape):
            raise ValueError(
                "The output must be a float tensor with one row per example; choose another with "
                f"`output`. Model '{self.model.name}' gave {describe(y)} of {y.dtype}."
            )
        if not self.selection.logits:
            return y, self.tested_head if head.kind == "unknown" else head
        if head.logits is None:
            raise ValueError(
                f"`logits=True` needs an output that comes straight from a softmax or sigmoid "
                f"layer or `activation`, and that of model '{self.model.name}' does not. If it "
                "already gives logits, drop the argument."
            )
        return head.logits, Head("scores" if head.kind == "softmax" else "plain", axis=head.axis)

    def output_position(self, outputs: Structure) -> int:
        names = output_names(self.model, outputs)
        if self.selection.output is None and len(names) == 1:
            return 0
        if self.selection.output in names:
            return names.index(self.selection.output)
        if isinstance(self.selection.output, int) and -len(names) <= self.selection.output < len(
            names
        ):
            # Positions count as the user wrote them; dict leaves are stored sorted by key.
            flat_dict = isinstance(outputs, dict) and len(outputs) == len(names)
            return (
                names.index(self._dict_order(outputs)[self.selection.output])
                if flat_dict
                else self.selection.output
            )
        raise ValueError(
            f"Model '{self.model.name}' has the output(s) {names}: pass one name or position as "
            f"`output`. Received: output={self.selection.output!r}"
        )

    def _dict_order(self, outputs: dict[str, Any]) -> list[str]:
        return list(self.model.output if isinstance(self.model, keras.Function) else outputs)

    def _capture(self, place: layer_tree.Place, x: Structure, training: bool | None) -> Structure:
        captured = []

        def capture(_: Structure, result: Structure) -> None:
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

    def _run_with(
        self, place: layer_tree.Place, value: Structure, x: Structure, training: bool | None
    ) -> ForwardPass:
        fired: list[bool] = []

        def substitute(new: Tensor, old: Tensor) -> Tensor:
            # A new tensor, so that the mask of this pass does not stick to the caller's.
            return with_mask(ops.cast(new, old.dtype) * 1, get_mask(old)) if is_float(old) else old

        def replace(_: Structure, result: Structure) -> Structure:
            if fired:
                raise ValueError(
                    f"Layer '{place.path}' runs several times in one call, so it has no single "
                    "output. Put a named `keras.layers.Identity` after the use that you mean and "
                    f"pass its name. Received: wrt={self.wrt!r}"
                )
            fired.append(True)
            for trace in running.traces[
                -1:
            ]:  # Rules that ran before this layer are not on the way.
                trace.nonlinear_rules.clear()
            return tree.map_structure(substitute, value, result)

        with tapped([call_tap(place.layer, replace)]):
            return self.run(x, training)


def output_names(model: keras.Layer, outputs: Structure) -> list[str]:
    paths = [path for path, _ in tree.flatten_with_path(outputs)]
    declared = getattr(model, "output_names", None)
    if not isinstance(outputs, dict) and declared and len(declared) == len(paths):
        return list(declared)
    return ["/".join(map(str, path)) or "output" for path in paths]


def trains_in_fit(model: keras.Layer) -> bool:
    """Whether `fit` runs `model` in training mode: only if its `call` takes that argument."""
    return "training" in inspect.signature(model.call).parameters


def call_model(model: keras.Layer, x: Structure, training: bool | None) -> Structure:
    """Call `model`, naming the mode even if its `call` does not, so that sublayers inherit it."""
    return model(x) if training is None else model(x, training=training)
