"""The result of an attribution method."""

import keras
import numpy as np
from keras import tree

from kgrad._core.structures import describe
from kgrad._core.types import Structure
from kgrad._display import plots
from kgrad._display.plots import Axes
from kgrad._engine.features import feature_names
from kgrad._engine.query import Query


class Attribution:
    """What each input contributed, for each row.

    Attributes:
        values: NumPy arrays in the structure of the inputs, or of what `wrt` names.
        delta: From `integrated_gradients`, each row's completeness error: the sum of its values
            minus the change of the target from the baseline. Otherwise `None`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> kgrad.integrated_gradients(model, [[1.0, 2.0]])
        <Attribution by integrated gradient: <tensor (1, 2)>>
    """

    def __init__(
        self,
        values: Structure,
        query: Query,
        method: str,
        *,
        delta: np.ndarray | None = None,
        is_map: bool = False,
    ) -> None:
        self.values, self.delta = values, delta
        self._method, self._is_map = method, is_map
        first = query.source.first
        self._inner = not is_map and query.function.inner_layer(first) is not None
        # A stream is not kept, so its pictures have no image beneath them.
        self._x = None if query.source.is_stream else first
        specs = tree.flatten(query.survey.point)
        tabular = not is_map and all(spec is None or len(spec.shape) <= 1 for spec in specs)
        self._names = feature_names(query) if tabular else None

    def __repr__(self) -> str:
        return f"<Attribution by {self._method}: {describe(self.values)}>"

    def plot(self, row: int = 0, *, ax: Axes | None = None, top: int = 20) -> Axes:
        """Draw one row, and return the matplotlib axes.

        Features get ranked bars, the `top` longest, and so do the positions of an embedded text.
        Images get a heat map, with channels summed; a volume shows its middle slice.
        """
        leaves = tree.flatten(self.values)
        present = [leaf for leaf in leaves if leaf is not None]
        if not -len(present[0]) <= row < len(present[0]):
            raise ValueError(f"`row` must be 0 to {len(present[0]) - 1}. Received: row={row}")
        if self._names is not None:
            names = [
                n for group, leaf in zip(self._names, leaves) if leaf is not None for n in group
            ]
            return self._bars(
                names, np.concatenate([leaf[row].ravel() for leaf in present]), top, ax
            )
        values = max(present, key=np.ndim)[row]
        if self._inner and values.ndim == 2:
            return self._bars(
                [f"position {i}" for i in range(len(values))], values.sum(-1), top, ax
            )
        if not self._is_map and values.ndim > 2:
            values = _channels_last(values).sum(axis=-1)
        image = self._image(row, values.shape)
        while values.ndim > 2:
            values, image = (
                values[len(values) // 2],
                None if image is None else image[len(image) // 2],
            )
        return plots.heat_map(np.atleast_2d(values), image, self._method, not self._is_map, ax)

    def _bars(self, names: list[str], values: np.ndarray, top: int, ax: Axes | None) -> Axes:
        return plots.ranked_bars(names, values, values, (self._method, self._method), top, ax)

    def _image(self, row: int, shape: tuple[int, ...]) -> np.ndarray | None:
        for leaf in tree.flatten(self._x):
            if leaf is not None and leaf.dtype.kind in "biuf" and len(shape) > 1:
                image = leaf[row] if leaf.ndim == len(shape) + 1 else _channels_last(leaf[row])
                if image.shape[: len(shape)] == shape:
                    return image.astype("float32")
        return None


def _channels_last(array: np.ndarray) -> np.ndarray:
    if array.ndim < 3:
        return array
    first, last = array.shape[0], array.shape[-1]
    # Colour channels are few, which tells more than the global setting does.
    leading = (
        first < last
        if min(first, last) <= 4
        else keras.config.image_data_format() == "channels_first"
    )
    return np.moveaxis(array, 0, -1) if leading else array
