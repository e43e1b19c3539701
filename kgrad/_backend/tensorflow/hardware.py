"""TensorFlow's devices. In the scope of a `MirroredStrategy`, each one gets batches of its own."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kgrad._backend.hardware import Devices
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced
from kgrad._backend.tensorflow import internals


class TensorFlowDevices(Devices):
    errors = (MemoryError, tf.errors.ResourceExhaustedError)

    def free_memory(self) -> int | None:
        if not tf.config.list_logical_devices("GPU"):
            return None
        return _memory_limit() - tf.config.experimental.get_memory_info("GPU:0")["current"]

    def is_out_of_memory(self, error: Exception) -> bool:
        is_ours = isinstance(error, tf.errors.ResourceExhaustedError)
        return is_ours or super().is_out_of_memory(error)

    def count(self) -> int:
        return len(_mirrors()) or 1

    @contextlib.contextmanager
    def placing(self, number: int) -> Iterator[None]:
        mirrors = _mirrors()
        place = tf.device(mirrors[number % len(mirrors)]) if mirrors else contextlib.nullcontext()
        with place, replaced(internals.flags, "mirror", number % (len(mirrors) or 1)):
            yield


def has_accelerator() -> bool:
    return any(each.device_type != "CPU" for each in tf.config.get_visible_devices())


def _mirrors() -> tuple[str, ...]:
    strategy = tf.distribute.get_strategy()
    is_mirrored = isinstance(strategy, tf.distribute.MirroredStrategy)
    if not (is_mirrored and tf.distribute.in_cross_replica_context()):
        return ()
    return strategy.extended.worker_devices


@functools.cache
def _memory_limit() -> int:
    module, purpose = "tensorflow.python.client.device_lib", "choose a `batch_size` for a GPU"
    found: Any = private(module, "list_local_devices", purpose)()
    return next(each.memory_limit for each in found if each.device_type == "GPU")


DEVICES = TensorFlowDevices()
