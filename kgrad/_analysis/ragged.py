"""Whether ragged data may be padded with zeros."""

from collections.abc import Iterator, Mapping

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.draws import draws
from kgrad._analysis.probes import attempt
from kgrad._backend import native
from kgrad._core.state import isolated
from kgrad._core.types import Data, Structure
from kgrad._data.arrays import as_arrays
from kgrad._data.rows import slice_rows
from kgrad._data.sparse import is_ragged


def rows_unless_padded(model: keras.Layer, x: Data) -> Iterator[Structure] | None:
    """`x` one row at a time, if it is ragged and padding would change what the model gives.

    Most layers take no ragged tensor, and for those `predict` pads too.
    """
    if not isinstance(x, Mapping | list | tuple) and not is_ragged(x):
        return None
    ragged = [leaf for leaf in tree.flatten(x) if is_ragged(leaf)]
    if not ragged or not ops.is_tensor(ragged[0]):
        return None
    lengths = native.to_numpy(ragged[0].row_lengths())
    shortest = int(np.argmin(np.where(lengths > 0, lengths, lengths.max())))
    padded = slice_rows(as_arrays(model, x, lazy=True), shortest, shortest + 1)

    def outputs(row: Structure) -> list[np.ndarray]:
        with isolated(next(draws(model.variables, padded)).weights):
            return tree.flatten(as_arrays(None, model(row, training=False)))

    unpadded = attempt(lambda: outputs(slice_rows(x, shortest, shortest + 1)))
    if unpadded is None or all(map(np.array_equal, unpadded, outputs(padded))):
        return None
    return ((slice_rows(x, row, row + 1),) for row in range(len(lengths)))
