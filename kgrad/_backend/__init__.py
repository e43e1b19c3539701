"""The few primitives that differ between frameworks.

`native`, `steps` and `devices` are those of the active one.
"""

import importlib

import keras

from kgrad._backend.hardware import Devices
from kgrad._backend.interface import Backend, Tensor
from kgrad._backend.stepping import Stepping

__all__ = ["NAME", "Tensor", "devices", "native", "steps"]

NAME: str = keras.config.backend()
if NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "kgrad needs a Keras back end with automatic differentiation. Set KERAS_BACKEND to "
        f"'tensorflow', 'jax' or 'torch'. Received: {NAME!r}"
    )

native: Backend = importlib.import_module(f"kgrad._backend.{NAME}.backend").BACKEND
steps: Stepping = importlib.import_module(f"kgrad._backend.{NAME}.stepping").STEPPING
devices: Devices = importlib.import_module(f"kgrad._backend.{NAME}.hardware").DEVICES
