"""Call a rule with the arguments that it declares, and check what it returns."""

import dataclasses
import inspect
import types
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.shared_setting import replaced
from kgrad._core.passes import running
from kgrad._core.structures import replace_leaves
from kgrad._core.types import Rule, Structure
from kgrad._rules.scaling import unscaled
from kgrad._rules.validation import Contract

# JAX traces rules when the function is called, so one that calls its own function must end.
_MAX_RECURSION = 4


class _Parameters(NamedTuple):
    #: Those of `variables` and `outputs` that the rule declares.
    extras: list[str]
    #: Its signature as text, if it cannot take the upstreams.
    misfit: str | None


# The key is a rule's code and its number of upstreams, because in eager mode the rule itself is a
# new function in every step.
_known: weakref.WeakKeyDictionary[types.CodeType, dict[int, _Parameters]]
_known = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Backward:
    """The backward pass of one call. It holds none of the call's float outputs."""

    contract: Contract
    #: The outputs, with `None` in the place of the floats.
    others: Structure
    #: The positions of those floats.
    floats: list[int]
    #: The same for every call of this function on this layer.
    key: Hashable

    def takes_outputs(self, rule: Rule) -> bool:
        return "outputs" in self._parameters(rule).extras

    def gradients(
        self, rule: Rule, weights: list[Tensor], upstreams: list[Tensor], outputs: list[Tensor]
    ) -> list[Tensor | None]:
        """One for each float argument, then for each weight. It may be `None`.

        A further upstream, after those of the outputs, is the scale of the loss.
        """
        factor = None
        if len(upstreams) > len(self.floats):
            *upstreams, scale = upstreams
            upstreams, factor = (upstreams, None) if scale is None else unscaled(upstreams, scale)
        extras, misfit = self._parameters(rule)
        if misfit is not None:
            raise TypeError(
                f"The gradient rule of {self.contract.owner} must take {self._count} upstream "
                "argument(s), one per output, then optionally `variables` and `outputs`. "
                f"Received: grad{misfit}"
            )
        keywords: dict[str, Any] = {"variables": list(weights)} if "variables" in extras else {}
        if "outputs" in extras:
            keywords["outputs"] = replace_leaves(self.others, self.floats, outputs)
        named = {id(value): each.variable for value, each in zip(weights, self.contract.weights)}
        with replaced(running, "rule_weights", named):
            returned = self._run(rule, self._per_output(upstreams), keywords)
        contract = (
            self.contract if factor is None else dataclasses.replace(self.contract, factor=factor)
        )
        return contract.gradients(returned)

    @property
    def _count(self) -> int:
        return len(self.others) if isinstance(self.others, list | tuple) else 1

    def _per_output(self, upstreams: list[Tensor]) -> Structure:
        if self.others is None:
            return upstreams
        zeros = tree.map_structure(lambda y: None if y is None else ops.zeros_like(y), self.others)
        upstream = replace_leaves(zeros, self.floats, upstreams)
        return upstream if isinstance(self.others, list | tuple) else [upstream]

    def _parameters(self, rule: Rule) -> _Parameters:
        is_plain = inspect.isfunction(rule) and not vars(rule)
        known = _known.setdefault(rule.__code__, {}) if is_plain else {}
        if self._count not in known:
            signature, misfit = inspect.signature(rule), None
            names = [name for name in ("variables", "outputs") if name in signature.parameters]
            try:
                signature.bind(*range(self._count), **dict.fromkeys(names))
            except TypeError:
                misfit = str(signature)
            known[self._count] = _Parameters(names, misfit)
        return known[self._count]

    def _run(self, rule: Rule, upstreams: Structure, keywords: dict[str, Any]) -> Structure:
        depths = running.rule_depths
        if native.traces_rules and depths[self.key] == _MAX_RECURSION:
            raise NotImplementedError(
                f"On JAX the rule of {self.contract.owner}, which calls its own function, gives "
                f"derivatives up to order {_MAX_RECURSION}. For more, have it use its `outputs` "
                "argument instead."
            )
        depths[self.key] += 1
        try:
            return rule(*upstreams, **keywords)
        finally:
            depths[self.key] -= 1
            if not depths[self.key]:
                del depths[self.key]
