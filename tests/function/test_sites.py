"""Several `wrt`, and one call of a layer that runs several times."""

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_weight_gradients, sgd_step
from tests.helpers.data import normal
from tests.helpers.models import mlp, mlp_derivatives
from tests.helpers.runtime import MODES

X = normal(4, 3)


def siamese():
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    tower = layers.Dense(2, "tanh", name="tower")
    return (
        keras.Model([a, b], ops.sum(tower(a) * tower(b), axis=1)),
        tower,
        [X, normal(4, 3, seed=1)],
    )


def test_one_call_of_a_shared_layer():
    model, tower, x = siamese()
    first, second = to_numpy([tower(each) for each in x])
    close(kgrad.gradient(model, x, wrt="tower:0"), second)
    close(
        kgrad.gradient(model, x, wrt=["tower:1", "tower:0"]), {"tower:0": second, "tower:1": first}
    )
    close(kgrad.Derivatives(model, wrt="tower:1")(x)["gradient"], first)
    close(
        kgrad.GradientPenalty(1.0, target_norm=0, wrt=["tower:0", "tower:1"])(model, x),
        np.mean(np.sum(first**2 + second**2, 1)),
    )
    for wrt, message in {
        "tower": r"\['tower:0', 'tower:1'\]",
        "tower:2": r"only 2 .*\['tower:0', 'tower:1'\]",
        ("a", "zzz"): r"\['a', 'b', 'tower'\]",
    }.items():
        with pytest.raises(ValueError, match=message):
            kgrad.gradient(model, x, wrt=wrt)


def test_a_layer_that_has_such_a_name_wins():
    twice, x = layers.Rescaling(2.0, name="tower"), keras.Input((3,))
    model = keras.Model(x, 5 * layers.Identity(name="tower:0")(twice(twice(x))))
    # Eagerly, since a TensorFlow graph allows no such name.
    close(kgrad.GradientPenalty(1.0, target_norm=0, wrt="tower:0")(model, X), 3 * 5**2)


def test_an_input_keeps_its_way_through_a_layer_that_is_listed_too(tmp_path):
    model, wrt = mlp(), ["features", "hidden"]
    kernel = model.layers[1].kernel.numpy()
    expected = {
        "features": mlp_derivatives(model, X)[0].sum(1),
        "hidden": np.tile(kernel.sum(1), (4, 1)),
    }
    close(kgrad.gradient(model, X, wrt=wrt), expected)
    close(
        kgrad.jvp(model, X, {"features": 0, "hidden": 1}, wrt=wrt), np.tile(kernel.sum(0), (4, 1))
    )
    x = keras.Input((3,))
    keras.Model(x, kgrad.Derivatives(model, wrt=wrt)(x)["gradient"]).save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras").predict(X, verbose=0), expected)
    with pytest.raises(ValueError, match="'hidden' is computed from 'features'"):
        kgrad.integrated_gradients(model, X, wrt=wrt, target=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_penalty_at_several_sites_trains(mode):
    model, tower, x = siamese()

    def loss():
        first, second = tower(x[0]), tower(x[1])
        return ops.mean(ops.sum(first * second, 1) ** 2 + ops.sum(first**2 + second**2, 1))

    expected = native_weight_gradients(model, loss)
    penalty = kgrad.GradientPenalty(1.0, target_norm=0, wrt=["tower:0", "tower:1"])
    close(
        sgd_step(
            kgrad.Regularized(model, penalty),
            x,
            np.zeros(4),
            loss=lambda y, p: ops.square(ops.reshape(p, (-1,))),
            **MODES[mode],
        )[0],
        expected,
    )


def test_a_table_with_embeddings_is_complete_together():
    inputs = {name: keras.Input((1,), dtype="int32", name=name) for name in ("shop", "item")}
    parts = [
        layers.Flatten()(layers.Embedding(5, 2, "he_normal", name=f"{n}s")(x))
        for n, x in inputs.items()
    ]
    inputs["price"] = keras.Input((1,), name="price")
    model = keras.Model(
        inputs, layers.Dense(1, "tanh")(layers.Concatenate()([*parts, inputs["price"]]))
    )
    frame = pd.DataFrame({"price": [0.5, 2.0], "item": [1, 2], "shop": [3, 4]})
    start = {"shop": 0, "item": 1, "price": 0.25}
    result = kgrad.integrated_gradients(
        model, frame, wrt=["shops", "items", "price"], baseline_input=pd.Series(start)
    )
    ends = [
        model.predict({k: np.array(v).reshape(-1, 1) for k, v in dict(x).items()}, verbose=0)
        for x in (frame, start)
    ]
    close(sum(result.scores.values()), ends[0] - ends[1])
    assert result.scores["items"][0] == 0
    assert {label.get_text() for label in result.plot().get_yticklabels()} == {
        "shops",
        "items",
        "price",
    }
    plt.close("all")
