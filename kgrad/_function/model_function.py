"""A model as a function from what `wrt` names to what `output` and `logits` name."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import keras
from keras import ops, tree

from kgrad._analysis.behaviour import Behaviour, OutputBehaviour, behaviour_at
from kgrad._analysis.classifiers import logit_outputs, warn_of_sum
from kgrad._analysis.integers import as_tensors
from kgrad._backend import Tensor, native
from kgrad._core.calling import call_model
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.plain_layers import unfused, without_remat
from kgrad._core.structures import describe, floats_of, replace_leaves, widened
from kgrad._core.taps import tapped
from kgrad._core.tensors import as_matrix, is_float, static_size
from kgrad._core.types import Structure
from kgrad._data.preprocessing import for_inputs, setting_for, task_of
from kgrad._function.heads import Head, HeadFinder
from kgrad._function.selection import Selection
from kgrad._function.targets import Target
from kgrad._structure import inputs, layer_tree
from kgrad._structure.layer_tree import forward_model
from kgrad._structure.outputs import output_names
from kgrad._structure.sites import (
    Site,
    capture,
    find_site,
    in_place_of,
    intercepted,
    require_reachable,
)


class ForwardPass(NamedTuple):
    """One run of a model."""

    outputs: Structure
    #: The head of each leaf of `outputs`.
    heads: list[Head]
    #: After `ModelFunction.shifted`, the value of `wrt`.
    point: Structure = None


@dataclasses.dataclass(frozen=True)
class ModelFunction:
    model: keras.Layer
    selection: Selection
    #: What a trial found, for the heads that no layer shows and for how the rows are related.
    behaviour: Behaviour = Behaviour()
    #: The positions of the outputs that are known to be a classifier's logits.
    logit_positions: frozenset[int] = frozenset()
    #: Whether, as for a loss, no `output` means all of them.
    spans_outputs: bool = False

    @classmethod
    def of(cls, model: keras.Layer, selection: Selection, x: Structure) -> Self:
        """For the tensors `x`, which may be traced."""
        inner = layer_tree.require_layer(model)
        layer_tree.require_honest_precision(inner)
        inner = for_inputs(
            inner,
            as_tensors(None, x, differentiated=False),
            setting_for(model, selection.preprocess),
        )
        return cls(inner, selection).knowing(
            behaviour_at(inner, as_tensors(inner, x, differentiated=False)), model
        )

    def knowing(self, behaviour: Behaviour, given: keras.Layer) -> Self:
        """`given` is the model as the user passed it."""
        positions = logit_outputs(given, behaviour.layout) if behaviour.outputs else frozenset()
        return dataclasses.replace(self, behaviour=behaviour, logit_positions=positions)

    @property
    def target(self) -> Target:
        return self.selection.target

    @property
    def wrt(self) -> str | tuple[str, ...] | None:
        return self.selection.wrt

    def sites(self, x: Structure) -> list[Site]:
        """What `wrt` names, in the order in which the point flattens."""
        if self.wrt is None:
            return []
        names = [self.wrt] if isinstance(self.wrt, str) else sorted(self.wrt)
        return [find_site(self.model, name, self._input_names(x)) for name in names]

    def input_position(self, x: Structure) -> int | None:
        """The leaf of `x` that `wrt` names, if it names just that."""
        return self.sites(x)[0].position if isinstance(self.wrt, str) else None

    def starts_at_inputs(self, x: Structure) -> bool:
        """Whether the point is `x`, or one leaf of it."""
        return self.wrt is None or self.input_position(x) is not None

    def point_names(self, x: Structure) -> list[str]:
        return [site.name for site in self.sites(x)] or self._input_names(x)

    def no_derivative(self, x: Structure) -> ValueError:
        return inputs.no_derivative_error(self.model, self.point_names(x))

    @property
    def chosen_behaviour(self) -> OutputBehaviour:
        outputs = self.behaviour.outputs
        if not outputs:
            return OutputBehaviour()
        if self._takes_all(len(outputs)):
            return max(outputs, key=lambda each: (each.coupled, each.depends_on != "nothing"))
        return outputs[self.output_position(self.behaviour.layout)]

    @property
    def has_own_rows(self) -> bool:
        """Whether each row of the chosen output is known to depend on no other."""
        return bool(self.behaviour.outputs) and not self.chosen_behaviour.coupled

    def require_own_rows(self, what: str) -> None:
        self.chosen_behaviour.require_own_rows(self.model, what)

    def open(
        self, x: Structure, training: bool | None = False, *, known: Structure = None
    ) -> tuple[Structure, Callable[[Structure], ForwardPass]]:
        """Return the value of `wrt` at `x`, and the model as a function of that value.

        To find the value, the model runs as far as `wrt`, unless it is `known`.
        """
        sites = self.sites(x)
        if not sites:
            return x, functools.partial(self.run, training=training)
        at_inputs = {site.name: site.position for site in sites if site.position is not None}
        inner = [site for site in sites if site.place]
        start = {name: tree.flatten(x)[position] for name, position in at_inputs.items()}
        if known is not None:
            start = self._by_name(known)
        elif inner:
            with self._plain_layers():
                start |= capture(inner, lambda: call_model(self.model, x, training))

        def run(value: Structure) -> ForwardPass:
            values = self._by_name(value)

            def substitute(site: Site, result: Structure) -> Structure:
                if (
                    len(sites) > 1
                ):  # As a change, so that a site before this one keeps its way through.
                    return tree.map_structure(_changed, result, values[site.name], start[site.name])
                _forget_earlier_rules()
                return tree.map_structure(in_place_of, result, values[site.name])

            with intercepted(inner, substitute):
                return self.run(
                    replace_leaves(x, at_inputs.values(), map(values.get, at_inputs)), training
                )

        return self._as_point(start), run

    def shifted(self, x: Structure, change: Structure) -> ForwardPass:
        """Inference with `change` added to the layers that `wrt` names, in a single pass."""
        sites, changes, found = self.sites(x), self._by_name(change), {}
        outside = native.current_trace()

        def shift(site: Site, result: Structure) -> Structure:
            require_reachable(site, outside)
            if len(sites) == 1:
                _forget_earlier_rules()
            found[site.name] = widened(result)
            return tree.map_structure(_plus, result, changes[site.name])

        with intercepted(sites, shift):
            run = self.run(x)
        return run._replace(point=self._as_point(found))

    def run(self, x: Structure, training: bool | None = False) -> ForwardPass:
        return self.watch(functools.partial(call_model, self.model, x, training))

    def watch(self, forward: Callable[[], Structure]) -> ForwardPass:
        """Run `forward`, which ends as the model does, and note the heads of its outputs."""
        finder = HeadFinder(self.model)
        with self._plain_layers(), tapped(finder.taps):
            outputs = forward()
        return ForwardPass(outputs, [finder.head_of(leaf) for leaf in tree.flatten(outputs)])

    def pick(self, run: ForwardPass) -> tuple[Tensor, Head]:
        """The tensor that `output` and `logits` name, and its head."""
        if self._takes_all(len(run.heads)):
            return as_matrix([y for y in floats_of(run.outputs) if len(y.shape)]), Head("plain")
        position = self.output_position(run.outputs)
        y, head = tree.flatten(run.outputs)[position], run.heads[position]
        if not is_float(y) or not len(y.shape):
            raise ValueError(
                "The output must be a float tensor with one row per example; choose another with "
                f"`output`. Model '{self.model.name}' gave {describe(y)} of {y.dtype}."
            )
        if head.kind == "unknown":
            head = self.behaviour.of(position).head
        if head.kind in ("plain", "unknown") and position in self.logit_positions:
            head = Head("logits")
        if not self.selection.logits:
            return y, head
        if head.kind == "logits":
            return y, Head("scores")
        if head.logits is None:
            raise ValueError(
                f"`logits=True` needs an output that comes straight from a softmax or sigmoid "
                f"layer or `activation`, and that of model '{self.model.name}' does not. If it "
                "already gives logits, drop the argument."
            )
        return head.logits, Head("scores" if head.kind == "softmax" else "plain", axis=head.axis)

    def warn_if_logits_are_summed(self, y: Tensor, head: Head) -> None:
        if self.target.kind == "default" and head.kind == "logits" and static_size([y]) != 1:
            warn_of_sum(self.model, of_logits=True)

    def output_position(self, outputs: Structure) -> int:
        names, output = output_names(self.model, outputs), self.selection.output
        if output is None and len(names) == 1:
            return 0
        if output in names:
            return names.index(output)
        if isinstance(output, int) and -len(names) <= output < len(names):
            if not isinstance(outputs, dict) or len(outputs) != len(names):
                return output % len(names)
            # Positions count as the user wrote them; dict leaves are stored sorted by key.
            task = forward_model(task_of(self.model))
            return names.index(
                list(task.output if isinstance(task, keras.Function) else outputs)[output]
            )
        raise ValueError(
            f"Model '{self.model.name}' has the output(s) {names}: pass one name or position as "
            f"`output`. Received: output={output!r}"
        )

    def _by_name(self, point: Structure) -> dict[str, Structure]:
        return {self.wrt: point} if isinstance(self.wrt, str) else point

    def _as_point(self, by_name: dict[str, Structure]) -> Structure:
        names = self.wrt or ()
        return by_name[names] if isinstance(names, str) else {name: by_name[name] for name in names}

    def _takes_all(self, count: int) -> bool:
        return self.spans_outputs and self.selection.output is None and count > 1

    def _input_names(self, x: Structure) -> list[str]:
        return inputs.input_names(task_of(self.model), x)

    @contextlib.contextmanager
    def _plain_layers(self) -> Iterator[None]:
        layers = layer_tree.all_layers(self.model)
        looks_inside = self.wrt is not None or self.selection.logits
        with unfused(layers), without_remat(layers) if looks_inside else contextlib.nullcontext():
            yield


def _forget_earlier_rules() -> None:
    """Those that ran before the layer that is differentiated are not on the way."""
    for trace in running.traces[-1:]:
        trace.nonlinear_rules.clear()


def _changed(old: Tensor, new: Tensor, start: Tensor) -> Tensor:
    return _plus(old, new - start) if is_float(old) else old


def _plus(old: Tensor, change: Tensor) -> Tensor:
    return with_mask(old + ops.cast(change, old.dtype), get_mask(old))
