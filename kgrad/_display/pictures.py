"""Heat maps of images."""

import base64
import io
from collections.abc import Callable

import numpy as np

from kgrad._display.plots import SIGNED, Axes, new_axes, pyplot

# A few pixels are always far above the rest, and would leave all others pale.
_PERCENTILE = 99


def heat_map(
    values: np.ndarray, image: np.ndarray | None, label: str, signed: bool, ax: Axes | None
) -> Axes:
    """`values` is `(height, width)`; `image` is the same, with or without channels last.

    Signed values are fine-grained, and go beside the image. Others go over it.
    """
    height, width = values.shape
    beside = image is not None and signed
    plt, ax = new_axes(ax, (8 if beside else 4.8, 3.8))
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    limit = float(np.percentile(sizes, _PERCENTILE, method="higher")) if sizes.size else 1.0
    left, opacity = -0.5 - 1.04 * width * beside, None
    if image is not None:
        ax.imshow(_colours(image), cmap="gray", extent=(left, left + width, height - 0.5, -0.5))
        opacity = None if beside else 0.75 * np.clip(np.nan_to_num(values) / limit, 0, 1)
    colours = {"cmap": SIGNED if signed else "inferno", "vmin": -limit * signed, "vmax": limit}
    aspect = "equal" if min(values.shape) * 8 > max(values.shape) else "auto"
    drawn = ax.imshow(values, alpha=opacity, aspect=aspect, **colours)
    ax.set(xlabel="column", ylabel="row")
    for axis, length in ((ax.xaxis, width), (ax.yaxis, height)):
        ticks = plt.MaxNLocator(4, integer=True, min_n_ticks=1).tick_values(0, length - 1)
        axis.set_ticks(ticks[(ticks >= 0) & (ticks < length)])
    ax.set(xlim=(left, width - 0.5), ylim=(height - 0.5, -0.5))
    scale = plt.cm.ScalarMappable(drawn.norm, drawn.cmap)
    ax.figure.colorbar(scale, ax=ax, label=label, shrink=0.8, extend="both" if signed else "max")
    return ax


def as_html(draw: Callable[[], Axes]) -> str:
    """The figure of the axes that `draw` makes, as an image tag. It is closed afterwards."""
    figure, file = draw().figure, io.BytesIO()
    figure.savefig(file, format="png", dpi=80)
    pyplot().close(figure)
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="attribution" src="data:image/png;base64,{data}">'


def _colours(image: np.ndarray) -> np.ndarray:
    """The image scaled for display. It keeps its colours if it has three channels."""
    image = np.nan_to_num(image.astype("float32"))
    if image.ndim == 3 and image.shape[-1] != 3:
        image = image.mean(axis=-1)
    low, high = image.min(), image.max()
    if low >= 0 and high <= 255:
        return image / (255 if high > 1 else 1)
    return (image - low) / ((high - low) or 1)
