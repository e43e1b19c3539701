"""Pictures. matplotlib is optional, so it is imported on first use."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from kgrad._settings.extras import require_extra

#: `matplotlib.axes.Axes`, which cannot be named without importing matplotlib.
Axes: TypeAlias = Any

SIGNED, _UNSIGNED = "RdBu_r", "viridis"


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
    plt, ax = new_axes(ax, (6.5, 1.2 + 0.3 * len(order)))
    limit = _limit(shades[order])
    colours = plt.cm.ScalarMappable(plt.Normalize(-limit, limit), SIGNED)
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
    plt, ax = new_axes(ax, (7, 1.6 + 0.25 * len(layers)))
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


def pyplot() -> Any:
    return require_extra("matplotlib.pyplot", "plot", "Plotting")


def new_axes(ax: Axes | None, size: tuple[float, float]) -> tuple[Any, Axes]:
    plt = pyplot()
    return plt, plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
