"""Names for the values that recur. Frameworks share no tensor type, so some of them are `Any`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from kgrad._backend import Tensor

#: A tensor or an array, or lists, tuples and dicts of them.
Structure: TypeAlias = Any
#: Whatever `model.predict` takes.
Data: TypeAlias = Any
#: A function of one structure of tensors. A layer or a model is one.
TensorFunction: TypeAlias = Callable[[Structure], Structure]
#: What `target=` takes.
TargetLike: TypeAlias = int | str | Sequence[int] | np.ndarray | Callable[[Tensor], Tensor] | None
#: What `wrt=` takes.
Wrt: TypeAlias = str | Sequence[str] | None
#: A loss as `compile` takes it: a name, a function or a `keras.Loss`, or a structure of them.
LossLike: TypeAlias = Any
#: A gradient rule: upstreams in, gradients out.
Rule: TypeAlias = Callable[..., Structure]
#: A static shape. A size that is not known is `None`, or on JAX a symbol.
Shape: TypeAlias = tuple[Any, ...]
Config: TypeAlias = dict[str, Any]
Logs: TypeAlias = dict[str, float] | None
