"""The `custom_gradient` decorator.

The forward pass runs as ordinary code. Its outputs are then detached and sent, with the inputs
and weights, through an identity that carries the rule. What the rule closes over therefore stays
differentiable, which is what makes higher derivatives right.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._backend.keras_scopes import Scope
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.state import isolated, present_values
from kgrad._core.structures import distinct, leaves_of, map_present, replace_leaves
from kgrad._core.taps import reopened
from kgrad._core.tensors import is_float, is_inexact, ramp
from kgrad._core.types import Structure
from kgrad._rules.arguments import Call
from kgrad._rules.backward import Backward
from kgrad._rules.closures import may_close_over_tensors, refusing_closures
from kgrad._rules.first_order import attach_once, outlines, run_unrecorded, unrecorded
from kgrad._rules.higher_orders import last_order, uncovered_primals
from kgrad._rules.noise import Noise
from kgrad._rules.scaling import Scale
from kgrad._rules.validation import Contract
from kgrad._rules.weights import Weight, rule_weights


def custom_gradient(
    function: Callable[..., Any] | None = None, *, linear: bool = True, order: int | None = None
) -> Callable[..., Any]:
    """Give a function, or a method of a layer or model, its own backward pass.

    The decorated function returns `(outputs, grad)`. The rule `grad` takes one upstream gradient
    per output, and returns gradients in the structure of the positional tensor arguments. If the
    layer has float weights it returns the pair `(input_grads, variable_grads)`, the second a dict
    by attribute path or a list in the order of `variables`. `None` stands for zeros.

    The rule may declare two more arguments. `variables` is the layer's float weights in
    `add_weight` order, then each sublayer's. `outputs` is what the forward pass returned. If
    autodiff cannot follow that pass, write the rule in terms of `outputs`: a second derivative
    through it then uses the rule again.

    Args:
        function: What to decorate.
        linear: `False` if the rule is not linear in its upstream, as with clipping. Under loss
            scaling it then gets the unscaled upstream, in float32.
        order: 1 if only first derivatives are wanted. Autodiff then records neither the forward
            pass nor the rule, so only what the rule closes over stays in memory.

    Returns:
        A function that returns only the outputs. Their gradient comes from the rule.

    Raises:
        ValueError: When a rule returns the wrong structure or shape, or a trainable weight that
            the function uses would get no gradient.
        NotImplementedError: When a second derivative passes through a rule of `order=1`, or a
            derivative through a tensor that the function closes over.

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
    if order not in (None, 1) or isinstance(order, bool):
        raise ValueError(f"`order` must be 1, or `None` for all orders. Received: order={order!r}")
    if function is None:
        return functools.partial(custom_gradient, linear=linear, order=order)
    if not callable(function):
        raise TypeError(
            "`custom_gradient` decorates a function; its options are keyword-only. "
            f"Received: {function!r}"
        )
    signature = inspect.signature(function)

    @native.untraced
    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Structure:
        return call_with_rule(Call(function, signature, args, kwargs), linear, order)

    return decorated


