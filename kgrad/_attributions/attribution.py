"""The result of an attribution method."""

import functools
import importlib.util
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from keras import layers, tree

from kgrad._analysis.cache import remembered
from kgrad._attributions.text import TokenLog, next_tokens
from kgrad._core.structures import describe, leaf_names, present_leaves
from kgrad._core.types import Structure
from kgrad._data.prompts import Prompted
from kgrad._display import pictures, plots
from kgrad._display.coloured_text import coloured_text
from kgrad._display.plots import Axes
from kgrad._display.tables import printable
from kgrad._engine.query import Query
from kgrad._structure.layer_tree import all_layers

_SHOWN_PICTURES, _SHOWN_TEXTS = 4, 20


class Attribution:
    """What each input contributed, for each row. A notebook shows it as coloured text or a picture.

    Attributes:
        values: NumPy arrays in the structure of the inputs, or of what `wrt` names.
        delta: From `integrated_gradients`, each row's completeness error: the sum of its values
            minus the change of the target from the baseline. Otherwise `None`.
        steps: From `integrated_gradients`, the points used for each row. Otherwise `None`.
        next_tokens: For a causal language model, the token that is explained in each row.
            Otherwise `None`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> kgrad.integrated_gradients(model, [[1.0, 2.0]], target="sum")
        <Attribution by integrated gradient: <tensor (1, 2)>>
    """

    def __init__(
        self,
        values: Structure,
        query: Query,
        method: str,
        *,
        delta: np.ndarray | None = None,
        steps: np.ndarray | None = None,
        is_map: bool = False,
        classes: np.ndarray | None = None,
        source: int | None = None,
        log: TokenLog | None = None,
    ) -> None:
        self.values, self.delta, self.steps = values, delta, steps
        self._method, self._is_map, self._classes = method, is_map, classes
        self._log, self.next_tokens = log, next_tokens(query.model, classes)
        self._is_prompt = isinstance(query.model, Prompted)
        self._leaves = [] if is_map else _leaves_of(query)
        self._channel_axis = max(
            query.shapes.point_specs, key=lambda spec: len(spec.shape)
        ).channel_axis
        # A stream is not kept, so its pictures have no image beside them.
        inputs = [] if query.source.is_stream else tree.flatten(query.source.first)
        self._inputs = inputs if source is None else inputs[source : source + 1]
        self._columns = (
            query.source.labels.names
            if query.function.wrt is None and not tree.is_nested(values)
            else None
        )

    @functools.cached_property
    def scores(self) -> Structure:
        """`values` summed over channels or embedding: one number per pixel, token or feature."""
        if self._is_map:
            return self.values
        summed = [
            self._score(values, leaf)
            for values, leaf in zip(tree.flatten(self.values), self._leaves)
        ]
        return tree.pack_sequence_as(self.values, summed)

    @functools.cached_property
    def tokens(self) -> list[list[str]] | None:
        """For each row, the tokens that `scores` belongs to; `None` if there is no tokenizer."""
        return None if self._log is None else self._log.tokens()

    def plot(
        self,
        row: int = 0,
        *,
        ax: Axes | None = None,
        top: int = 20,
        labels: Sequence[str] | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
    ) -> Axes:
        """Draw one row, and return the matplotlib axes.

        Features and tokens get ranked bars. An image gets a heat map, beside it or for Grad-CAM
        over it; a volume or a video shows its middle slice.

        Args:
            row: Which row.
            ax: Where to draw; a new figure by default.
            top: The most bars.
            labels: A name for each feature or token of the row.
            class_names: For the title, which names the class that is explained.
        """
        present = present_leaves(self.values)
        if not -len(present[0]) <= row < len(present[0]):
            raise ValueError(f"`row` must be 0 to {len(present[0]) - 1}. Received: row={row}")
        if self._is_picture() and labels is None:
            ax = self._draw_map(row, ax)
        else:
            names, scores = self._named_scores(row, labels)
            ax = plots.ranked_bars(
                list(map(printable, names)), scores, scores, (self._method,) * 2, top, ax
            )
            ax.set_ylabel("token" if self._is_text() else "feature")
        ax.set_title(printable(self._title(row, class_names)), parse_math=False)
        return ax

    def __repr__(self) -> str:
        return f"<Attribution by {self._method}: {describe(self.values)}>"

    def _repr_html_(self) -> str | None:
        rows = len(next(leaf for leaf in tree.flatten(self.values) if leaf is not None))
        if self._is_picture():
            if importlib.util.find_spec("matplotlib") is None:
                # With `None`, a notebook falls back on the `repr`.
                return None
            shown = [
                pictures.as_html(functools.partial(self.plot, row))
                for row in range(min(rows, _SHOWN_PICTURES))
            ]
        else:
            shown = [
                coloured_text(self._title(row), *self._named_scores(row))
                for row in range(min(rows, _SHOWN_TEXTS))
            ]
        rest = f"<p>({rows - len(shown)} more)</p>" * (rows > len(shown))
        return f"<div>{''.join(shown)}{rest}</div>"

    def _score(self, values: np.ndarray | None, leaf: "_Leaf") -> np.ndarray | None:
        if values is None or (values.ndim < 3 + leaf.is_grey and not leaf.is_embedding):
            return values
        return values.sum(axis=1 if self._channel_axis == 0 and not leaf.is_embedding else -1)

    def _is_text(self) -> bool:
        shapes = [leaf.shape for leaf in tree.flatten(self.scores) if leaf is not None]
        spelt = self.tokens is not None and [len(shape) for shape in shapes] == [2]
        longest = max(map(len, self.tokens or [[]]))
        return spelt and (shapes[0][1] == longest or (self._is_prompt and shapes[0][1] > longest))

    def _is_picture(self) -> bool:
        if self._is_map:
            return not self._is_text()
        pairs = zip(tree.flatten(self.values), self._leaves)
        return any(values is not None and values.ndim > 2 + leaf.is_inner for values, leaf in pairs)

    def _title(self, row: int, class_names: Sequence[str] | Mapping[int, str] | None = None) -> str:
        number = -1 if self._classes is None else int(self._classes[row])
        if number < 0:
            return ""
        if class_names is None and self.next_tokens:
            return f"next token: {_word(self.next_tokens[row])}"
        if class_names is None:
            return f"class {number}"
        try:
            return f"{class_names[number]} (class {number})"
        except LookupError:
            raise ValueError(
                f"`class_names` must name class {number}. Received {len(class_names)} names."
            ) from None

    def _named_scores(
        self, row: int, labels: Sequence[str] | None = None
    ) -> tuple[list[str], np.ndarray]:
        parts = [leaf[row].ravel() for leaf in tree.flatten(self.scores) if leaf is not None]
        scores = np.concatenate(parts)
        if labels is not None:
            # Labels may stop where the padding begins.
            if isinstance(labels, str) or len(labels) > len(scores) or scores[len(labels) :].any():
                raise ValueError(
                    f"`labels` must list a name for each of the {len(scores)} scores. Received: "
                    f"labels={labels!r:.200}"
                )
            return list(map(str, labels)), scores[: len(labels)]
        if self._is_text() and self.tokens:
            words = self.tokens[row]
            # Padding is taken to be a run of one token at the end, whose attribution is zero.
            end = len(words)
            while end > 1 and words[end - 1] == words[-1] and not scores[end - 1]:
                end -= 1
            end += end == len(words) - 1 and "pad" not in words[-1].lower() and words[-1] != ""
            return list(map(_word, words[:end])), scores[:end]
        if self._columns is not None and len(self._columns) == len(scores):
            return self._columns, scores
        leaves = [
            leaf
            for leaf, values in zip(self._leaves, tree.flatten(self.values))
            if values is not None
        ]
        return [
            name
            for leaf, part in zip(leaves, parts)
            for name in leaf.entries(len(part), len(parts) == 1)
        ], scores

    def _draw_map(self, row: int, ax: Axes | None) -> Axes:
        values = max((leaf for leaf in tree.flatten(self.values) if leaf is not None), key=np.ndim)[
            row
        ]
        if not self._is_map and values.ndim > 2:
            values = self._channels_last(values).sum(axis=-1)
        image = self._image(row, values.shape)
        while values.ndim > 2:
            middle = len(values) // 2
            values, image = values[middle], None if image is None else image[middle]
        return pictures.heat_map(np.atleast_2d(values), image, self._method, not self._is_map, ax)

    def _image(self, row: int, shape: tuple[int, ...]) -> np.ndarray | None:
        for leaf in self._inputs:
            if leaf is not None and leaf.dtype.kind in "biuf" and len(shape) > 1:
                image = leaf[row] if leaf.ndim == len(shape) + 1 else self._channels_last(leaf[row])
                if image.shape[: len(shape)] == shape:
                    return image
        return None

    def _channels_last(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, 0, -1) if array.ndim > 2 and self._channel_axis == 0 else array


