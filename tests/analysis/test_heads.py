"""Which outputs are a classifier's."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled_on_jax, native_jacobian
from tests.helpers.data import normal
from tests.helpers.models import Applied, Subclassed, ending, mlp, mlp_derivatives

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


def predicted_gradient(net, x):
    """Of the largest softmax probability of a tanh `mlp`, in closed form."""
    p, jacobian = to_numpy(ops.softmax(net(x))), mlp_derivatives(net, x)[0]
    best = jacobian[np.arange(len(x)), p.argmax(1)]
    return p.max(1)[:, None] * (best - np.einsum("nk,nki->ni", p, jacobian))


def by_hand(z):
    return ops.exp(z) / ops.sum(ops.exp(z), axis=-1, keepdims=True)


SPELLINGS = {
    "percent": (lambda z: layers.Rescaling(100.0)(layers.Softmax()(z)), 100),
    "negative": (lambda z: -2 * by_hand(z), -2),
    "half": (lambda z: ops.cast(ops.softmax(ops.cast(z, "float16")), "float32"), 1),
    "half, percent": (lambda z: layers.Rescaling(100.0)(layers.Softmax(dtype="float16")(z)), 100),
    "column": (lambda z: ops.expand_dims(by_hand(z), -1), 1),
    "grid": (lambda z: ops.reshape(ops.softmax(z), (-1, 2, 3)), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_distribution_is_recognised_however_it_is_spelt(name):
    last, factor = SPELLINGS[name]
    net = mlp(3, 6)
    model, expected = ending(net, last), factor * predicted_gradient(net, X)
    tolerance = abs(factor) * (1e-3 if "half" in name else 1e-5)
    close(kgrad.gradient(model, X), expected, atol=tolerance)
    close(kgrad.Derivatives(model)(X)["gradient"], expected, atol=tolerance)
    regularized = kgrad.Regularized(model, kgrad.GradientPenalty(1.0, target_norm=0))
    regularized.compile("sgd", "mse")
    logs = regularized.fit(X, model.predict(X, verbose=0), verbose=0).history
    close(
        logs["gradient_penalty"][0],
        np.square(expected).sum(1).mean(),
        rtol=20 * tolerance / abs(factor),
    )


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("bad_rows", [1, 11])
def test_bad_data_does_not_poison_the_head(bad_rows):
    net, bad = mlp(3, 4), X.copy()
    model, bad[:bad_rows] = Subclassed(net, ops.softmax), np.nan
    close(kgrad.gradient(model, bad)[bad_rows:], predicted_gradient(net, X)[bad_rows:])
    close(kgrad.gradient(model, X), predicted_gradient(net, X))


def test_a_head_that_starts_at_zero_is_looked_at_again():
    net = mlp(3, 4)
    model, weights = Subclassed(net, lambda z: 100 * ops.softmax(z)), net.get_weights()
    net.set_weights([0 * weight for weight in weights])
    close(kgrad.gradient(model, X), 0)
    net.set_weights(weights)
    close(kgrad.gradient(model, X), 100 * predicted_gradient(net, X), atol=1e-3)


def test_outputs_with_a_large_offset_are_summed():
    net = mlp(3, 4)
    close(kgrad.gradient(Subclassed(net, lambda z: z + 1e5), X), mlp_derivatives(net, X)[0].sum(1))


def test_a_head_is_found_where_every_trial_row_gives_the_same():
    parts = [layers.Embedding(3, 2, mask_zero=True, name="embed"), layers.GlobalAveragePooling1D()]
    parts += [layers.Dense(2, "softmax"), layers.Rescaling(10.0)]
    model, ids = (
        keras.Sequential([keras.Input((4,), dtype="int32"), *parts]),
        np.array([[1, 2, 0, 0]]),
    )
    kernel, p = parts[2].kernel.numpy(), np.sort(model.predict(ids, verbose=0)[0]) / 10
    best = model.predict(ids, verbose=0).argmax()
    token = 10 * p[0] * p[1] * (kernel[:, best] - kernel[:, 1 - best]) / 2
    close(kgrad.Derivatives(model, wrt="embed")(ids)["gradient"][0, 0], token)


@pytest.mark.parametrize("kind", ["compiled", "wrapped", "log-softmax"])
def test_a_classifier_that_gives_logits(kind):
    net = mlp(3, 4)
    model = {
        "compiled": net,
        "wrapped": kgrad.Regularized(net, []),
        "log-softmax": Subclassed(net, ops.log_softmax),
    }[kind]
    if kind != "log-softmax":
        with pytest.warns(UserWarning, match="not known to be a classifier"):
            kgrad.smoothgrad(model, X, samples=1)
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    jacobian = to_numpy(native_jacobian(model, X, 4))
    best = jacobian[np.arange(11), to_numpy(net(X)).argmax(1)]
    with pytest.warns(UserWarning, match='target="predicted"'):
        close(kgrad.gradient(model, X), jacobian.sum(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        close(kgrad.gradient(model, X), jacobian.sum(1))
        close(kgrad.gradient(model, X, logits=True), best)
        close(kgrad.smoothgrad(model, X, samples=1, noise=0).values, best)
        close(kgrad.smoothgrad(model, X, samples=1, noise=0, target="sum").values, jacobian.sum(1))
        close(kgrad.sensitivity(model, X).to_dict()["x[0]"]["mean"], best[:, 0].mean())


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "double", [lambda: layers.Rescaling(2.0), lambda: Applied(lambda y: 2 * y)]
)
def test_weights_that_make_the_sum_constant_make_no_lasting_head(double, frozen):
    model, x = keras.Sequential([keras.Input((1,)), layers.Dense(2), double()]), np.ones((4, 1))
    model.trainable = not frozen
    model.set_weights([np.array([[0.1, -0.1]]), np.full(2, 0.5)])
    kgrad.gradient(model, x)
    model.set_weights([np.array([[1.0, 2.0]]), np.zeros(2)])
    close(kgrad.gradient(model, x), 6)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Subclassed(model, ops.abs)])
def test_outputs_that_saturate_far_from_the_data_are_no_distribution(wrap):
    dense = layers.Dense(
        2, "hard_sigmoid", False, keras.initializers.Constant(np.array([[1, -2.0]]))
    )
    scaling = layers.Normalization(mean=120.0, variance=225.0)
    layer = kgrad.Derivatives(wrap(keras.Sequential([keras.Input((1,)), scaling, dense])))
    close(compiled_on_jax(layer)(np.float32([[125]]))["gradient"], (1 - 2) / 6 / 15)


def test_a_frozen_matrix_that_merges_classes_keeps_a_distribution():
    net, merge = mlp(3, 4, head="softmax"), layers.Dense(2, use_bias=False, trainable=False)
    model = ending(net, merge)
    merge.set_weights([np.repeat(np.eye(2), 2, axis=0)])
    best = to_numpy(model(X)).argmax(1)
    close(kgrad.gradient(model, X), to_numpy(native_jacobian(model, X, 2))[np.arange(11), best])


@kgrad.custom_gradient
def winner(z):
    """One spike in each row, so the outputs add up to one. Their surrogate slopes do not cancel."""
    return ops.one_hot(ops.argmax(z, -1), z.shape[-1]), lambda up: up / (1 + ops.abs(z)) ** 2


@pytest.mark.parametrize("target", [None, "sum"])
def test_spikes_that_sum_to_one_are_no_softmax(target):
    net = mlp(3, 4)
    slopes = 1 / (1 + np.abs(to_numpy(net(X)))) ** 2
    expected = np.einsum("nk,nki->ni", slopes, mlp_derivatives(net, X)[0])
    close(kgrad.gradient(Subclassed(net, winner), X, target=target), expected)


def test_spikes_behind_ids_are_no_softmax():
    table, ids = layers.Embedding(5, 3, name="table"), np.array([[1], [4], [2]])
    model = Subclassed(table, lambda vectors: winner(vectors[:, 0]))
    model(ids)
    close(kgrad.gradient(model, ids, wrt="table"), 1 / (1 + np.abs(to_numpy(table(ids)))) ** 2)


def test_a_one_hot_output_with_the_gradient_of_a_softmax_is_a_distribution():
    def hard(z):
        return ops.softmax(z) + ops.stop_gradient(winner(z) - ops.softmax(z))

    net = mlp(3, 4)
    close(kgrad.gradient(Subclassed(net, hard), X), predicted_gradient(net, X))


def test_a_normalised_output_of_either_sign_is_a_distribution():
    def centred(z):
        return z - ops.mean(z, -1, keepdims=True) + 0.25

    net = mlp(3, 4)
    model, jacobian = Subclassed(net, centred), mlp_derivatives(net, X)[0]
    best = jacobian[np.arange(11), to_numpy(net(X)).argmax(1)]
    close(kgrad.gradient(model, X), best - jacobian.mean(1))
    with pytest.raises(ValueError, match="has no gradient"):
        kgrad.gradient(model, X, target="sum")
