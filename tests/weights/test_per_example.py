"""Weight gradients for each example, against one SGD step of stock Keras on each alone."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._backend import native
from kgrad._weights import per_example
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import plain_attention
from tests.helpers.data import dataset, normal
from tests.helpers.generated_models import WrongSine
from tests.helpers.models import ending, mlp

ROWS = 3


def one_step_each(model, x, y, weights=None):
    start, steps = model.get_weights(), []
    for row in range(ROWS):
        part = keras.tree.map_structure(
            lambda a, row=row: a if a is None else a[row : row + 1], (x, y, weights)
        )
        before = [weight.numpy() for weight in model.trainable_weights]
        with plain_attention():
            model.train_on_batch(*part)
        steps.append([old - new.numpy() for old, new in zip(before, model.trainable_weights)])
        model.set_weights(start)
    return [np.stack(each) for each in zip(*steps)]


def images():
    parts = [
        layers.Conv2D(4, (2, 3), strides=2, padding="same", activation="tanh"),
        layers.DepthwiseConv2D(2, depth_multiplier=2),
    ]
    parts += [
        layers.Conv2D(2, 1, groups=2, name="grouped"),
        layers.Conv2D(3, 2, dilation_rate=2, padding="same"),
    ]
    model = keras.Sequential([keras.Input((5, 6, 2)), *parts, layers.Flatten(), kgrad.Linear(2)])
    return model, normal(ROWS, 5, 6, 2), {"grouped"}


def text():
    ids, twice = keras.Input((4,), dtype="int32"), layers.Dense(4, "tanh")
    x = layers.LayerNormalization()(layers.Embedding(5, 4, "he_normal", mask_zero=True)(ids))
    x = twice(twice(x + layers.MultiHeadAttention(2, 3, use_bias=False)(x, x)))
    return (
        keras.Model(ids, layers.GRU(2, name="gru")(x)),
        np.array([[1, 1, 2, 0], [3, 4, 3, 3], [2, 0, 0, 0]]),
        {"gru"},
    )


class Tied(keras.Model):
    def __init__(self):
        super().__init__(name="odd")
        self.tied, self.frozen = (
            layers.Dense(2, use_bias=False, name="tied"),
            layers.Dense(3, trainable=False),
        )
        self.rule, self.convolution = WrongSine(name="rule"), layers.Conv1D(3, 2, padding="causal")

    def call(self, x):
        x = ops.matmul(self.rule(self.tied(self.convolution(x))), ops.transpose(self.tied.kernel))
        return self.frozen(x)[:, -1, :2]


def odd():
    model, x = Tied(), normal(ROWS, 4, 2)
    model(x)
    return model, x, {"tied", "rule"}


@pytest.mark.slow
@pytest.mark.parametrize("make", [images, text, odd])
def test_all_three_equal_a_step_on_each_example(make, monkeypatch):
    (model, x, without_formula), y, weights = make(), normal(ROWS, 2), np.array([0.5, 2, 1])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    expected, before, plans = one_step_each(model, x, y, weights), state_of(model), []
    original = per_example._make_plan
    monkeypatch.setattr(
        per_example, "_make_plan", lambda *given: plans.append(original(*given)) or plans[-1]
    )
    gradients = kgrad.weight_gradients(model, x, y, sample_weight=weights)
    assert list(gradients) == [weight.path for weight in model.trainable_weights]
    close(list(gradients.values()), expected)
    squares = sum(np.square(each).reshape(ROWS, -1).sum(1) for each in expected)
    close(kgrad.weight_gradient_norms(model, x, y, sample_weight=weights), np.sqrt(squares))
    fisher = kgrad.fisher_diagonal(model, x, y, sample_weight=weights, batch_size=2)
    close(list(fisher.values()), [np.square(each).mean(0) for each in expected], rtol=1e-3)
    assert_state(model, before)
    assert set(plans[0].value.vectorized + plans[0].value.looped) == {
        path for path in gradients if without_formula & set(path.split("/"))
    }
    assert plans[0].value.vectorized or make is not odd


@pytest.mark.parametrize("vectorizes", [True, False])
def test_weights_under_a_derivative(vectorizes, monkeypatch):
    def refuse(*_):
        raise NotImplementedError

    inputs, x, y = keras.Input((3,)), normal(ROWS, 3), normal(ROWS, 3)
    dense = layers.Dense if vectorizes else kgrad.Linear
    net = keras.Sequential([inputs, dense(4, "tanh"), layers.Dense(1, use_bias=False)])
    model = keras.Model(inputs, kgrad.Derivatives(net)(inputs)["gradient"])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    monkeypatch.setattr(
        *((per_example.ExampleGradients, "_one_row") if vectorizes else (native, "map_rows")),
        refuse,
    )
    close(list(kgrad.weight_gradients(model, x, y).values()), one_step_each(model, x, y))


def test_a_target_chosen_weights_and_one_with_no_path():
    x, inputs, norm = (
        normal(4, 3),
        keras.Input((3,)),
        layers.BatchNormalization(epsilon=1.0, name="norm"),
    )
    model = keras.Model(
        inputs, [layers.Dense(2, name="used")(norm(inputs)), layers.Dense(1, name="unused")(inputs)]
    )
    kernel = model.get_layer("used").kernel
    found = kgrad.weight_gradients(
        model, dataset(x), target=1, output=0, weights=["unused/bias", kernel, norm]
    )
    slopes = np.tile(kernel.numpy()[:, 1], (4, 1))
    expected = {
        "norm/gamma": slopes * x / 2**0.5,
        "norm/beta": slopes,
        "used/kernel": x[..., None] * [0, 1] / 2**0.5,
    }
    close(found, {**expected, "unused/bias": None})


def test_several_outputs_from_a_stream():
    inputs, x = keras.Input((2,)), normal(ROWS, 2)
    shared = layers.Dense(2, "tanh")(inputs)
    model = keras.Model(
        inputs, {"a": layers.Dense(2, "softmax")(shared), "b": layers.Dense(1)(shared)}
    )
    model.compile(
        keras.optimizers.SGD(1.0),
        {"a": "sparse_categorical_crossentropy", "b": "mse"},
        loss_weights={"a": 2.0, "b": 0.5},
    )
    y = {"a": np.array([0, 1, 1]), "b": normal(ROWS, 1)}
    close(list(kgrad.weight_gradients(model, iter([(x, y)])).values()), one_step_each(model, x, y))


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (mlp, {"loss": None}, "has no loss"),
        (mlp, {"loss": lambda y, p: ops.mean(p)}, "a value for each example"),
        (mlp, {"weights": "hiden"}, r"hidden/kernel.*Received: 'hiden'"),
        (mlp, {"target": 0}, "do not apply"),
        (lambda: ending(mlp(), lambda y: y - ops.mean(y, axis=0)), {}, "affect each other"),
    ],
)
def test_bad_input(model, keywords, message):
    with pytest.raises(ValueError, match=message):
        kgrad.weight_gradient_norms(
            model(), normal(4, 3), normal(4, 2), **{"loss": "mse", **keywords}
        )


def test_a_result_too_large_for_memory_is_refused_at_once():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(100_000)])
    with pytest.raises(MemoryError, match=r"`weights=`.*`weight_gradient_norms`"):
        kgrad.weight_gradients(model, np.ones((10**7, 1), "float32"), target=0)


def test_self_influence_sums_over_epochs_and_leaves_training_alone():
    x, y, ends, expected = normal(6, 3), normal(6, 1), [], []
    for watched in (False, True):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dropout(0.3, seed=1), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(), "mse")

        def note(epoch, logs, model=model):
            errors = 2 * (model.predict(x, verbose=0) - y)[:, 0]
            expected.append(errors**2 * (1 + np.square(x).sum(1)))

        influence = kgrad.SelfInfluence(x, y, every=2)
        callbacks = [influence if watched else keras.callbacks.LambdaCallback(on_epoch_end=note)]
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))
        model.fit(x, y, epochs=4, shuffle=False, callbacks=[*callbacks, schedule], verbose=0)
        ends.append(model.get_weights())
    close(*ends, rtol=0, atol=0)
    close(influence.scores, (0.1 + 0.05) / 2 * expected[1] + (0.1 / 3 + 0.025) / 2 * expected[3])


def test_an_embedding_with_repeated_ids_whose_upstreams_nearly_cancel():
    ids, signs = np.int32([[4, 1, 4, 0, 1], [2, 2, 2, 2, 2], [0, 3, 5, 3, 0]]), normal(10, 1)
    signs[4:6] = -signs[:2] * 1.001
    parts = [layers.Embedding(6, 2), layers.Flatten()]
    head = layers.Dense(1, None, False, keras.initializers.Constant(signs), trainable=False)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *parts, head])
    expected = np.einsum("nsk,sd->nkd", np.eye(6)[ids], signs.reshape(5, 2))
    close(list(kgrad.weight_gradients(model, ids).values()), [expected])
    close(kgrad.weight_gradient_norms(model, ids), np.sqrt((expected**2).sum((1, 2))))
    y = model.predict(ids, verbose=0) - 0.5  # The loss then has a slope of one.
    found = kgrad.fisher_diagonal(model, ids, y, loss="mse")
    close(list(found.values()), [(expected**2).mean(0)], rtol=1e-3, atol=1e-9)