def _word(token: str) -> str:
    """Without the mark that a tokenizer puts at the start of a word."""
    return token.strip("Ġ▁") or token


class _Leaf(NamedTuple):
    name: str
    is_inner: bool = False
    is_embedding: bool = False
    #: Whether rows of rank two are images without a channel axis.
    is_grey: bool = False

    def entries(self, count: int, alone: bool) -> list[str]:
        if self.is_embedding and alone and count > 1:
            return [f"position {at}" for at in range(count)]
        return [self.name] if count == 1 else [f"{self.name}[{at}]" for at in range(count)]


@remembered
def _leaves_of(query: Query) -> list[_Leaf]:
    point, function, first = query.shapes.point, query.function, query.source.first
    sites = function.sites(first)
    if not sites:
        is_grey = not tree.is_nested(point) and any(
            isinstance(each, layers.Conv2D) for each in all_layers(query.model)
        )
        return [
            _Leaf(name, is_grey=is_grey)
            for name in (function.point_names(first) if tree.is_nested(point) else ["x"])
        ]
    parts = [point] if isinstance(function.wrt, str) else [point[site.path] for site in sites]
    return [
        _Leaf(
            name,
            site.layer is not None,
            site.layer is not None and isinstance(site.layer, layers.Embedding),
        )
        for site, part in zip(sites, parts)
        for name in leaf_names(part, site.path)
    ]
