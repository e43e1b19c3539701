"""Which outputs are a classifier's."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, ending, mlp, mlp_derivatives

X = normal(11, 3)


@pytest.mark.parametrize("kind", ["dense", "layer", "activation", "operation", "nested", "hidden"])
def test_a_softmax_gives_the_predicted_class(kind):
    net = mlp(3, 4, head="softmax" if kind in ("dense", "nested") else None)
    model = {
        "dense": lambda: net,
        "layer": lambda: ending(net, layers.Softmax()),
        "activation": lambda: ending(net, layers.Activation("softmax")),
        "operation": lambda: ending(net, ops.softmax),
        "nested": lambda: Subclassed(net),
        "hidden": lambda: Subclassed(net, ops.softmax),
    }[kind]()
    p, jacobian, every = model.predict(X, verbose=0), mlp_derivatives(net, X)[0], np.arange(11)
    best = jacobian[every, p.argmax(1)]
    expected = p.max(1)[:, None] * (best - np.einsum("nk,nki->ni", p, jacobian))
    close(kgrad.gradient(model, X), expected)
    with pytest.raises(ValueError, match="always sum to 1"):
        kgrad.gradient(model, X, target="sum")
    if kind == "hidden":
        with pytest.raises(ValueError, match="straight from a softmax"):
            kgrad.gradient(model, X, logits=True)
    else:
        net.layers[-1].kernel.assign(net.layers[-1].kernel * 1000)  # Saturated.
        best = mlp_derivatives(net, X)[0][every, model.predict(X, verbose=0).argmax(1)]
        close(kgrad.gradient(model, X, logits=True), best, atol=1e-3)


def test_outputs_that_sum_to_one_by_chance_are_no_softmax():
    identity = keras.Sequential([keras.Input((2,)), layers.Identity()])
    close(kgrad.gradient(identity, [[0.25, 0.75]]), np.ones((1, 2)))
