"""`kgrad.gradient`, and the keywords that every query shares."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.models import (
    Subclassed,
    mlp,
    mlp_derivatives,
    square,
    text_model,
    two_inputs,
)

X = normal(11, 3)


def test_the_square_at_three_is_a_numpy_six():
    result = kgrad.gradient(square(), [[3]])
    assert isinstance(result, np.ndarray) and result.tolist() == [[6.0]]


@pytest.mark.parametrize("dense", [layers.Dense, kgrad.Linear])
def test_targets_and_upstreams(dense):
    model = mlp(3, 4, dense=dense)
    jacobian, y, every = mlp_derivatives(model, X)[0], model.predict(X, verbose=0), np.arange(11)
    upstream = normal(11, 4)

    def gradient(**keywords):
        return kgrad.gradient(model, X, batch_size=4, **keywords)

    close(gradient(target=2), jacobian[:, 2])
    close(gradient(target=-1), jacobian[:, 3])
    close(gradient(target=every % 4), jacobian[every, every % 4])
    close(gradient(target="predicted"), jacobian[every, y.argmax(1)])
    close(gradient(target="sum"), jacobian.sum(1))
    close(gradient(upstream=upstream), np.einsum("nk,nki->ni", upstream, jacobian))
    close(gradient(upstream=upstream[0]), np.einsum("k,nki->ni", upstream[0], jacobian))
    for k in range(2):  # The same code, over a value that has changed.
        close(gradient(target=lambda y: y[:, k] ** 2), 2 * y[:, [k]] * jacobian[:, k])  # noqa: B023


@pytest.mark.parametrize("subclassed", [False, True])
@pytest.mark.parametrize(
    "x", [np.arange(4)[:, None], pd.DataFrame({"a": [1, 2, 3, 4]}), pd.Series([1, 2, 3, 4])]
)
def test_integer_data_is_cast(x, subclassed):
    model = keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.5))]
    )
    model = Subclassed(model) if subclassed else model
    close(kgrad.gradient(model, x), np.full((4, 1), 0.5))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("subclassed", [False, True])
def test_token_ids_point_to_their_embedding(dtype, subclassed):
    net, ids = text_model(dtype), np.array([[3, 5, 0, 0]], dtype)
    model = Subclassed(net) if subclassed else net
    with pytest.raises(ValueError, match=f"'{'x' if subclassed else 'tokens'}'.*wrt='.*embed'"):
        kgrad.gradient(model, ids)
    y = net.predict(ids, verbose=0).item()
    token = (1 - y**2) * net.layers[-1].kernel.numpy()[:, 0] / 2
    close(kgrad.gradient(model, ids, wrt="embed"), np.array([[token, token, 0 * token, 0 * token]]))
    close(kgrad.gradient(model, ids[:, :2], wrt="embed"), np.array([[token, token]]))


def test_several_inputs_keep_their_names():
    z, a, three, one = normal(2, 1), normal(2, 1), np.full((2, 1), 3), np.ones((2, 1))
    for model in (two_inputs(), two_inputs(as_dict=False)):
        close(kgrad.gradient(model, {"z": z, "a": a}), {"z": three, "a": one})
        close(
            kgrad.gradient(model, pd.DataFrame({"z": z[:, 0], "a": a[:, 0], "note": "text"})),
            {"z": three, "a": one},
        )
        close(kgrad.gradient(model, {"a": a, "z": z}, wrt="z"), three)
    close(kgrad.gradient(model, [z, a]), [three, one])
    close(kgrad.gradient(model, (z[:, 0], a[:, 0])), (three[:, 0], one[:, 0]))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_beside_floats_are_none(dtype):
    ids, size = keras.Input((2,), dtype=dtype, name="ids"), keras.Input((1,), name="size")
    model = keras.Model(
        [ids, size], ops.sum(layers.Embedding(4, 2, name="embed")(ids), 1) + 2 * size
    )
    x = {"ids": np.ones((3, 2), dtype), "size": normal(3, 1)}
    close(kgrad.gradient(model, x), {"ids": None, "size": np.full((3, 1), 4)})
    with pytest.raises(ValueError, match="'ids'.*wrt='embed'"):
        kgrad.gradient(model, x, wrt="ids")


def test_several_outputs():
    x = keras.Input((3,))
    double, triple = layers.Rescaling(2, name="z")(x), layers.Rescaling(3, name="a")(x)
    for model in (keras.Model(x, [double, triple]), keras.Model(x, {"z": double, "a": triple})):
        for output, slope in (("z", 2), ("a", 3), (0, 2), (-1, 3)):
            close(kgrad.gradient(model, X, output=output), slope)
        with pytest.raises(ValueError, match="pass one name or position as `output`"):
            kgrad.gradient(model, X)


def test_no_query_changes_the_model():
    inputs = keras.Input((3,))
    hidden = layers.Dropout(0.5)(layers.BatchNormalization(name="norm")(inputs))
    model = keras.Model(inputs, layers.Dense(2, "tanh")(hidden))
    before = state_of(model)
    close(kgrad.gradient(model, X), native_gradient(lambda x: model(x, training=False), X))
    kgrad.hessian(model, X, wrt="norm")
    kgrad.smoothgrad(model, X, samples=2, target="sum")
    assert_state(model, before)


@pytest.mark.parametrize(("first", "second"), [(1e-4, 1e-4), (30.0, 30.0)])
def test_float16_neither_underflows_nor_overflows(first, second):
    keras.config.set_dtype_policy("mixed_float16")
    model = keras.Sequential(
        [
            layers.Dense(1, kernel_initializer=keras.initializers.Constant(w))
            for w in (first, second)
        ]
    )
    x = np.ones((2, 1), "float32")
    model(x)
    for result in (
        kgrad.gradient(model, x),
        kgrad.jvp(model, x, 1.0),
        kgrad.jacobian(model, x)[:, 0],
    ):
        close(result, first * second, rtol=5e-3, atol=0)
    model.add(layers.Rescaling(first, name="last"))
    close(kgrad.gradient(model, x, wrt=model.layers[0].name), first * second, rtol=5e-3, atol=0)


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (X[:0], {}, "`x` is empty"),
        (iter([]), {}, "`x` is empty"),
        (None, {}, "`x` is empty"),
        (X[:, :2], {}, r"'features' of `x` must have shape \(None, 3\).*\(11, 2\)"),
        (X[0], {}, r"x\[None\]"),
        ({"other": X}, {}, r"lacks the input\(s\) \['features'\]"),
        ([X, X], {}, "one array for each"),
        (np.full((2, 3), "a"), {}, "must hold numbers"),
        (iter([X, X[:, :2]]), {}, "Batch 1"),
        (X, {"target": 2}, "pass 0 to 1. Received: target=2"),
        (X, {"target": [0, 1]}, "one entry per row"),
        (iter([X]), {"target": [0] * 12}, "It has 12, and `x` has 11"),
        (X, {"target": 0.5}, "`target` must be"),
        (X, {"target": "best"}, "`target` must be"),
        (X, {"target": ops.sum}, "same rows"),
        (X, {"target": 0, "upstream": 1}, "not both"),
        (X, {"upstream": np.ones((11, 3))}, r"`upstream`.*\(11, 2\).*\(11, 3\)"),
        (X, {"logits": True}, "softmax or sigmoid"),
        (X, {"wrt": 0}, "`wrt` must be the name"),
        (X, {"batch_size": 0}, "batch_size=0"),
        (X, {"steps": 1}, "slice it"),
        (X, {"verbose": "loud"}, "`verbose`"),
    ],
)
def test_bad_input(x, keywords, message):
    model = mlp()
    before = state_of(model)
    with pytest.raises((TypeError, ValueError), match=message):
        kgrad.gradient(model, x, **keywords)
    assert_state(model, before)


def test_bad_models():
    unbuilt = keras.Sequential([layers.Dense(1)])
    with pytest.raises(ValueError, match="must be built"):
        kgrad.gradient(unbuilt, X)
    assert not unbuilt.built
    with pytest.raises(ValueError, match="does not depend differentiably on 'features'"):
        kgrad.gradient(
            keras.Sequential(
                [
                    keras.Input((3,), name="features"),
                    layers.Lambda(ops.stop_gradient),
                    layers.Dense(1),
                ]
            ),
            X,
        )
    with pytest.raises(TypeError, match="kgrad.ops"):
        kgrad.gradient(lambda x: x, X)
