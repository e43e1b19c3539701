"""Read a training problem off the weights' gradients."""

import math
from collections.abc import Iterator

#: A layer's gradient has vanished when it is this much smaller than a later layer's.
VANISHING_RATIO = 1e-3


def layer_norms(norms: dict[str, float]) -> dict[str, float]:
    """Join the norms of each layer's weights."""
    layers: dict[str, float] = {}
    for path, norm in norms.items():
        layer = path.rpartition("/")[0] or path
        layers[layer] = math.hypot(layers.get(layer, 0.0), norm)
    return layers


def diagnose(norms: dict[str, float], unreached: list[str]) -> Iterator[tuple[str, str]]:
    """`(kind, sentence)` for each problem. `norms` is by weight path, in forward order."""
    if unreached:
        yield (
            "unreached",
            (
                f"The weight(s) {unreached} get no gradient: no differentiable path leads "
                "from them to the loss."
            ),
        )
    reached = {path: norm for path, norm in norms.items() if path not in unreached}
    layers = list(layer_norms(reached).items())
    for layer, norm in reversed(layers):
        if not math.isfinite(norm):
            yield (
                "non-finite",
                f"Going backward, gradients first turn non-finite at layer '{layer}'.",
            )
            return
    strongest, largest = "", 0.0
    for layer, norm in reversed(layers):
        if norm < VANISHING_RATIO * largest:
            yield (
                "vanishing",
                (
                    f"Going backward, gradients vanish at layer '{layer}': the norm is {norm:.1e}, "
                    f"against {largest:.1e} at '{strongest}'."
                ),
            )
            return
        if norm > largest:
            strongest, largest = layer, norm
    if layers and not largest:
        yield "vanishing", f"Every gradient is zero, from layer '{layers[-1][0]}' backward."
