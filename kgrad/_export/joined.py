"""All the endpoints of an export as one function, with a name for each input and output."""

from collections.abc import Sequence

import numpy as np
from keras import tree

from kgrad._backend import Tensor
from kgrad._core.types import Structure
from kgrad._export.endpoints import Endpoint
from kgrad._export.signature import examples_of
from kgrad._operators.table import OPERATORS


class JoinedEndpoints:
    """A function from a flat list of tensors to another."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._endpoints, signature = endpoints, endpoints[0].specs[0]
        self._arguments = [signature, *(each.specs[1:] for each in endpoints)]
        self.specs = tree.flatten(self._arguments)
        self.input_names = [
            "__".join(map(str, path)) if isinstance(signature, dict) else spec.name or "input"
            for path, spec in tree.flatten_with_path(signature)
        ]
        for each in endpoints:
            for direction in each.specs[1:]:
                self.input_names += _named(str(OPERATORS[each.name].direction), direction)[0]
        #: Known once the function has been called.
        self.output_names: list[str] = []
        #: How many of the inputs are the model's own. The others are directions.
        self.input_count = len(tree.flatten(signature))

    def plain_rows(self, rows: int) -> list[np.ndarray]:
        return examples_of(self.specs, 0, rows)

    def directions_for(self, x: list[np.ndarray]) -> list[np.ndarray]:
        return examples_of(self.specs[self.input_count :], 0, len(x[0]))

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        x, *directions = tree.pack_sequence_as(self._arguments, list(tensors))
        results = [
            _named("value" if each.name == "serve" else each.name, each.function(x, *direction))
            for each, direction in zip(self._endpoints, directions)
        ]
        self.output_names = [name for names, _ in results for name in names]
        return [tensor for _, leaves in results for tensor in leaves]


def _named(root: str, structure: Structure) -> tuple[list[str], list[Tensor]]:
    pairs = [pair for pair in tree.flatten_with_path(structure) if pair[1] is not None]
    return ["__".join(map(str, (root, *path))) for path, _ in pairs], [leaf for _, leaf in pairs]
