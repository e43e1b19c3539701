"""JAX's devices. Under `keras.distribution`, one program runs on the whole mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from kgrad._backend.hardware import Devices
from kgrad._backend.interface import Tensor
from kgrad._backend.keras_scopes import stored_value


class JaxDevices(Devices):
    cache_budget, shares_batches = 2**21, True

    def free_memory(self) -> int | None:
        device = jax.local_devices()[0]
        if device.platform == "cpu" or not (stats := device.memory_stats()):
            return None
        return stats["bytes_limit"] - stats["bytes_in_use"]

    def count(self) -> int:
        sharding = _row_sharding()
        return 1 if sharding is None else sharding.mesh.shape[sharding.spec[0]]

    def spread(self, arrays: Any, variables: Sequence[keras.Variable]) -> Any:
        if (sharding := _row_sharding()) is None:
            return arrays
        values = [value for value in map(stored_value, variables) if value is not None]
        # A model that was made for other devices cannot meet the rows on these.
        if any(x.committed and x.devices() != sharding.device_set for x in values):
            return arrays
        count = self.count()
        return jax.tree.map(lambda x: x if len(x) % count else jax.device_put(x, sharding), arrays)

    def placed_like(self, array: np.ndarray, variable: keras.Variable) -> Tensor:
        sharding = getattr(stored_value(variable), "sharding", None)
        if sharding is None or sharding.is_fully_replicated:
            return super().placed_like(array, variable)
        return jax.device_put(array.astype(variable.dtype), sharding)

    def start_copy(
        self, tensor: Tensor, to_numpy: Callable[[Tensor], np.ndarray]
    ) -> Callable[[], np.ndarray]:
        jax.copy_to_host_async(tensor)
        return super().start_copy(tensor, to_numpy)


def _row_sharding() -> Any:
    """How `fit` would lay the rows out. Among several processes, each has data of its own."""
    distribution = keras.distribution.distribution()
    if distribution is None or jax.process_count() > 1:
        return None
    return distribution.get_data_layout((None,)).backend_layout


DEVICES = JaxDevices()
