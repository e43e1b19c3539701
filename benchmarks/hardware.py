"""The accelerator that Keras computes on: its name, its memory, and waiting for it."""

import keras

BACKEND = keras.config.backend()


class _Torch:
    def __init__(self):
        import torch

        self._cuda = torch.cuda
        self.name = torch.cuda.get_device_name() if keras.ops.zeros(()).is_cuda else None

    def synchronize(self):
        self._cuda.synchronize()

    def start(self):
        self._cuda.reset_peak_memory_stats()
        return self._cuda.memory_allocated()

    def peak(self):
        return self._cuda.max_memory_allocated()


class _Jax:
    def __init__(self):
        import jax

        self._jax, self._device = jax, jax.local_devices()[0]
        self.name = None if self._device.platform == "cpu" else self._device.device_kind

    def synchronize(self):
        self._jax.block_until_ready(self._jax.live_arrays())

    def start(self):
        """JAX cannot reset its peak, so only the largest work of a process shows."""
        return self._device.memory_stats()["bytes_in_use"]

    def peak(self):
        return self._device.memory_stats()["peak_bytes_in_use"]


class _TensorFlow:
    def __init__(self):
        import tensorflow as tf

        self._config, gpus = tf.config.experimental, tf.config.get_visible_devices("GPU")
        self.synchronize = tf.test.experimental.sync_devices
        self.name = self._config.get_device_details(gpus[0])["device_name"] if gpus else None

    def start(self):
        self._config.reset_memory_stats("GPU:0")
        return self._config.get_memory_info("GPU:0")["current"]

    def peak(self):
        return self._config.get_memory_info("GPU:0")["peak"]


_found = {"torch": _Torch, "jax": _Jax, "tensorflow": _TensorFlow}[BACKEND]()
#: `None` on a CPU.
ACCELERATOR = _found if _found.name else None
