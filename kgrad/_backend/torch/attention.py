"""torch's fused attention, with derivatives of every order.

The fused kernels have only a first derivative, and the plain form holds a score for each pair of
tokens. So the plain form is computed only in a backward pass that turns out to need it.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgrad._backend.interface import Tensor
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced
from kgrad._backend.torch.identity import attach

# Keras masks a score by adding a number below this one, beside which the score is lost.
_MASKED = -1e30
_thread = threading.local()
Form = Callable[..., Tensor]


def attend(
    original: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    is_repeated: bool,
    **options: Any,
) -> Tensor:
    """`is_repeated` says that the gradients may be differentiated in turn."""
    options |= {"dropout_p": dropout_p, "is_causal": is_causal}
    if getattr(_thread, "is_inside", False):  # Both a patch and a mode lead here.
        return original(query, key, value, attn_mask=attn_mask, **options)

    tensors = [query, key, value]
    if attn_mask is not None and attn_mask.is_floating_point():
        # A query that may attend to nothing gets the mean of the values. Beside so large a mask
        # torch rounds its gradients away, so the same is computed from scores of zero.
        is_blind = attn_mask.amax(-1, keepdim=True).float() < _MASKED
        tensors[0] = torch.where(is_blind, 0, query)
        attn_mask = attn_mask.masked_fill(is_blind & (attn_mask > -math.inf), 0)
        tensors += [attn_mask] * attn_mask.requires_grad

    def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor = attn_mask) -> Tensor:
        with replaced(_thread, "is_inside", True):
            return original(query, key, value, attn_mask=mask, **options)

    def plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor = attn_mask) -> Tensor:
        if mask is not None and not mask.is_floating_point():
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
        kernel = private("torch", "_scaled_dot_product_attention_math", "differentiate attention")
        return kernel(query, key, value, mask, **options)[0]

    # A fused kernel's dropout cannot be drawn again.
    if torch._C._are_functorch_transforms_active() or (dropout_p and is_repeated):
        return plain(*tensors)
    result = fused(*tensors)
    if dropout_p or not result.requires_grad:
        return result
    return AnyOrder.apply(fused, plain, result, *tensors)


class AnyOrder(torch.autograd.Function):
    """Returns `result`, which is `fused(*tensors)`, and chooses the form of its backward pass."""

    @staticmethod
    def forward(context: Any, fused: Form, plain: Form, result: Tensor, *tensors: Tensor) -> Tensor:
        context.forms = fused, plain
        context.save_for_backward(*tensors)
        return result.detach()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (fused, plain), is_mapped = context.forms, torch._C._are_functorch_transforms_active()
        if not (is_mapped or torch.is_grad_enabled()):
            return None, None, upstream, *[None] * (len(context.needs_input_grad) - 3)
        tensors = context.saved_tensors
        if is_mapped:
            return None, None, None, *_pullback(plain, tensors, upstream)

        def rule(upstreams: list[Tensor], _: list[Tensor]) -> list[Tensor | None]:
            def gradients(*sources: Tensor) -> tuple[Tensor, ...]:
                return _pullback(plain, sources[:-1], sources[-1])

            return list(_pullback(gradients, [*tensors, upstream], tuple(upstreams)))

        with torch.no_grad():
            found = _pullback(fused, tensors, upstream)
        return None, None, None, *attach([*tensors, upstream], list(found), rule)


def _pullback(form: Form, tensors: Sequence[Tensor], upstream: Any) -> tuple[Tensor, ...]:
    """A gradient for each of the `tensors`, which is recorded if recording is on."""
    if torch._C._are_functorch_transforms_active():
        return torch.func.vjp(form, *tensors)[1](upstream)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        copies = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(form(*copies), copies, upstream, create_graph=is_recorded)
