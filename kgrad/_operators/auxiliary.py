"""What a differentiated function returns beside its value."""

from collections.abc import Callable
from typing import Any

from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.structures import describe, replace_leaves


def split_aux(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(
            "With `has_aux=True`, `f` must return a pair `(value, anything_else)`. "
            f"It returned {describe(result)}."
        )
    return result[0], result[1]


class Carrier:
    """Takes any structure out of a pass. JAX lets only tensors out, and those without masks."""

    def tensors_of(self, aux: Any) -> tuple[list[Tensor], list[Tensor | None]]:
        """Inside the pass: its tensors and their masks."""
        leaves, self._aux = tree.flatten(aux), aux
        self._positions = [at for at, leaf in enumerate(leaves) if ops.is_tensor(leaf)]
        tensors = [leaves[at] for at in self._positions]
        return tensors, list(map(get_mask, tensors))

    def rebuilt(self, carried: Any, edit: Callable[[Tensor], Tensor] = lambda x: x) -> Any:
        """After the pass: the structure, with what has become of those."""
        tensors = list(map(with_mask, map(edit, carried[0]), carried[1]))
        return replace_leaves(self._aux, self._positions, tensors) if tensors else self._aux
