"""kgrad in the ways in which Keras can be set up."""

import importlib.util

import keras
import pytest

from kgrad._backend.keras_internals import float64_advice
from tests.helpers.runtime import BACKEND, run_python

FIRST_QUERY = """
import os
os.environ["KERAS_NNX_ENABLED"] = "true"
import keras, numpy as np, kgrad
assert keras.config.is_nnx_enabled()
parts = [keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()]
model = keras.Sequential([keras.Input((2, 1)), *parts, keras.layers.Dense(1, None, False, "ones")])
print(kgrad.gradient(model, np.float32([[[3], [0]]])).ravel().tolist())
"""


@pytest.mark.skipif(BACKEND != "jax" or not importlib.util.find_spec("flax"), reason="needs Flax")
def test_a_first_query_in_nnx_mode():
    assert run_python(FIRST_QUERY).strip() == "[1.0, 0.0]"


def test_the_advice_on_float64_fits_this_keras(monkeypatch):
    assert float64_advice().startswith("call") == hasattr(keras.config, "set_x64_mode")
    monkeypatch.delattr(keras.config, "set_x64_mode", raising=False)
    assert "upgrade to Keras 3.16" in float64_advice()
