"""Models whose rows affect each other, or depend on their place."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.models import Subclassed

COLUMN = np.array([[0.0], [1.0], [5.0]], "float32")


def of(function):
    return Subclassed(layers.Identity(), function)


def centred(x):
    return (x - ops.mean(x, axis=0)) ** 2


@kgrad.custom_gradient
def centring_rule(x):
    return x * 1, lambda upstream: upstream - ops.mean(upstream, axis=0) / 2


COUPLINGS = {
    "mean": centred,
    "largest": lambda x: x / ops.max(x),
    "first": lambda x: (x - x[:1]) ** 2,
    "running": lambda x: ops.cumsum(x, axis=0) ** 2,
    "stopped": lambda x: x * ops.stop_gradient(ops.mean(x)),
    "rule": lambda x: centring_rule(x) ** 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COUPLINGS)
def test_padding_never_joins_in(name):
    function = COUPLINGS[name]
    model = of(function)
    with pytest.warns(UserWarning, match="affect each other"):
        kgrad.gradient(model, COLUMN[:1] + 1)
    close(kgrad.gradient(model, COLUMN, batch_size=8), native_gradient(function, COLUMN))
    halves = [native_gradient(function, part) for part in (COLUMN[:2], COLUMN[2:])]
    close(kgrad.gradient(model, COLUMN, batch_size=2), ops.concatenate(halves))


def test_what_is_per_example_is_refused_everywhere():
    model = of(centred)
    close(kgrad.gradient(model, COLUMN, batch_size=3), np.array([[-4], [-2], [6]]))
    for ask in (
        lambda: kgrad.jacobian(model, COLUMN),
        lambda: kgrad.integrated_gradients(model, COLUMN),
        lambda: kgrad.ops.hessian(model, COLUMN),
        lambda: kgrad.Derivatives(model, "laplacian")(COLUMN),
        lambda: kgrad.JacobianNorm(1.0)(model, COLUMN),
        lambda: kgrad.gradient(model, normal(40, 1)),
    ):
        with pytest.raises(ValueError, match=r"(?s)affect each other.*kgrad\.ops"):
            ask()
    whole = kgrad.ops.jacobian(lambda x: model(x[0])[None], COLUMN[None])
    close(ops.reshape(whole, (3, 3)), 2 * (COLUMN - 2) * (np.eye(3) - 1 / 3))


def test_the_size_of_the_batch_is_that_of_predict():
    model = of(lambda x: x / ops.cast(ops.shape(x)[0], "float32"))
    close(kgrad.jacobian(model, np.ones((35, 1)))[:, 0, 0], np.repeat([1 / 32, 1 / 3], [32, 3]))


def test_a_state_is_carried_from_batch_to_batch_and_left_as_it_was():
    rnn = layers.SimpleRNN(1, None, False, stateful=True)
    model = keras.Sequential(
        [keras.Input((3, 1), batch_size=2), rnn, layers.Lambda(lambda y: y * y)]
    )
    rnn.set_weights([np.ones((1, 1)), np.full((1, 1), 0.5)])
    before, expected = state_of(model), np.outer([3.5, 3.5, 3.9375, 3.9375], [0.25, 0.5, 1])
    for rows in (4, 3):
        close(kgrad.gradient(model, np.ones((rows, 3, 1)))[..., 0], expected[:rows])
    assert_state(model, before)


@pytest.mark.filterwarnings("ignore:.*affect each other")
@pytest.mark.parametrize("nodes", [2, 4, 40])
def test_an_adjacency_matrix_is_not_cut_into_rows(nodes):
    x = [normal(nodes, 3), normal(nodes, nodes)]

    def convolve(pair):
        return ops.tanh(ops.matmul(pair[1], pair[0]))

    model = Subclassed(layers.Identity(), convolve)
    close(kgrad.gradient(model, x), native_gradient(convolve, x))
    with pytest.raises(ValueError, match="kgrad.ops"):
        kgrad.gradient(model, [x[0], x[1][1:]])
    stored = of(lambda features: convolve([features, x[1]]))
    close(kgrad.gradient(stored, x[0]), native_gradient(convolve, x)[0])


def test_a_model_that_samples_gives_the_gradient_of_the_next_draw():
    class Sampling(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            return x * keras.random.normal(ops.shape(x), seed=self.seeds)

    model, ones = Subclassed(Sampling()), np.ones((6, 2), "float32")
    gradient = kgrad.gradient(model, ones, batch_size=3)
    close(gradient, ops.concatenate([model(ones[:3]), model(ones[3:])]))


def test_a_coupled_output_does_not_hold_up_another():
    model = of(lambda x: {"own": x * x, "coupled": centred(x), "total": ops.sum(x)})
    close(kgrad.jacobian(model, COLUMN, output="own")[:, 0], 2 * COLUMN)
