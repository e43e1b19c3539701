"""Another input gradient for one call of a layer or an activation that already exists.

The call runs on inputs that are cut off from autodiff, so its own backward pass reaches only its
weights. What else that cut would lose is put back here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
from keras import ops, tree

from kgrad._backend import NAME, Tensor, native
from kgrad._backend.keras_internals import LOGITS
from kgrad._backend.keras_scopes import Scope
from kgrad._core.linearization import Linearization
from kgrad._core.masks import stopped
from kgrad._core.passes import running
from kgrad._core.state import frozen_randomness, isolated, present_values
from kgrad._core.structures import float_positions, floats_of, replace_leaves
from kgrad._core.taps import only_overrides, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Rule, Structure
from kgrad._function.heads import HeadFinder
from kgrad._rules.arguments import Call
from kgrad._rules.decorator import call_with_rule
from kgrad._structure.layer_tree import all_layers

#: `rule(upstream, inputs, outputs)`, or the name of one.
Override: TypeAlias = str | Callable[[Structure, Structure, Structure], Structure]
NAMED_RULES: dict[str, Callable[..., Tensor]] = {
    # Springenberg and others (2015), and Zeiler and Fergus (2014).
    "guided": lambda upstream, inputs, outputs: ops.where(inputs > 0, ops.relu(upstream), 0),
    "deconvnet": lambda upstream, inputs, outputs: ops.relu(upstream),
}
# A smaller slope of a sigmoid or softmax would make the upstream of its output overflow.
_LEAST_SLOPE = 1e-30


class Hook:
    """For an activation called `kind`, which has no weights and no effects."""

    def __init__(self, override: Override, linear: bool, owner: str, kind: str = "") -> None:
        self._rule = NAMED_RULES[override] if isinstance(override, str) else override
        self._linear, self._owner = linear and not isinstance(override, str), owner
        self._is_guided, self._kind = override == "guided", kind

    def __call__(self, call: functools.partial[Structure], args: Sequence[Any]) -> Structure:
        if self._is_guided:  # The activation's own backward pass is fused.
            return self._with_rule(lambda own: (own, ops.relu), call(*args))
        if not floats_of(args):
            return call(*args)
        return self._rerouted(args, call(*tree.map_structure(stopped, args)), self._kind)

    def _rerouted(
        self,
        args: Sequence[Any],
        own: Structure,
        kind: str,
        others: Sequence[Tensor] = (),
        of_others: Callable[[Structure], list[Tensor]] | None = None,
    ) -> Structure:
        """`own`, with the rule. `of_others` maps an upstream to what is added to `others`'."""
        # On TensorFlow a cross-entropy reads the logits in place of the output.
        has_logits = NAME == "tensorflow" and kind in _SLOPES and hasattr(own, LOGITS)
        logits = [getattr(own, LOGITS)] if has_logits else []

        def rerouted(inputs: Structure, parts: list[Structure]) -> tuple[Structure, Rule]:
            def grad(*upstreams: Structure, outputs: Structure) -> Structure:
                total = upstreams[0]
                for z, upstream in zip(logits, upstreams[1:]):
                    total += upstream / ops.maximum(_SLOPES[kind](z, outputs[0]), _LEAST_SLOPE)
                added = of_others(total) if of_others else []
                # The upstreams go on into the call too, where only its weights are left to reach.
                return self._rule(total, inputs, outputs[0]), [*upstreams, *added]

            return parts[: 1 + len(logits)], grad

        # A user's rule is checked as any other.
        rerouted.__module__ = getattr(self._rule, "__module__", "")
        inputs = args[0] if len(args) == 1 else tuple(args)
        result, *attached = self._with_rule(rerouted, inputs, [own, *logits, *others])
        for z in attached:
            setattr(result, LOGITS, z)
        return result

    def _with_rule(self, function: Callable[..., Any], *args: Structure) -> Structure:
        call = Call(function, inspect.signature(function), args, {}, self._owner)
        return call_with_rule(call, self._linear, None)


class LayerHook(Hook):
    def __init__(self, override: Override, linear: bool, owner: str, layer: keras.Layer) -> None:
        super().__init__(override, linear, owner)
        self._layer, self._is_guided = layer, self._is_guided and not layer.weights

    def __call__(self, call: functools.partial[Structure], args: Sequence[Any]) -> Structure:
        if self._is_guided or not floats_of(args):
            return super().__call__(call, args)
        finder, randomness = HeadFinder(self._layer), frozen_randomness()
        with Scope() as scope, tapped(finder.taps):
            own = call(*tree.map_structure(stopped, args))
        state = present_values(scope.reads.values(), self._layer, scope.assignments)
        unseen = functools.partial(only_overrides, running.overrides, all_layers(self._layer))
        if scope.added_losses:  # They must reach the inputs, so they come from a pass with no cut.
            with Scope() as scope, randomness(), unseen():
                call(*args)
        scope.replay()

        # The gradients of weights and keyword arguments depend on the inputs. If they may be
        # differentiated in turn, that dependence is added to them, as a term whose value is zero.
        traces, keywords, is_kgrads_pass = running.traces, call.keywords, bool(running.traces)
        weights = [pair for pair in state if pair[0].trainable and is_float(pair[0])]
        positions = float_positions(keywords)
        if is_kgrads_pass:
            weights = weights if any(trace.of_weights for trace in traces) else []
            positions = positions if sum(trace.orders for trace in traces) > 1 else []
        others = [value for _, value in weights] + [tree.flatten(keywords)[at] for at in positions]

        def again(values: list[Tensor]) -> tuple[Structure, None]:
            moved = zip((variable for variable, _ in weights), values)
            with isolated([*state, *moved], randomness), unseen():
                return call(
                    *args, **replace_leaves(keywords, positions, values[len(weights) :])
                ), None

        def refuse(*_: list[Tensor]) -> list[Tensor | None]:
            raise NotImplementedError(
                f"The gradient in the weights or keyword arguments of {self._owner} cannot be "
                "differentiated again by the framework's own autodiff. Take it with "
                "`kgrad.ops.value_and_weight_gradient` or `kgrad.ops.gradient`."
            )

        def of_others(upstream: Structure) -> list[Tensor]:
            if not is_kgrads_pass:  # The term would slow each plain `fit`, so a refusal stands in.
                return native.attach(floats_of(args), list(map(ops.zeros_like, others)), refuse)
            linearized = Linearization(again, list(map(stopped, others)))
            gradients = linearized.plain_pull(list(map(stopped, floats_of(upstream))))
            return [gradient - ops.stop_gradient(gradient) for gradient in gradients]

        kind = (
            "softmax" if isinstance(self._layer, keras.layers.Softmax) else finder.head_of(own).kind
        )
        return self._rerouted(args, own, kind, others, of_others if others else None)


#: What turns the upstream of an activation's output into that of its logits `z`. For a softmax this
#: holds because the latter sums to zero.
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sigmoid": lambda z, y: y * ops.where(y < 1, 1 - y, ops.sigmoid(-z)),
    "softmax": lambda z, y: y,
}
