"""Run a model up to the product that would give its logits."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._backend.keras_internals import masked_head_parts
from kgrad._core.masks import get_mask
from kgrad._core.taps import call_tap, tapped
from kgrad._operators.cross_entropy import Projection, as_tensor
from kgrad._structure.linear_heads import is_in_reverse, is_masked_head, is_reversible


def project(forward: Callable[[], Tensor], head: keras.Layer) -> tuple[Projection, Tensor | None]:
    """What `head` would multiply in the pass `forward`, and the mask that its result would have."""
    found: list[Projection] = []

    def intercept(call: Any, args: tuple[Any, ...]) -> Tensor:
        if is_reversible(head) and not is_in_reverse(call, args):
            return call(*args)
        found.append(_masked(head, call, args) if is_masked_head(head) else _plain(head, args[0]))
        # Keras puts the mask on this. It is NaN, so that nothing can take it for the logits.
        return ops.full((*ops.shape(found[-1].inputs)[:-1], 1), float("nan"))

    with tapped([call_tap(head, intercept)._replace(around=True)]):
        stand_in = forward()
    if len(found) != 1:
        raise ValueError(
            f"The head '{head.name}' must give logits once in a pass, but did {len(found)} times. "
            "Give its other uses a layer of their own."
        )
    return found[0], get_mask(stand_in)


def _plain(layer: Any, inputs: Tensor) -> Projection:
    if not is_reversible(layer):
        bias = as_tensor(layer.bias) if layer.use_bias else None
        return Projection(inputs, as_tensor(layer.kernel), bias)
    kernel = ops.transpose(layer.embeddings) if layer.tie_weights else layer.reverse_embeddings
    inputs, kernel = (
        ops.cast(x, layer.reverse_dtype or layer.compute_dtype) for x in (inputs, kernel)
    )
    return Projection(inputs, kernel, soft_cap=getattr(layer, "logit_soft_cap", None))


def _masked(head: Any, call: Any, args: tuple[Any, ...]) -> Projection:
    """keras-hub's head has layers of its own first. After those, it is given no rows to work on."""
    hidden = []

    def keep(_: Tensor, result: Tensor) -> Tensor:
        hidden.append(result)
        return result[:0]

    norm, kernel, bias = masked_head_parts(head)
    with tapped([call_tap(norm, keep)]):
        call(*args)
    if head.token_embedding is None:
        product = Projection(hidden[0], as_tensor(kernel))
    elif (product := _plain(head.token_embedding, hidden[0])).soft_cap is not None:
        raise ValueError(
            f"The head '{head.name}' adds its bias after a soft cap. Leave the cap out."
        )
    return product._replace(bias=as_tensor(bias))
