"""A rule declared `order=1`. Autodiff records neither pass, and refuses to go a second order."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.interface import FlatRule
from kgrad._backend.keras_scopes import Scope, current_values
from kgrad._core.tensors import is_inexact
from kgrad._core.types import Rule, Structure
from kgrad._rules.arguments import Call


@dataclasses.dataclass
class _Outline:
    shape: tuple[int, ...]
    dtype: Any


def run_unrecorded(call: Call) -> tuple[Structure, Rule]:
    """The forward pass, on constants in the place of the arguments and the weights."""
    variables = list(filter(is_inexact, call.layer.variables if call.layer is not None else ()))
    with unrecorded(zip(variables, current_values(variables))) as scope:
        result = call.at_constants().run()
    if scope.added_losses:
        raise ValueError(
            f"With `order=1`, a loss that is added inside {call.owner} would train nothing. Add "
            "it, or the activity regularizer, outside that function, or leave `order` out."
        )
    scope.replay()
    return result


@contextlib.contextmanager
def unrecorded(state: Iterable[tuple[keras.Variable, Tensor]]) -> Iterator[Scope]:
    """A scope in which these variables read as those values, but as constants."""
    constants = [(variable, ops.stop_gradient(x)) for variable, x in state if is_inexact(x)]
    with native.not_recording(), native.in_turn(), Scope(constants) as scope:
        yield scope


def outlines(arguments: dict[str, Structure]) -> dict[str, Structure]:
    """Only the shapes and dtypes. A size that is known only at run time needs the tensor."""

    def outline(leaf: Any) -> Any:
        is_known = ops.is_tensor(leaf) and all(isinstance(size, int) for size in leaf.shape)
        return _Outline(tuple(leaf.shape), leaf.dtype) if is_known else leaf

    return {name: tree.map_structure(outline, value) for name, value in arguments.items()}


def attach_once(
    owner: str,
    attach: Callable[..., list[Tensor]],
    primals: list[Tensor],
    outputs: list[Tensor],
    rule: FlatRule,
    kept_from: int,
) -> list[Tensor]:
    """`attach`, with an error for whoever differentiates the rule's gradients."""

    def refuse(*_: list[Tensor]) -> list[Tensor | None]:
        raise NotImplementedError(
            f"The gradient rule of {owner} is declared `order=1`, so it gives only first "
            "derivatives. For a second one, or to train on a derivative, leave `order` out."
        )

    count = len(outputs)

    def once(upstreams: list[Tensor], attached: list[Tensor]) -> list[Tensor | None]:
        (*kept, link), late = attached, upstreams[count + 1 :]
        upstreams = upstreams[:count]
        given = [*map(ops.stop_gradient, upstreams), *late]
        gradients = rule(given, list(map(ops.stop_gradient, kept)))
        present = [gradient for gradient in gradients if gradient is not None]
        guarded = iter(native.attach([link, *upstreams], present, refuse) if present else ())
        return [None if gradient is None else next(guarded) for gradient in gradients]

    # One more output, a zero, links the refusal to the primals without keeping them alive.
    return attach(primals, [*outputs, ops.zeros(())], once, kept_from)[:-1]
