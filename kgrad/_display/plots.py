"""Pictures. matplotlib is optional, so it is imported on first use."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

#: `matplotlib.axes.Axes`, which cannot be named without importing matplotlib.
Axes: TypeAlias = Any

_SIGNED, _UNSIGNED = "RdBu_r", "viridis"


def heat_map(
    values: np.ndarray, image: np.ndarray | None, label: str, signed: bool, ax: Axes | None
) -> Axes:
    """`values` is `(height, width)`; `image` is the same, with or without channels last."""
    plt, ax = _axes(ax, (4.5, 3.8))
    limit = _limit(values)
    opacity = None
    if image is not None and image.shape[:2] == values.shape:
        grey = image if image.ndim == 2 else image.mean(axis=-1)
        # Light, so that the colours stay readable on top of it.
        ax.imshow(grey, cmap="gray_r", vmin=grey.min(), vmax=2.2 * grey.max() - 1.2 * grey.min())
        opacity = np.clip(np.nan_to_num(np.abs(values)) / limit, 0, 1) ** 0.5 * 0.9
    colours = {"cmap": _SIGNED if signed else "Reds", "vmin": -limit * signed, "vmax": limit}
    aspect = "equal" if min(values.shape) * 8 > max(values.shape) else "auto"
    drawn = ax.imshow(values, alpha=opacity, aspect=aspect, **colours)
    ax.set(xlabel="column", ylabel="row")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(plt.MaxNLocator(5, integer=True, min_n_ticks=1))
    ax.figure.colorbar(drawn, ax=ax, label=label, shrink=0.8)
    return ax


def ranked_bars(
    names: Sequence[str],
    lengths: np.ndarray,
    shades: np.ndarray,
    labels: tuple[str, str],
    top: int,
    ax: Axes | None,
) -> Axes:
    """The `top` longest bars, coloured by the signed `shades`. `labels` names those two."""
    order = np.argsort(-np.abs(lengths), kind="stable")[:top][::-1]
    plt, ax = _axes(ax, (6.5, 1.2 + 0.3 * len(order)))
    limit = _limit(shades[order])
    colours = plt.cm.ScalarMappable(plt.Normalize(-limit, limit), _SIGNED)
    rows = range(len(order))
    ax.barh(rows, lengths[order], color=colours.to_rgba(shades[order]), edgecolor="0.4", lw=0.5)
    ax.set_yticks(rows, [names[position] for position in order], parse_math=False)
    ax.set(xlabel=labels[0], ylabel="feature")
    if (lengths < 0).any():
        ax.set_xlim(-1.05 * _limit(lengths), 1.05 * _limit(lengths))
        ax.axvline(0, color="0.4", lw=0.8)
    ax.figure.colorbar(colours, ax=ax, label=labels[1])
    return ax


def norms_by_epoch(history: dict[int, dict[str, float]], ax: Axes | None) -> Axes:
    epochs, layers = list(history), list(next(iter(history.values())))
    plt, ax = _axes(ax, (7, 1.6 + 0.25 * len(layers)))
    norms = np.array([[history[epoch][layer] for epoch in epochs] for layer in layers])
    shown = np.ma.masked_where(~(np.isfinite(norms) & (norms > 0)), norms)
    low, high = (shown.min(), shown.max()) if shown.count() else (1.0, 1.0)
    scale = plt.matplotlib.colors.LogNorm(low, high if high > low else 10 * low)
    colours = plt.get_cmap(_UNSIGNED).with_extremes(bad="0.85")
    drawn = ax.imshow(shown, norm=scale, cmap=colours, aspect="auto")
    ticks = range(0, len(epochs), -(-len(epochs) // 10))
    ax.set_xticks(ticks, [epochs[tick] + 1 for tick in ticks])
    ax.set_yticks(range(len(layers)), layers, parse_math=False)
    ax.set(xlabel="epoch", ylabel="layer, input to output")
    grey = " (grey: zero or not finite)" * bool(np.ma.is_masked(shown))
    ax.figure.colorbar(drawn, ax=ax, label=f"gradient norm{grey}")
    return ax


def _limit(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def _axes(ax: Axes | None, size: tuple[float, float]) -> tuple[Any, Any]:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plotting needs matplotlib, from kgrad's `plot` extra. Install it with "
            "`pip install matplotlib`."
        ) from error
    return plt, plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
