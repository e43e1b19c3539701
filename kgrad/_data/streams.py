"""Data sets and generators."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras import ops, tree

from kgrad._core.structures import is_list_of_numbers
from kgrad._core.types import Data, Structure
from kgrad._structure.inputs import declared_inputs

_INFINITE_CARDINALITY = -1


def is_stream(x: Data) -> bool:
    if isinstance(x, Mapping | list | tuple | str) or hasattr(x, "shape") or ops.is_tensor(x):
        return False
    return isinstance(x, keras.utils.PyDataset) or hasattr(x, "__iter__")


def elements(
    x: Data, steps: int | None, has_steps: bool = False
) -> tuple[Iterator[Any], int | None]:
    """The batches of a stream as it gives them, and their number if it is known."""
    iterator: Iterator[Any]
    if isinstance(x, keras.utils.PyDataset):
        count, endless = x.num_batches, x.num_batches is None
        iterator = map(x.__getitem__, itertools.count() if endless else range(count))
    elif hasattr(x, "as_numpy_iterator"):  # tf.data
        count, iterator = int(x.cardinality()), iter(x)
        endless, count = count == _INFINITE_CARDINALITY, count if count >= 0 else None
    else:
        count, iterator, endless = _length(x), iter(x), False
    if steps is None and endless:
        raise endless_error("never ends", has_steps)
    if steps is not None:
        iterator, count = itertools.islice(iterator, steps), min(steps, count or steps)
    return iterator, count


def endless_error(symptom: str, has_steps: bool) -> ValueError:
    """`has_steps` says whether the caller has an argument `steps` that counts batches."""
    remedy = "Say how many batches to read with `steps=`, or pass" if has_steps else "Pass"
    return ValueError(
        f"`x` {symptom}. {remedy} a part of it, such as `dataset.take(n)` or "
        "`itertools.islice(generator, n)`."
    )


def _length(x: Data) -> int | None:
    try:
        return len(x)
    except TypeError:
        return None


def unpacked(model: keras.Layer, stream: Data, element: Structure) -> tuple[Data, Data, Data]:
    """`(x, y, sample_weight)`. As in `predict`, a tuple holds them, and so may a list."""
    if isinstance(element, list) and not is_list_of_numbers(element):
        inputs = len(tree.flatten(declared_inputs(model)))
        is_inputs = len(element) == inputs > 1 and not tree.is_nested(element[0])
        packs = isinstance(stream, keras.utils.PyDataset) or declared_inputs(model) is not None
        if hasattr(stream, "collate_fn") or (packs and not is_inputs):  # torch's `DataLoader`
            element = tuple(element)
    return keras.utils.unpack_x_y_sample_weight(
        element if isinstance(element, tuple) else (element,)
    )


def has_targets(model: keras.Layer, stream: Data) -> tuple[Data, bool]:
    """Peek at a stream. Return one that still gives every batch, and whether it has targets."""
    first = list(elements(stream, 1)[0])
    whole = itertools.chain(first, stream) if isinstance(stream, Iterator) else stream
    return whole, bool(first) and unpacked(model, stream, first[0])[1] is not None
