"""`Adversarial`, and the members of `context` that run the model at other inputs."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of, to_numpy
from tests.helpers.autodiff import native_gradient, native_weight_gradients, sgd_step
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.runtime import MODES
from tests.helpers.trainers import QUIET, X, Y, squared_error, twins

WEIGHTS = np.abs(normal(11))


def searched(loss, x, epsilon, steps, size, norm="inf", clip=(-np.inf, np.inf)):
    point = x
    for _ in range(steps):
        slope = to_numpy(native_gradient(loss, point))
        lengths = np.linalg.norm(slope, axis=1, keepdims=True)
        offset = point - x + size * (np.sign(slope) if norm == "inf" else slope / lengths)
        shrink = np.minimum(1, epsilon / np.linalg.norm(offset, axis=1, keepdims=True))
        offset = offset.clip(-epsilon, epsilon) if norm == "inf" else offset * shrink
        point = (x + offset).clip(np.minimum(clip[0], x), np.maximum(clip[1], x)).astype("float32")
    return point


SEARCHES = [
    ({}, (1, 0.3)),
    ({"steps": 5, "norm": 2}, (5, 0.15, 2)),
    ({"steps": 3, "step_size": 0.2, "clip": (-2.0, 1.0)}, (3, 0.2, "inf", (-2, 1))),
]


@pytest.mark.parametrize(("search", "mode"), list(zip(SEARCHES, [*MODES] * 3)))
def test_the_step_is_that_at_the_points_of_a_search_by_hand(search, mode):
    net, mse = mlp(), keras.losses.MeanSquaredError()
    worst = searched(lambda x: squared_error(net, x)(), X, 0.3, *search[1])

    def loss():
        return mse(Y, net(X), WEIGHTS) + 0.7 * mse(Y, net(worst), WEIGHTS)

    expected = native_weight_gradients(net, loss)
    logs = to_numpy({"loss": loss(), "adversarial": 0.7 * mse(Y, net(worst), WEIGHTS)})
    model = kgrad.Regularized(net, kgrad.Adversarial(0.7, epsilon=0.3, **search[0]))
    close(sgd_step(model, X, Y, fit={"sample_weight": WEIGHTS}, **MODES[mode]), (expected, logs))


def test_text_moves_in_its_embedding_which_is_trained_too():
    ids, labels = np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1]]), np.array([0, 1, 1])
    embed, head = layers.Embedding(5, 4, mask_zero=True, name="embed"), mlp(4, 2, head="softmax")
    net = keras.Sequential(
        [keras.Input((3,), dtype="int32"), embed, layers.GlobalAveragePooling1D(), head]
    )
    shares = ((ids > 0) / (ids > 0).sum(1, keepdims=True))[..., None].astype("float32")

    def loss_at(offset):
        vectors = ops.take(embed.embeddings, ids, axis=0) + ops.reshape(offset, (3, 3, 4))
        pooled = ops.sum(ops.multiply(vectors, shares), axis=1)
        return ops.mean(ops.sparse_categorical_crossentropy(labels, head(pooled)))

    zeros = np.zeros((3, 12), "float32")
    worst = searched(loss_at, zeros, 0.5, 2, 0.5, 2)
    expected = native_weight_gradients(net, lambda: loss_at(zeros) + loss_at(worst))
    penalty = kgrad.Adversarial(1.0, epsilon=0.5, steps=2, norm=2, wrt="embed")
    model = kgrad.Regularized(net, penalty)
    close(sgd_step(model, ids, labels, loss="sparse_categorical_crossentropy")[0], expected)


def test_the_search_is_in_inference_mode_and_changes_no_state():
    def make():
        first = layers.Dense(5, activity_regularizer="l2")
        stack = [first, layers.BatchNormalization(momentum=0.5), layers.Dropout(0.4, seed=1)]
        return keras.Sequential([keras.Input((3,)), *stack, layers.Dense(2)])

    net, twin = twins(make)
    worst = searched(lambda x: squared_error(twin, x)(), X, 0.2, 2, 0.2)
    added = native_weight_gradients(twin, squared_error(twin, worst))
    plain, _ = sgd_step(twin, X, Y)
    model = kgrad.Regularized(net, kgrad.Adversarial(1.0, epsilon=0.2, steps=2))
    close(sgd_step(model, X, Y)[0], [a + b for a, b in zip(plain, added)], atol=1e-4)
    close(*([v.numpy() for v in each.non_trainable_variables] for each in (net, twin)))


def test_two_inputs_share_the_ball_and_ids_stay():
    first, second, ids = keras.Input((2,)), keras.Input((1,)), keras.Input(())
    table = layers.Embedding(3, 1)
    joined = ops.concatenate([first, second], axis=1)
    model = keras.Model([first, second, ids], ops.sum(joined, 1, keepdims=True) + table(ids))
    x, y = [X[:3, :2], X[:3, 2:], np.array([1.0, 1, 2], "float32")], np.zeros((3, 1))
    errors = np.abs(to_numpy(model(x)))
    penalty = kgrad.Adversarial(
        1.0, epsilon=0.5, norm=2, clip=(-9, 9), random_start=True, step_size=1e4
    )
    found = to_numpy(penalty(model, x, y, loss=lambda y, p: p[:, 0]))
    close(found, to_numpy(model(x)).mean() + 0.5 * 3**0.5, atol=1e-4)
    close(kgrad.Adversarial(1.0, epsilon=0.5)(model, x, y, loss="mae"), errors.mean() + 1.5)


@pytest.mark.parametrize(("norm", "mean_square"), [("inf", 1.0), (2, 0.6)])
def test_a_random_start_is_uniform_and_new_in_each_call(norm, mean_square):
    model = keras.Sequential([keras.Input((3,)), layers.Identity()])
    settings = {"epsilon": 1.0, "step_size": 1e-6, "norm": norm, "random_start": True, "seed": 0}
    penalty, zeros = kgrad.Adversarial(3.0, **settings), np.zeros((4000, 3), "float32")
    call = kgrad.jit(lambda x: penalty(model, x, x, loss="mse"))
    first, second = to_numpy([call(zeros), call(zeros)])
    assert first != second
    close([first, second], [mean_square] * 2, rtol=0.03)


@pytest.mark.slow
def test_it_saves_and_its_factor_can_be_scheduled(tmp_path):
    penalty = kgrad.Adversarial(1.0, epsilon=0.2, steps=2, clip=(-1, 1), random_start=True, norm=2)
    model = kgrad.Regularized(mlp(), penalty)
    model.compile("adam", "mse")
    model.fit(X, Y, **QUIET)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    close(*([each.fit(X, Y, **QUIET).history, state_of(each)] for each in (loaded, model)))
    penalty.factor = 0.0
    assert model.fit(X, Y, **QUIET).history["adversarial"] == [0]


def test_each_output_has_its_own_sample_weights():
    net, x = mlp(), keras.Input((3,))
    both = keras.Model(
        x, {"a": layers.Identity(name="a")(net(x)), "b": layers.Dense(2, name="b")(x)}
    )
    weights = {"a": WEIGHTS, "b": WEIGHTS[::-1]}
    model = kgrad.Regularized(both, kgrad.Adversarial(1.0, epsilon=0.0))
    model.compile(loss={"a": "mse", "b": "mae"}, loss_weights={"a": 2.0, "b": 1.0})
    logs = model.evaluate(X, {"a": Y, "b": Y}, sample_weight=weights, verbose=0, return_dict=True)
    close(2 * logs["adversarial"], logs["loss"])


def test_a_penalty_of_ones_own_at_other_inputs():
    class Shifted(kgrad.GradientRegularizer):
        def per_example(self, context):
            change = context.call(context.inputs + 0.5) - context.outputs
            return ops.sum(change * context.targets, axis=1) + context.loss(2 * context.inputs)

    net = mlp()

    def loss():
        change = ops.multiply(net(X + 0.5) - net(X), Y)
        return squared_error(net)() + ops.sum(change) / 11 + squared_error(net, 2 * X)()

    expected = native_weight_gradients(net, loss)
    close(sgd_step(kgrad.Regularized(net, Shifted(1.0)), X, Y)[0], expected)


def test_a_penalty_in_training_mode_has_dropout_and_moves_only_the_seeds():
    def make():
        stack = [layers.Dense(6, "tanh"), layers.Dropout(0.5, seed=1), layers.Dense(1)]
        return keras.Sequential([keras.Input((3,)), *stack])

    (net, twin), penalty = twins(make), kgrad.GradientPenalty(1.0, target_norm=0)
    call = kgrad.jit(lambda x: penalty(net, x, training=True), jit_compile="auto")
    for _ in range(2):
        mask = to_numpy(twin.layers[1](np.ones((11, 6), "float32"), training=True))
        slopes = native_gradient(
            lambda x, m=mask: twin.layers[2](ops.multiply(twin.layers[0](x), m)), X
        )
        close(call(X), ops.sum(slopes * slopes) / 11)
    assert_state(net, state_of(twin))
    mixing = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(name="norm")])
    with pytest.raises(ValueError, match="'norm'.* mixes the rows"):
        penalty(mixing, X, training=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": -1},
        {"steps": 0},
        {"norm": 1},
        {"clip": (1, 0)},
        {"step_size": 0},
        {"logits": True},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}="):
        kgrad.Adversarial(1.0, **{"epsilon": 0.1, **settings})


def worst_loss(model, x, y, loss="mse", **settings):
    return kgrad.Adversarial(1.0, **settings)(model, x, y, loss=loss)


@pytest.mark.parametrize(
    ("pad", "value", "settings"),
    [
        (0.0, 0.8, {"random_start": True, "seed": 0, "steps": 5}),
        (-1.0, 0.8, {"clip": (0, 1)}),
        (0.0, 0.05, {"clip": (0, 1)}),
    ],
)
def test_the_masks_are_those_of_the_data(pad, value, settings):
    """In the last case the real step is moved onto the value that stands for padding."""
    parts = [keras.layers.Masking(pad), keras.layers.GlobalAveragePooling1D()]
    model, x = (
        keras.Sequential([keras.Input((3, 1)), *parts]),
        np.float32([[[value], [pad], [pad]]]),
    )
    label, expected = (0, 0.81) if value > 0.5 else (1, 1.0)
    close(worst_loss(model, x, np.full((1, 1), label), epsilon=0.1, **settings), expected)


def test_clip_moves_nothing_further_than_epsilon():
    pixel, age = keras.Input((1,)), keras.Input((1,))
    model, x = keras.Model([pixel, age], pixel + age), [np.float32([[0.5]]), np.float32([[40]])]
    close(worst_loss(model, x, np.full((1, 1), 41), epsilon=0.1, clip=(0, 1)), 0.7**2)


@pytest.mark.parametrize("gain", [10.0, 200.0])
@pytest.mark.parametrize("head", ["softmax", "sigmoid", None])
def test_a_saturated_example_is_attacked(head, gain):
    kernel = [[2 * gain]] if head == "sigmoid" else [[-gain, gain]]
    dense = keras.layers.Dense(len(kernel[0]), head, False, keras.initializers.Constant(kernel))
    loss = {
        "softmax": "sparse_categorical_crossentropy",
        "sigmoid": keras.losses.BinaryCrossentropy(),
        None: keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    }[head]
    model, ones = keras.Sequential([keras.Input((1,)), dense]), np.ones((1, 1), "float32")
    close(worst_loss(model, ones, ones, loss, epsilon=1 + 2 / gain), np.log1p(np.exp(4)), 1e-3)


def test_epsilon_and_step_size_are_set_by_a_callback_and_saved(tmp_path):
    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model = kgrad.Regularized(net, penalty := kgrad.Adversarial(1.0, epsilon=0.5))
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def schedule(epoch, _):
        penalty.epsilon, penalty.step_size = [(0.5, 0), (2.0, 0), (2.0, 1.0)][epoch]

    callbacks, x = [keras.callbacks.LambdaCallback(schedule)], np.ones((1, 1))
    logs = model.fit(x, 0 * x, epochs=3, callbacks=callbacks, **QUIET).history
    close(logs["adversarial"], [1.5**2, 3**2, 2**2])
    model.save(tmp_path / "m.keras")
    config = keras.saving.load_model(tmp_path / "m.keras").regularizers[0].get_config()
    assert (config["epsilon"], config["step_size"]) == (2, 1)
