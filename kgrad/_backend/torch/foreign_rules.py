"""Second derivatives through a `torch.autograd.Function`, such as `keras.ops.custom_gradient`.

torch runs its forward pass without recording, so a value that the rule keeps from it counts as a
constant. Here that pass is recorded, as on the other back ends. A rule that cannot be followed
gives its first derivative, and refuses the second.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import torch

from kgrad._backend.interface import Tensor
from kgrad._backend.missing import missing_derivative
from kgrad._backend.torch import dataflow
from kgrad._backend.torch.identity import limited


def followed(apply: Callable[..., Any], kind: Any, *args: Any, **kwargs: Any) -> Any:
    """`apply(kind, *args)`, with second derivatives that are right or refused."""
    sources = [leaf for leaf in args if torch.is_tensor(leaf) and leaf.requires_grad]
    if not sources:
        return apply(kind, *args, **kwargs)
    unseen: list[Any] = []

    def forward(*inputs: Any, **named: Any) -> Any:
        try:
            with dataflow.HostReads() as reads, torch.enable_grad():
                result = kind.forward(*inputs, **named)
        except RuntimeError as error:  # Code such as `x.numpy()` runs only without recording.
            result, reads = kind.forward(*inputs, **named), [error]
        unseen.extend(reads)
        return result

    twin = type(kind)(kind.__name__, (kind,), {"forward": staticmethod(forward)})
    result = apply(twin, *args, **kwargs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    node = next((y.grad_fn for y in outputs if getattr(y, "grad_fn", None) is not None), None)
    if node is not None and (unseen or _hides_its_work(node, outputs)):
        # Keras has one class for all rules, and passes it the decorated function.
        name = getattr(args[0], "__name__", kind.__name__)
        error = functools.partial(missing_derivative, f"the gradient rule of `{name}`", 2)
        node.register_hook(
            lambda gradients, upstreams: tuple(
                g if g is None else limited(g, 0, error, [*sources, *_tensors(upstreams)])
                for g in gradients
            )
        )
    return result


def _hides_its_work(node: Any, outputs: list[Any]) -> bool:
    """Whether the rule reads values into Python, or gives a gradient that autodiff cannot trace."""
    upstreams = [
        torch.ones_like(y).requires_grad_(y.requires_grad) if torch.is_tensor(y) else None
        for y in outputs
    ]
    try:
        with dataflow.excused(), dataflow.HostReads() as reads:
            gradients = _tensors(node.apply(*upstreams))
    except RuntimeError:  # It cannot be recorded. A fault of its own comes again in the real pass.
        return True
    # `once_differentiable` leaves a node named "Error", which `autograd.grad` would pass over.
    return bool(reads) or any(
        type(g.grad_fn).__name__ == "Error" or (not g.requires_grad and bool(g.any()))
        for g in gradients
    )


def _tensors(values: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, keras.tree.flatten(values)))
