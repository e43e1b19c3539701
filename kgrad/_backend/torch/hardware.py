"""The device on which Keras makes torch's tensors."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import torch

from kgrad._backend.hardware import Devices
from kgrad._backend.interface import Tensor


class TorchDevices(Devices):
    cache_budget = 6 * 2**20

    def free_memory(self) -> int | None:
        device = keras.ops.zeros(()).device
        if device.type == "mps":
            return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        if device.type not in ("cuda", "xpu"):
            return None
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached

    def start_copy(
        self, tensor: Tensor, to_numpy: Callable[[Tensor], np.ndarray]
    ) -> Callable[[], np.ndarray]:
        if not getattr(tensor, "is_cuda", False):
            return super().start_copy(tensor, to_numpy)
        stream = _copying_stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            on_host = tensor.detach().to("cpu", non_blocking=True)
        tensor.record_stream(stream)  # Its memory must not be reused before the copy ends.
        copied = stream.record_event()

        def finish() -> np.ndarray:
            copied.synchronize()
            return to_numpy(on_host)

        return finish


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


DEVICES = TorchDevices()
