"""A model as a function from what `wrt` names to what `output` and `logits` name."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Self

import keras
from keras import ops, tree

from kgrad._analysis.analysis import Analysis, analyse_tensors
from kgrad._analysis.cache import Cache, remembered
from kgrad._analysis.classifiers import (
    binary_thresholds,
    logit_outputs,
    warn_of_no_classes,
    warn_of_sum,
)
from kgrad._analysis.heads import head_of
from kgrad._analysis.integers import as_tensors
from kgrad._analysis.points import probe_point
from kgrad._analysis.verdicts import Head, Rows, Verdict, require_own_rows, strictest
from kgrad._backend import Tensor, native
from kgrad._core.calling import call_model
from kgrad._core.linearization import Linearization
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.plain_layers import suitable_kernels, without_remat
from kgrad._core.protocols import Adds
from kgrad._core.structures import describe, floats_of, leaves_of, replace_leaves, widened
from kgrad._core.taps import tapped
from kgrad._core.tensors import as_matrix, at_least_float32, is_float, static_size
from kgrad._core.types import Structure
from kgrad._data.preprocessing import for_inputs
from kgrad._function.detours import without_detours
from kgrad._function.heads import HeadFinder
from kgrad._function.interception import capture, in_place_of, intercepted, require_reachable
from kgrad._function.selection import Selection
from kgrad._function.targets import Target
from kgrad._structure import inputs, layer_tree
from kgrad._structure.layer_tree import Site, unwrap
from kgrad._structure.outputs import output_names
from kgrad._structure.paths import outputs_reached
from kgrad._structure.sites import find_site
from kgrad._structure.stock import rowless_layers
from kgrad._structure.tasks import setting_for


class ForwardPass(NamedTuple):
    """One run of a model."""

    outputs: Structure
    #: The head of each leaf of `outputs`, where the run itself showed it.
    heads: list[Head]
    #: After `ModelFunction.shifted`, the value of `wrt`.
    point: Structure = None


class ModelFunction(NamedTuple):
    analysis: Analysis
    selection: Selection
    #: The positions of the outputs that are known to be a classifier's logits.
    logit_positions: frozenset[int]
    #: For each output, what `binary_thresholds` says, if the target is the predicted class.
    thresholds: tuple[float | None, ...]
    #: Whether no `output` means all of them, as it does for a loss.
    spans_outputs: bool
    #: Identifies what a `target` function computes. `None` if that cannot be seen.
    target_key: Hashable
    #: Identifies what the whole function computes, in `cache`.
    key: Hashable
    cache: Cache

    @classmethod
    def of(
        cls,
        given: keras.Layer,
        analysis: Analysis,
        selection: Selection,
        spans_outputs: bool = False,
    ) -> Self:
        """`given` is the model as the user passed it, which may be a wrapper with its own loss."""
        target, logits = selection.target, logit_outputs(given, analysis.layout)
        code = target.key(analysis.model)
        chosen = target.kind, code, selection.output, selection.wrt, selection.logits
        cache = Cache() if code is None else analysis.cache
        thresholds = binary_thresholds(given, analysis.layout) if target.kind == "predicted" else ()
        key = analysis.key, chosen, logits, thresholds, spans_outputs
        return cls(analysis, selection, logits, thresholds, spans_outputs, code, key, cache)

    @classmethod
    def at_tensors(cls, given: keras.Layer, selection: Selection, x: Structure) -> Self:
        """For the tensors `x`, which may be traced."""
        model = layer_tree.require_layer(given)
        layer_tree.require_honest_precision(model)
        preprocess = setting_for(given, selection.preprocess)
        model = for_inputs(model, as_tensors(None, x, differentiated=False), preprocess)
        analysis = analyse_tensors(model, as_tensors(model, x, differentiated=False))
        return cls.of(given, analysis, selection)

    @property
    def model(self) -> keras.Layer:
        return self.analysis.model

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
        return [site.path for site in self.sites(x)] or self._input_names(x)

    def no_derivative(self, x: Structure) -> ValueError:
        return inputs.no_derivative_error(self.model, self.point_names(x))

    def shows_derivative(self, x: Structure) -> bool:
        """Whether the graph shows that the target has a derivative in each float of the point."""
        sites, specs = self.sites(x), inputs.declarations(self.model, x)
        sources = [site.layer or specs[site.position or 0] for site in sites]
        sources = sources or [spec for spec, leaf in zip(specs, leaves_of(x)) if is_float(leaf)]
        # The logits may lie before an inner layer, and a function may ignore its argument.
        is_plain = self.target.function is None and not (sites and self.selection.logits)
        if not (self.analysis.is_read and is_plain and sources):
            return False
        count = len(self.analysis.rows)
        chosen = (
            range(count) if self._takes_all(count) else [self.output_position(self.analysis.layout)]
        )
        reached = (
            outputs_reached(unwrap(self.model, Adds.PREPROCESSING), source) for source in sources
        )
        return all(len(flags) == count and any(flags[at] for at in chosen) for flags in reached)

    def output_rows(self) -> Verdict[Rows]:
        """What a row of the chosen output depends on."""
        rows = self.analysis.rows
        if len(rows) == 1 or self._takes_all(len(rows)):
            return strictest(rows)
        return rows[self.output_position(self.analysis.layout)]

    def target_rows(self) -> Verdict[Rows]:
        """What a row of the target depends on, given the output."""
        if self.target.function is None or self.output_rows().value >= Rows.UNKNOWN:
            return Verdict(Rows.INDEPENDENT, "there is no `target` function to probe")
        return _probe_target(self)

    def rows(self) -> Verdict[Rows]:
        return strictest([self.output_rows(), self.target_rows()])

    def require_own_rows(self, what: str) -> None:
        """Refuse `what`, unless each row of the target depends on its own row of the point."""
        require_own_rows(self.rows(), what)
        self.require_rows_at_point()

    def require_rows_at_point(self) -> None:
        """Refuse an inner layer as `wrt` whose first axis is not the batch's rows."""
        if self.wrt is not None and not (verdict := _probe_point(self)).value:
            raise ValueError(
                f"`wrt` must name a layer with one row for each example, and this has not: "
                f"{verdict.reason}. Name a layer that the model calls on the batch as it is. "
                f"Received: wrt={self.wrt!r}"
            )

    def open(
        self, x: Structure, training: bool | None = False, *, known: Structure = None
    ) -> tuple[Structure, Callable[[Structure], ForwardPass]]:
        """Return the value of `wrt` at `x`, and the model as a function of that value.

        To find the value, the model runs as far as `wrt`, unless it is `known`.
        """
        sites = self.sites(x)
        if not sites:
            return x, self.guarded(functools.partial(self.run, training=training))
        inner = [site for site in sites if site.layer]
        start = {site.path: tree.flatten(x)[site.position] for site in sites if not site.layer}
        if known is not None:
            start = self._by_name(known)
        elif inner:
            with self._plain_layers():
                start |= capture(inner, lambda: call_model(self.model, x, training))

        def run(value: Structure) -> ForwardPass:
            values = self._by_name(value)

            def substitute(site: Site, result: Structure) -> Structure:
                # With several sites the value is added as a change, so that the gradient still
                # flows on to an earlier one.
                if len(sites) > 1:
                    return tree.map_structure(_changed, result, values[site.path], start[site.path])
                _forget_earlier_rules()
                return tree.map_structure(in_place_of, result, values[site.path])

            with intercepted(inner, substitute):
                return self.run(self.inputs_at(x, value), training)

        return self._as_point(start), self.guarded(run)

    def shifted(self, x: Structure, change: Structure) -> ForwardPass:
        """Inference with `change` added to the layers that `wrt` names, in a single pass."""
        sites, changes, found = self.sites(x), self._by_name(change), {}
        outside = native.current_trace()

        def shift(site: Site, result: Structure) -> Structure:
            require_reachable(site, outside)
            if len(sites) == 1:
                _forget_earlier_rules()
            found[site.path] = widened(result)
            return tree.map_structure(_plus, result, changes[site.path])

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
        return ForwardPass(outputs, [finder.head_of(leaf) for leaf in leaves_of(outputs)])

    def pick(self, run: ForwardPass) -> tuple[Tensor, Head]:
        """The tensor that `output` and `logits` name, and its head."""
        if self._takes_all(len(run.heads)):
            return as_matrix([y for y in floats_of(run.outputs) if len(y.shape)]), Head("plain")
        position = self.output_position(run.outputs)
        y, head = leaves_of(run.outputs)[position], run.heads[position]
        if not is_float(y) or not len(y.shape):
            raise ValueError(
                "The output must be a float tensor with one row per example; choose another with "
                f"`output`. Model '{self.model.name}' gave {describe(y)} of {y.dtype}."
            )
        if head.kind == "unknown" and static_size([y]) == 1:
            head = Head("plain")
        elif head.kind == "unknown":
            head = head_of(self.analysis, position).value
        if head.kind in ("plain", "unknown") and position in self.logit_positions:
            head = Head("logits")
        if self.thresholds and (len(y.shape) == 1 or (head.axis and y.shape[head.axis] == 1)):
            head = head._replace(threshold=self._threshold(head, position))
        if not self.selection.logits:
            return y, head
        if head.kind == "logits":
            return y, Head("scores", threshold=head.threshold)
        if head.logits is None:
            raise ValueError(
                f"`logits=True` needs an output that comes straight from a softmax or sigmoid "
                f"layer or `activation`, and that of model '{self.model.name}' does not. If it "
                "already gives logits, drop the argument."
            )
        kind, threshold = "scores" if head.kind == "softmax" else "plain", head.threshold and 0.0
        return head.logits, Head(kind, axis=head.axis, threshold=threshold)

    def warn_if_logits_are_summed(self, y: Tensor, head: Head) -> None:
        if self.target.kind == "default" and head.kind == "logits" and static_size([y]) != 1:
            warn_of_sum(self.analysis, True)

    def inputs_at(self, x: Structure, point: Structure) -> Structure:
        """`x`, with the values that `point` has for those of its leaves that `wrt` names."""
        if self.wrt is None:
            return point
        named = [site for site in self.sites(x) if site.layer is None]
        values = [self._by_name(point)[site.path] for site in named]
        return replace_leaves(x, [site.position or 0 for site in named], values)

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
            task = unwrap(self.model, Adds.SAME_OUTPUTS)
            return names.index(
                list(task.output if isinstance(task, keras.Function) else outputs)[output]
            )
        raise ValueError(
            f"Model '{self.model.name}' has the output(s) {names}: pass one name or position as "
            f"`output`. Received: output={output!r}"
        )

    def guarded(
        self, run: Callable[[Structure], ForwardPass]
    ) -> Callable[[Structure], ForwardPass]:
        """`run`, refusing a detour through NumPy. Only the user's own code can take one."""
        return run if self.analysis.is_read else functools.partial(without_detours, run)

    def _threshold(self, head: Head, position: int) -> float | None:
        """The value that parts the two classes for which one output stands."""
        known = {"sigmoid": 0.5, "logits": 0.0}.get(head.kind, self.thresholds[position])
        if known is None:
            warn_of_no_classes(self.analysis)
        return known

    def _by_name(self, point: Structure) -> dict[str, Structure]:
        return {self.wrt: point} if isinstance(self.wrt, str) else point

    def _as_point(self, by_name: dict[str, Structure]) -> Structure:
        names = self.wrt or ()
        return by_name[names] if isinstance(names, str) else {name: by_name[name] for name in names}

    def _takes_all(self, count: int) -> bool:
        return self.spans_outputs and self.selection.output is None and count > 1

    def _input_names(self, x: Structure) -> list[str]:
        return inputs.input_names(unwrap(self.model, Adds.PREPROCESSING | Adds.PROMPT), x)

    @contextlib.contextmanager
    def _plain_layers(self) -> Iterator[None]:
        layers = layer_tree.all_layers(self.model)
        looks_inside = self.wrt is not None or self.selection.logits
        with (
            suitable_kernels(layers),
            without_remat(layers) if looks_inside else contextlib.nullcontext(),
        ):
            yield


