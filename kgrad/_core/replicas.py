"""A batch that several devices share."""

from typing import Any

from keras import ops

from kgrad._backend import Tensor, steps


def unless_empty(value: Tensor, rows: Any) -> Tensor:
    """Zero on a replica that got no row of a short batch, where a mean is NaN."""
    return value if steps.replicas() == 1 else ops.where(rows > 0, value, ops.zeros_like(value))
