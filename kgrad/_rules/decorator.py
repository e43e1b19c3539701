"""The `custom_gradient` decorator.

The forward pass runs as ordinary code. Its outputs are then detached and sent, with the inputs
and weights, through an identity that carries the rule. What the rule closes over therefore stays
differentiable, which is what makes higher derivatives right.
"""

import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import Scope
from kgrad._backend.shared_setting import replaced
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.state import isolated
from kgrad._core.structures import replace_leaves
from kgrad._core.taps import reopened
from kgrad._core.tensors import dtype_of, is_float, is_inexact, ramp
from kgrad._core.types import Rule, Structure
from kgrad._rules.arguments import Call
from kgrad._rules.higher_orders import last_order, uncovered_primals
from kgrad._rules.noise import Noise
from kgrad._rules.validation import Contract
from kgrad._rules.weights import Weight, rule_weights

# JAX traces rules when the function is called, so one that calls its own function must end.
_MAX_RECURSION = 4
# The key is a rule's code and its number of upstreams, because in eager mode the rule itself is a
# new function in every step.
_declared_extras: weakref.WeakKeyDictionary[types.CodeType, dict[int, list[str]]]
_declared_extras = weakref.WeakKeyDictionary()


def custom_gradient(
    function: Callable[..., Any] | None = None, *, linear: bool = True
) -> Callable[..., Any]:
    """Give a function, or a method of a layer or model, its own backward pass.

    The decorated function returns `(outputs, grad)`. The rule `grad` takes one upstream gradient
    per output, and returns gradients in the structure of the positional tensor arguments. If the
    layer has float weights it returns the pair `(input_grads, variable_grads)`, the second a dict
    by attribute path or a list in the order of `variables`. `None` stands for zeros.

    The rule may declare two more arguments. `variables` is the layer's float weights in
    `add_weight` order, then each sublayer's. `outputs` is the outputs with the rule attached, for
    higher derivatives of a forward pass that autodiff cannot follow.

    Args:
        function: What to decorate.
        linear: `False` if the rule is not linear in its upstream, as with clipping.

    Returns:
        A function that returns only the outputs, with the rule attached.

    Raises:
        ValueError: When a rule returns the wrong structure or shape, or a trainable weight that
            the function uses would get no gradient.

    Examples:
        >>> class Scale(keras.Layer):
        ...     def build(self, input_shape):
        ...         self.gain = self.add_weight(shape=(), initializer="ones")
        ...
        ...     @kgrad.custom_gradient
        ...     def call(self, inputs):
        ...         def grad(upstream):
        ...             return upstream * self.gain, {"gain": ops.sum(upstream * inputs)}
        ...
        ...         return inputs * self.gain, grad
        >>> kgrad.check_gradients(Scale(), np.array([[1.0, 2.0]])).passed
        True
    """
    if function is None:
        return functools.partial(custom_gradient, linear=linear)
    if not callable(function):
        raise TypeError(
            "`custom_gradient` decorates a function; its options are keyword-only. "
            f"Received: {function!r}"
        )
    signature = inspect.signature(function)

    @native.untraced
    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Structure:
        return _call_with_rule(Call(function, signature, args, kwargs), linear)

    return decorated


def _call_with_rule(call: Call, linear: bool) -> Structure:
    noise = Noise(call.is_foreign)
    outputs, rule, weights, state = _forward(call, noise)
    leaves = tree.flatten(outputs)
    floats = [position for position, leaf in enumerate(leaves) if is_inexact(leaf)]
    values = [state[id(weight.variable)][1] for weight in weights]
    primals = call.primals + values
    if not floats or not primals or not _announce(call, linear, leaves[floats[0]]):
        return outputs
    contract = Contract(call.owner, call.layer, call.tensors, weights, values)

    def apply(
        rule: Rule, values: list[Tensor], upstreams: list[Tensor], attached: list[Tensor]
    ) -> list[Tensor | None]:
        zeros = [
            None if leaf is None or is_inexact(leaf) else ops.zeros_like(leaf) for leaf in leaves
        ]
        upstream = replace_leaves(tree.pack_sequence_as(outputs, zeros), floats, upstreams)
        per_output = upstream if isinstance(outputs, list | tuple) else [upstream]
        extras = {"variables": list(values), "outputs": replace_leaves(outputs, floats, attached)}
        declared = _extras_of(call, rule, len(per_output))
        extras = {name: value for name, value in extras.items() if name in declared}
        named = {id(value): weight.variable for value, weight in zip(values, weights)}
        with replaced(running, "rule_weights", named):
            return contract.gradients(_run_rule(call, rule, per_output, extras))

    def rerun(points: list[Tensor]) -> list[Tensor]:
        """The gradients as a function of the primals, with `outputs` held still."""
        count = len(points) - len(values)
        moved = zip((weight.variable for weight in weights), points[count:])
        with isolated([*state.values(), *moved], noise.randomness):
            fixed = [ops.stop_gradient(leaves[position]) for position in floats]
            gradients = apply(
                call.at(points[:count]).run()[1], points[count:], list(map(ramp, fixed)), fixed
            )
        return [gradient for gradient in gradients if gradient is not None]

    uncovered = [primals[at] for at in uncovered_primals(call, rule, rerun, values)]

    # A rule that runs sublayers again must see them as this pass did.
    overriding, parts = running.overrides, call.parts

    def flat_rule(upstreams: list[Tensor], attached: list[Tensor]) -> list[Tensor | None]:
        # Weights read as they did in the forward pass, whenever the rule runs.
        with (
            noise.replayed(state.values()),
            reopened(overriding, parts),
            native.excusing_host_reads(),
        ):
            return last_order(call.owner, uncovered, apply(rule, values, upstreams, attached))

    attached = native.attach(primals, [leaves[position] for position in floats], flat_rule)
    noise.move_on()
    masked = [with_mask(new, get_mask(leaves[at])) for at, new in zip(floats, attached)]
    return replace_leaves(outputs, floats, masked)


