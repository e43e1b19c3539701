"""`wrt` as the name of a layer."""

import threading

import keras
import numpy as np
import pytest
from keras import layers

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, ending

X = normal(11, 3)


@pytest.mark.parametrize("built", ["add", "nested", "subclassed", "regularized"])
def test_an_inner_layer_however_the_model_was_built(built):
    hidden, head = layers.Dense(5, "tanh", name="hidden"), layers.Dense(2, "sigmoid")
    model = keras.Sequential(name="backbone")
    model.add(hidden)
    model.add(head)
    model.build((None, 3))
    if built != "add":
        model = {
            "nested": lambda m: ending(m, layers.Identity()),
            "subclassed": Subclassed,
            "regularized": lambda m: kgrad.Regularized(m, []),
        }[built](model)
    h, tangent = hidden(X), normal(11, 5)
    for name in ("hidden", "backbone/hidden"):
        close(kgrad.gradient(model, X, wrt=name), native_gradient(head, h))
    close(kgrad.jvp(model, X, tangent, wrt="hidden", logits=True), tangent @ head.kernel.numpy())
    assert "call" not in vars(hidden) and head.activation is keras.activations.sigmoid


def test_inner_layers_that_cannot_be_used_are_explained():
    class Tangle(keras.Model):
        def __init__(self):
            super().__init__()
            self.twice, self.never = layers.Dense(3, name="twice"), layers.ReLU(name="never")
            self.left = keras.Sequential([layers.Dense(3, name="block")], name="left")
            self.right = keras.Sequential([layers.Dense(3, name="block")], name="right")
            self.steps = layers.TimeDistributed(layers.Dense(1, name="each"), name="steps")

        def call(self, x):
            return self.steps(self.right(self.left(self.twice(self.twice(x))))[..., None])

    model = Tangle()
    model(X)
    for name, message in {
        "twice": "runs several times",
        "never": "never runs",
        "block": r"\['left/block', 'right/block'\]",
        "each": "several times inside 'steps'",
        "twise": r"Did you mean .*'twice'",
    }.items():
        with pytest.raises(ValueError, match=message):
            kgrad.gradient(model, X, wrt=name)
    assert not any("call" in vars(layer) for layer in model.layers)
    slope = model.right.layers[0].kernel.numpy().sum(1) * model.steps.layer.kernel.numpy().item()
    close(kgrad.gradient(model, X, wrt="left/block"), np.tile(slope, (11, 1)))


def test_another_thread_sees_the_model_untouched():
    outputs, expected = [], []

    class Pause(keras.Layer):
        def call(self, inputs):
            if expected and threading.current_thread() is threading.main_thread():
                thread = threading.Thread(target=lambda: outputs.append(model(X)))
                thread.start()
                thread.join()
            return inputs

    model = keras.Sequential(
        [keras.Input((3,)), Pause(), layers.Dense(4, name="inner"), layers.Dense(2, "softmax")]
    )
    expected.append(model(X))
    close(
        kgrad.gradient(model, 2 * X, wrt="inner", target=0, logits=True),
        np.tile(model.layers[-1].kernel.numpy()[:, 0], (11, 1)),
    )
    assert outputs
    close(outputs, expected * len(outputs))