@remembered
def _probe_target(function: ModelFunction) -> Verdict[Rows]:
    return function.analysis.probe_function(
        lambda y: function.target.select(y, Head()),
        "the `target` function",
        lambda x: at_least_float32(function.pick(function.run(x))[0]),
    )


def _probe_point(function: ModelFunction) -> Verdict[bool]:
    """Its verdict serves every target."""
    selection = dataclasses.replace(function.selection, target=Target())
    key = _probe_point, function.analysis.key, selection, function.spans_outputs
    return function.cache.conclusions.get(key, lambda: _point_verdict(function))


def _point_verdict(function: ModelFunction) -> Verdict[bool]:
    def linearize(x: Structure) -> Linearization:
        point, run = function.open(x)
        return Linearization(lambda value: (function.pick(run(value))[0], None), point)

    layers = {site.layer for site in function.sites(function.analysis.x)} - {None}
    if not layers:
        return Verdict(True, "`wrt` names only inputs")
    if function.analysis.is_read and layers.isdisjoint(rowless_layers(function.model)):
        return Verdict(True, "stock layers keep the rows on the first axis")
    return probe_point(function.analysis, linearize, function.output_rows().value < Rows.UNKNOWN)


def _forget_earlier_rules() -> None:
    """Drop the rules that ran before the differentiated layer, since no gradient passes them."""
    for trace in running.traces[-1:]:
        trace.nonlinear_rules.clear()


def _changed(old: Tensor, new: Tensor, start: Tensor) -> Tensor:
    return _plus(old, new - start) if is_float(old) else old


def _plus(old: Tensor, change: Tensor) -> Tensor:
    return with_mask(old + ops.cast(change, old.dtype), get_mask(old))
