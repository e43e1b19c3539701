"""The layers that give a vocabulary's logits by one product with a kernel."""

import functools
from typing import Any

from kgrad._core.taps import is_replaced
from kgrad._structure.layer_tree import is_plain_dense
from kgrad._structure.stock import hub_name


def is_reversible(layer: object) -> bool:
    return hub_name(layer) == "ReversibleEmbedding"


def is_masked_head(layer: object) -> bool:
    kind = type(layer)
    return kind.__name__ == "MaskedLMHead" and kind.__module__.startswith("keras_hub.")


def is_linear_head(layer: Any) -> bool:
    is_known = is_plain_dense(layer) or is_reversible(layer) or is_masked_head(layer)
    return is_known and not is_replaced(layer, "call")


def is_in_reverse(call: functools.partial, args: tuple[Any, ...]) -> bool:
    """Whether the call of an embedding that a tap has caught is that which gives the logits."""
    return bool(call.keywords.get("reverse", args[1:] and args[1]))
