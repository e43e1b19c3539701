"""A rule that calls NumPy gives one derivative. The next one must be an error, not a zero."""

import contextlib
import weakref
from typing import Any

from keras import ops

from kgrad._backend import Tensor, native
from kgrad._backend.interface import Flat
from kgrad._core.linearization import Linearization
from kgrad._core.passes import running, tracing
from kgrad._core.structures import replace_leaves
from kgrad._core.tensors import ramp
from kgrad._core.types import Rule
from kgrad._rules.arguments import Call

# By layer or function, then by the rule's code: the primals that the rule reads through the host.
_audits: weakref.WeakKeyDictionary[Any, dict[Any, set[int]]] = weakref.WeakKeyDictionary()


def uncovered_primals(call: Call, rule: Rule, rerun: Flat, weights: list[Tensor]) -> list[int]:
    """The positions of the primals in which the rule has no derivative, if one may be wanted.

    `rerun` computes the rule's gradients from the primals: the arguments, then the `weights`.
    """
    traces = running.traces
    wanted = sum(trace.orders for trace in traces) > 1
    if not call.is_foreign or not wanted or any(trace.checking for trace in traces):
        return []
    audits = _audits.setdefault(call.function if call.layer is None else call.layer, {})
    key = getattr(rule, "__code__", type(rule)), len(call.primals) + len(weights)
    if key not in audits:
        audits[key] = set()  # A rule may call its own function.
        # A weight that is zero now, such as a gate, must not hide what lies behind it.
        primals = call.primals + [w + ops.cast(w == 0, w.dtype) / 4 for w in weights]
        # Under a trace that is `checking`, the rules that this one calls are not audited in turn.
        with tracing(checking=True), contextlib.suppress(NotImplementedError):
            found = native.host_sources(rerun, primals, past_stops=True)
            with native.full_precision():
                audits[key] = _unseen_slopes(rerun, primals) if found is None else found
    return sorted(audits[key])


def last_order(
    owner: str, uncovered: list[Tensor], gradients: list[Tensor | None]
) -> list[Tensor | None]:
    """`gradients`, with an error for whoever differentiates them in the `uncovered` primals."""

    def refuse(*_: list[Tensor]) -> list[Tensor | None]:
        raise NotImplementedError(
            f"The gradient rule of {owner} goes through NumPy, Python or a kernel, so it has no "
            "derivative itself. For the next higher derivative, put that call in a function that "
            "is decorated with `kgrad.custom_gradient` too."
        )

    if not uncovered:
        return gradients
    (zero,) = native.attach(uncovered, [ops.zeros(())], refuse)
    return [g if g is None else g + ops.cast(zero, g.dtype) for g in gradients]


def _unseen_slopes(fn: Flat, tensors: list[Tensor]) -> set[int]:
    """The positions in which `fn` has a slope by differences, and another by autodiff."""

    def total(points: list[Tensor]) -> Tensor:
        return sum(ops.sum(y * ramp(y)) for y in fn(points))

    linearized = Linearization(lambda points: (total(points), None), tensors)
    with native.unchecked():
        gradients = linearized.pull([ops.ones_like(linearized.y)])
    found = set()
    for position, (tensor, gradient) in enumerate(zip(tensors, gradients)):
        step = 1e-3 * (ops.abs(tensor) + 1e-2) * ramp(tensor)
        above, below = (
            total(replace_leaves(tensors, [position], [tensor + s])) for s in (step, -step)
        )
        found_by = [above, (above - below) / 2, ops.sum(gradient * step)]
        size, measured, stated = (float(ops.stop_gradient(each)) for each in found_by)
        if abs(measured - stated) > 0.1 * abs(measured) + 1e-6 * abs(size):
            found.add(position)
    return found