def call_with_rule(call: Call, linear: bool, order: int | None) -> Structure:
    # The checker has autodiff follow the forward pass, with the rules out of the way.
    is_bypassed = any(trace.bypass_rules for trace in running.traces)
    is_first_order, noise = order == 1 and not is_bypassed, Noise(call.is_foreign)
    outputs, rule, weights, state = _forward(call, noise, is_first_order)
    leaves = leaves_of(outputs)
    floats = [position for position, leaf in enumerate(leaves) if is_inexact(leaf)]
    values = [state[id(weight.variable)][1] for weight in weights]
    primals, results = call.primals + values, [leaves[position] for position in floats]
    if not floats or not primals:
        return outputs
    _announce(call, linear)
    if is_bypassed:
        return outputs
    backward = Backward(
        Contract(call.owner, call.layer, call.tensors, weights, values),
        replace_leaves(outputs, floats, [None] * len(floats)),
        floats,
        (getattr(call.function, "__code__", call.function), id(call.layer)),
    )
    owner, kept_from = call.owner, 0 if backward.takes_outputs(rule) else len(floats)
    # A rule that runs sublayers again must see them as this pass did.
    overriding, parts, is_foreign = running.overrides, call.parts, call.is_foreign

    @contextlib.contextmanager
    def as_in_forward_pass() -> Iterator[None]:
        with noise.replayed(state.values()), reopened(overriding, parts):
            yield

    def rerun(points: list[Tensor]) -> list[Tensor]:
        """The gradients as a function of the primals, with `outputs` held still."""
        count = len(points) - len(values)
        moved = zip((weight.variable for weight in weights), points[count:])
        with isolated([*state.values(), *moved], noise.randomness):
            fixed, rule = list(map(ops.stop_gradient, results)), call.at(points[:count]).run()[1]
            gradients = backward.gradients(rule, points[count:], list(map(ramp, fixed)), fixed)
        return [gradient for gradient in gradients if gradient is not None]

    def of_any_order(upstreams: list[Tensor], attached: list[Tensor]) -> list[Tensor | None]:
        with as_in_forward_pass(), native.excusing_host_reads():
            pull = functools.partial(backward.gradients, rule, values, upstreams, attached)
            gradients = native.past_kernels(pull) if is_foreign else pull()
            return last_order(owner, uncovered, gradients)

    def of_first_order(upstreams: list[Tensor], attached: list[Tensor]) -> list[Tensor | None]:
        with as_in_forward_pass(), native.excusing_host_reads(), unrecorded(state.values()):
            constants = list(map(ops.stop_gradient, values))
            return backward.gradients(rule, constants, upstreams, attached)

    attach = native.attach if linear else functools.partial(native.attach_late, late=Scale())
    if is_first_order:
        backward.contract.arguments = outlines(call.tensors)
        attached = attach_once(owner, attach, primals, results, of_first_order, kept_from)
    else:
        uncovered = [primals[at] for at in uncovered_primals(call, rule, rerun, values)]
        attached = attach(primals, results, of_any_order, kept_from)
    if is_foreign and not call.is_hook and may_close_over_tensors(call.function, call.layer):
        constants = [(v, ops.stop_gradient(x) if is_inexact(x) else x) for v, x in state.values()]
        with isolated(constants, noise.randomness), native.excusing_host_reads():
            again = leaves_of(call.at_constants().run()[0])
        attached = refusing_closures(owner, attached, [again[at] for at in floats])
    noise.move_on()
    return replace_leaves(outputs, floats, map(with_mask, attached, map(get_mask, results)))


def _forward(
    call: Call, noise: Noise, is_first_order: bool
) -> tuple[Any, Callable[..., Any], list[Weight], dict[int, tuple[keras.Variable, Tensor]]]:
    """Run the forward pass; return its outputs and rule, the weights, and the state it began in."""
    variables = call.layer.variables if call.layer is not None else []

    def run() -> tuple[Scope, Any, Callable[..., Any]]:
        with Scope() as scope, native.excusing_host_reads():
            return scope, *(run_unrecorded(call) if is_first_order else call.run())

    scope, outputs, rule = native.past_kernels(run) if call.is_foreign else run()
    if call.layer is not None and len(call.layer.variables) > len(variables):
        # That pass built sublayers, whose weights had no value yet.
        return _forward(call, noise, is_first_order)
    owned = set(map(id, variables))
    for variable in scope.reads.values():
        if variable.trainable and is_float(variable) and id(variable) not in owned:
            raise ValueError(
                f"The trainable weight '{variable.path}' is used by {call.owner} but would get no "
                "gradient. Pass it as a positional argument, or decorate a method of the layer "
                "that owns it."
            )
    used = distinct([*variables, *scope.reads.values()])
    state = {id(pair[0]): pair for pair in present_values(used, call.layer, scope.assignments)}
    noise.note_forward(scope)
    scope.replay()
    outputs = map_present(
        lambda leaf: native.read(leaf) if isinstance(leaf, keras.Variable) else leaf, outputs
    )
    return (
        outputs,
        rule,
        rule_weights(call.layer, variables) if call.layer is not None else [],
        state,
    )


def _announce(call: Call, linear: bool) -> None:
    """Record the rule in the open traces."""
    for trace in running.traces:
        trace.has_rules = True
        if not linear:
            trace.nonlinear_rules.append(call.owner)