def _forward(
    call: Call, noise: Noise
) -> tuple[Any, Callable[..., Any], list[Weight], dict[int, tuple[keras.Variable, Tensor]]]:
    """Run the forward pass; return its outputs and rule, the weights, and the state it began in."""
    variables = call.layer.variables if call.layer is not None else []
    with Scope() as scope, native.excusing_host_reads():
        outputs, rule = call.run()
    if call.layer is not None and len(call.layer.variables) > len(variables):
        return _forward(call, noise)  # That pass built sublayers, whose weights had no value yet.
    owned = set(map(id, variables))
    for variable in scope.reads.values():
        if variable.trainable and is_float(variable) and id(variable) not in owned:
            raise ValueError(
                f"The trainable weight '{variable.path}' is used by {call.owner} but would get no "
                "gradient. Pass it as a positional argument, or decorate a method of the layer "
                "that owns it."
            )
    state = {id(v): (v, native.read(v)) for v in [*variables, *scope.reads.values()]}
    noise.note_forward(scope)
    scope.replay()
    outputs = tree.map_structure(
        lambda leaf: native.read(leaf) if isinstance(leaf, keras.Variable) else leaf, outputs
    )
    return outputs, rule, rule_weights(call.layer) if call.layer is not None else [], state


def _announce(call: Call, linear: bool, output: Tensor) -> bool:
    """Record the rule in the open traces, and return whether it should be attached."""
    for trace in running.traces:
        trace.has_rules = True
        trace.has_foreign_rules |= call.is_foreign
        if not linear:
            trace.nonlinear_rules.append(call.owner)
    policy = call.layer.compute_dtype if call.layer is not None else None
    if not linear and "float16" in (policy, dtype_of(output)):
        warnings.warn(
            f"The rule of {call.owner} is not linear, so loss scaling in float16 changes its "
            "meaning: it sees the scaled gradient. Compile with `auto_scale_loss=False`, or use "
            "bfloat16.",
            stacklevel=2,
        )
    return not any(trace.bypass_rules for trace in running.traces)


def _extras_of(call: Call, rule: Rule, upstreams: int) -> list[str]:
    """Which of `variables` and `outputs` the rule declares. Raises if it cannot be called so."""
    is_plain = inspect.isfunction(rule) and not vars(rule)
    known = _declared_extras.setdefault(rule.__code__, {}) if is_plain else {}
    if upstreams not in known:
        signature = inspect.signature(rule)
        names = [name for name in ("variables", "outputs") if name in signature.parameters]
        try:
            signature.bind(*range(upstreams), **dict.fromkeys(names))
        except TypeError:
            raise TypeError(
                f"The gradient rule of {call.owner} must take {upstreams} upstream argument(s), "
                "one per output, then optionally `variables` and `outputs`. Received: "
                f"grad{signature}"
            ) from None
        known[upstreams] = names
    return known[upstreams]


def _run_rule(call: Call, rule: Any, upstreams: Structure, extras: dict[str, Any]) -> Structure:
    depths = running.rule_depths
    key = getattr(call.function, "__code__", call.function), id(call.layer)
    if native.traces_rules and depths[key] == _MAX_RECURSION:
        raise NotImplementedError(
            f"On JAX the rule of {call.owner}, which calls its own function, gives derivatives up "
            f"to order {_MAX_RECURSION}. For more, have it use its `outputs` argument instead."
        )
    depths[key] += 1
    try:
        return rule(*upstreams, **extras)
    finally:
        depths[key] -= 1
        if not depths[key]:
            del depths[key]
