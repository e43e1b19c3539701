"""What a row depends on is found whatever the weights, the first rows and the output's size are."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled_on_jax, native_jacobian, on_host
from tests.helpers.data import normal
from tests.helpers.models import Applied, Gated, Subclassed, mlp

X = np.arange(1.0, 7, dtype="float32")[:, None]
refused = pytest.raises(ValueError, match="affect each other")


def mean(x):
    return ops.mean(x, 0, keepdims=True)


def shifted_softmax(z):
    return ops.exp(z - ops.max(z)) / ops.sum(ops.exp(z - ops.max(z)), -1, keepdims=True)


def gated_by_stock_layers():
    x, gate = keras.Input((1,)), layers.Dense(1, None, False, "zeros")
    return keras.Model(x, x + gate(mean(x)))


@pytest.mark.parametrize(
    "make", [lambda: keras.Sequential([keras.Input((1,)), Gated(mean)]), gated_by_stock_layers]
)
def test_a_coupling_counts_from_when_training_opens_its_gate(make):
    model = make()
    close(kgrad.jacobian(model, X), 1)
    # The gate's own gradient depends on the other rows already, and a layer may be trained.
    for ask in (kgrad.weight_gradients, lambda *both: kgrad.Derivatives(model, "jacobian")(X)):
        with refused:
            ask(model, X)
    model.compile(keras.optimizers.SGD(0.01), "mse")
    model.fit(X, 2 * X, verbose=0)
    with refused:
        kgrad.jacobian(model, X)
    close(kgrad.gradient(model, X, batch_size=6), 1 + model.get_weights()[0].item())


HIDDEN = {
    "a large offset": lambda x: 1e7 + x + 1e-2 * mean(x),
    "an offset and no gradient": lambda x: 1e7 + x * ops.stop_gradient(1 + 1e-2 * mean(x)),
    "saturated by the data": lambda x: x + mean(ops.tanh(x)),
    "saturated near zero": lambda x: ops.tanh(x - 1003) + mean(ops.tanh(x - 1003)),
    "later rows only": lambda x: x + ops.concatenate([x[1:], 0 * x[:1]]),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_coupling_that_hides(name):
    def make():
        return Subclassed(layers.Identity(), HIDDEN[name])

    with refused:
        kgrad.jacobian(make(), 1000 + X)
    with refused:  # Compiled, it has no real rows to look at.
        compiled_on_jax(kgrad.Derivatives(make(), "jacobian"))(1000 + X)


def test_a_coupling_among_ids_behind_an_offset():
    model = Subclassed(layers.Embedding(9, 1), lambda e: 1e5 + e[:, 0] + mean(e[:, 0]))
    model(np.ones((1, 1), "int32"))
    with refused:
        kgrad.weight_gradients(model, np.zeros((5, 1), "int32"))


def test_the_size_of_the_batch_behind_an_offset():
    model = Subclassed(layers.Identity(), lambda x: 1e7 + x / ops.cast(ops.shape(x)[0], "float32"))
    close(kgrad.gradient(model, X), 1 / 6)


def test_a_softmax_that_subtracts_the_largest_of_the_batch_is_no_coupling():
    net, x = mlp(3, 4), normal(5, 3)
    close(
        kgrad.jacobian(Subclassed(net, shifted_softmax), x),
        native_jacobian(lambda v: ops.softmax(net(v)), x, 4),
    )


@pytest.mark.parametrize(("centre", "width"), [(120, 15), (-40, 5), (1000, 100)])
def test_a_coupling_that_invented_rows_saturate_is_found(centre, width):
    def mix(x):
        z = (x - centre) / width
        return z + mean(ops.tanh(z)) * ops.tanh(z)

    model = keras.Sequential([keras.Input((3,)), Applied(mix), layers.Dense(2)])
    with refused:
        kgrad.Derivatives(model, "jacobian")(keras.Input((3,)))


def test_a_nan_that_spreads_among_invented_rows_is_refused_until_real_rows_are_seen():
    net, inputs, x = mlp(3, 4), keras.Input((3,)), normal(5, 3)
    model = Subclassed(net, shifted_softmax)
    with pytest.raises(ValueError, match=r"(?s)passed a NaN on.*`kgrad.gradient` once"):
        kgrad.Derivatives(model, "jacobian")(inputs)
    kgrad.gradient(model, x)
    outputs = kgrad.Derivatives(model, "jacobian")(inputs)["jacobian"]
    expected = native_jacobian(lambda v: ops.softmax(net(v)), x, 4)
    close(keras.Model(inputs, outputs).predict(x, verbose=0), expected)


def test_what_no_probe_can_tell_is_refused_until_real_rows_can():
    model = keras.Sequential([keras.Input((1,)), Applied(lambda x: ops.sqrt(-1000 - x))])
    with pytest.raises(ValueError, match=r"(?s)may affect each other.*`kgrad.gradient` once"):
        kgrad.Derivatives(model, "jacobian")(keras.Input((1,)))
    x, inputs = -1000 - X, keras.Input((1,))
    close(kgrad.gradient(model, x), -0.5 / np.sqrt(X))
    slopes = keras.Model(inputs, kgrad.Derivatives(model, "jacobian")(inputs)["jacobian"])
    close(slopes.predict(x, verbose=0)[:, 0], -0.5 / np.sqrt(X))


def test_a_target_that_mixes_rows_gets_them_all_at_once():
    model, x = keras.Sequential([keras.Input((1,)), layers.Rescaling(3.0)]), X

    def centred(y):
        return ops.square(y - ops.mean(y))

    with pytest.warns(UserWarning, match="`target` function"):
        close(kgrad.gradient(model, x, target=centred), 18 * (x - 3.5))
    with pytest.raises(ValueError, match="all rows must go through as one batch"):
        kgrad.gradient(model, x, target=centred, batch_size=4)
    for ask in (kgrad.jacobian, lambda *both, target: kgrad.JacobianNorm(1, target=target)(*both)):
        with refused:
            ask(model, x, target=centred)


class Documents(keras.Model):
    """Its embedding sees `rearrange(ids)`, and `restore` undoes that."""

    def __init__(self, rearrange, restore):
        super().__init__()
        self.words, self.around = layers.Embedding(9, 2, name="words"), (rearrange, restore)

    def call(self, ids):
        vectors = self.around[1](self.words(self.around[0](ids)))
        return ops.sum(ops.reshape(vectors**2, (-1, 8)), axis=1, keepdims=True)


@pytest.mark.parametrize(
    "around",
    [
        (lambda ids: ops.reshape(ids, (-1, 2)), lambda vectors: vectors),
        (lambda ids: ops.swapaxes(ids, 0, 1),) * 2,
        (lambda ids: ops.flip(ids, 0),) * 2,
    ],
    ids=["folded", "steps first", "reversed"],
)
def test_an_inner_layer_whose_first_axis_is_not_the_rows(around):
    model, ids = Documents(*around), np.random.default_rng(0).integers(1, 9, (2, 2, 2))
    model(ids)
    for ask in (
        lambda: kgrad.gradient(model, ids, wrt="words"),
        lambda: kgrad.GradientPenalty(1.0, wrt="words")(model, ids),
    ):
        with pytest.raises(ValueError, match="one row for each example"):
            ask()
    counts = np.stack([np.bincount(row.ravel(), minlength=9) for row in ids])
    (found,) = kgrad.weight_gradients(model, ids).values()
    close(found, 2 * counts[..., None] * model.get_weights()[0])


def test_a_detour_through_numpy_behind_a_shut_gate():
    model = keras.Sequential([keras.Input((1,)), Gated(lambda x: on_host(np.sin, x, stop=False))])
    with contextlib.suppress(ValueError):
        kgrad.gradient(model, X)
    model.set_weights([np.array(1.0)])
    with pytest.raises(ValueError, match="NumPy|callback"):
        kgrad.gradient(model, X)
