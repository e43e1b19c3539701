"""Each penalty's value, and the weight update that it causes, against native autodiff."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of, to_numpy
from tests.helpers.autodiff import (
    compiled,
    compiled_on_jax,
    native_gradient,
    native_jacobian,
    native_weight_gradients,
    sgd_step,
)
from tests.helpers.data import LINE_X, LINE_Y, normal
from tests.helpers.models import (
    Counter,
    Subclassed,
    ending,
    line_model,
    mlp,
    mlp_derivatives,
    text_model,
)
from tests.helpers.runtime import BACKEND, MODES

ROWS, K = 6, 3
X, Y = normal(ROWS, 7), normal(ROWS, K, seed=1)
WEIGHTS = np.linspace(0.5, 2, ROWS).astype("float32")


def squares(tensor):
    return ops.sum(ops.reshape(tensor, (ROWS, -1)) ** 2, axis=1)


def own_loss(f):
    return lambda x: ops.mean((f(x) - ops.convert_to_tensor(Y)) ** 2, axis=1)


@keras.saving.register_keras_serializable(package="tests")
class Custom(kgrad.GradientRegularizer):
    def per_example(self, context):
        radial = ops.sum(context.pullback(context.outputs) * context.inputs, axis=1)
        return radial + context.jacobian()[:, 1, 2] * context.loss_gradient()[:, 0]


# The penalty, and its value per example from the function and its Jacobian.
PENALTIES = {
    "cross_lipschitz": (
        lambda: kgrad.CrossLipschitz(0.7),
        lambda f, j: sum(squares(j[:, a] - j[:, b]) for a in range(K) for b in range(K)) / K**2,
    ),
    "jacobian_norm": (lambda: kgrad.JacobianNorm(0.7), lambda f, j: squares(j) / 2),
    "gradient_penalty": (
        lambda: kgrad.GradientPenalty(0.7),
        lambda f, j: (ops.sqrt(squares(ops.sum(j, 1))) - 1) ** 2,
    ),
    "one_sided": (
        lambda: kgrad.GradientPenalty(
            0.7, target_norm=0.5, one_sided=True, target=1, name="one_sided"
        ),
        lambda f, j: ops.relu(ops.sqrt(squares(j[:, 1])) - 0.5) ** 2,
    ),
    "r1": (
        lambda: kgrad.GradientPenalty(0.7, target_norm=0, name="r1"),
        lambda f, j: squares(ops.sum(j, 1)),
    ),
    "loss_gradient": (
        lambda: kgrad.LossGradient(0.7),
        lambda f, j: squares(native_gradient(own_loss(f), X)),
    ),
    "monotonic": (
        lambda: kgrad.Monotonic(0.7, increasing=[0, 3], decreasing=[-1], target=2),
        lambda f, j: (
            ops.relu(-j[:, 2, 0]) ** 2 + ops.relu(-j[:, 2, 3]) ** 2 + ops.relu(j[:, 2, 6]) ** 2
        ),
    ),
    "custom": (
        lambda: Custom(0.7),
        lambda f, j: (
            ops.einsum("nk,nki,ni->n", f(X), j, X)
            + j[:, 1, 2] * native_gradient(own_loss(f), X)[:, 0]
        ),
    ),
}


def network(kind, dense):
    middle = {
        "dropout": [layers.Dropout(0.4, seed=3)],
        "normalised": [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.4, seed=3)],
    }
    net = keras.Sequential(
        [
            keras.Input((7,)),
            dense(2 if kind == "narrow" else 8, "tanh"),
            *middle.get(kind, []),
            dense(K, "tanh"),
        ]
    )
    net.set_weights(
        [
            normal(*w.shape, seed=i) / 2 if w.trainable else w.numpy()
            for i, w in enumerate(net.weights)
        ]
    )
    return net


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("kind", "dense"),
    [("narrow", layers.Dense), ("dropout", kgrad.Linear), ("normalised", kgrad.Linear)],
)
def test_values_updates_and_state_match_native_autodiff(kind, dense, mode):
    reference, net = network(kind, layers.Dense), network(kind, dense)
    factors = dict(zip(PENALTIES, np.linspace(0.2, 0.9, len(PENALTIES)).tolist()))

    def terms():
        # Each call starts from the same state, so each draws the first dropout mask.
        def run(x, training):
            state = [v.value for v in reference.non_trainable_variables]
            return reference.stateless_call(
                [v.value for v in reference.trainable_variables], state, x, training=training
            )[0]

        def f(x):
            return run(x, training=kind != "normalised")

        jacobian = native_jacobian(f, X, K)
        per_example = {
            name: factors[name] * formula(f, jacobian) for name, (_, formula) in PENALTIES.items()
        }
        per_example["loss"] = sum(per_example.values()) + own_loss(lambda x: run(x, True))(X)
        return {
            name: ops.mean(ops.multiply(values, WEIGHTS)) for name, values in per_example.items()
        }

    penalties = [make() for make, _ in PENALTIES.values()]
    for penalty in penalties:
        penalty.factor = factors[penalty.name]
    implied, logs = sgd_step(
        kgrad.Regularized(net, penalties), X, Y, fit={"sample_weight": WEIGHTS}, **MODES[mode]
    )
    # XLA draws other dropout masks from the same seed, so the reference is compiled alike.
    wrap = compiled_on_jax if mode != "xla" else lambda f: compiled(f, xla=True)
    close(logs, wrap(terms)())
    close(implied, native_weight_gradients(reference, lambda: terms()["loss"], wrap))
    reference(X, training=True)
    close(
        [v.numpy() for v in net.non_trainable_variables],
        [v.numpy() for v in reference.non_trainable_variables],
    )


@pytest.mark.parametrize("name", PENALTIES)
def test_each_penalty_called_directly(name):
    make, formula = PENALTIES[name]
    net, penalty = network("normalised", layers.Dense), make()
    before = state_of(net)

    def expected():
        return 0.7 * ops.mean(formula(net, native_jacobian(net, X, K)))

    close(penalty(net, X, Y, loss="mse"), expected())
    close(
        native_weight_gradients(net, lambda: penalty(net, X, Y, loss="mse")),
        native_weight_gradients(net, expected),
    )
    assert_state(net, before)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("mode", MODES)
def test_one_step_on_a_line(mode, policy):
    keras.config.set_dtype_policy(policy)
    model, optimizer = line_model(), keras.optimizers.SGD(0.01)
    if policy != "float32":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
    model.compile(optimizer, "mse", **MODES[mode])
    logs = model.fit(LINE_X, LINE_Y, verbose=0).history
    tolerance = {"rtol": 1e-5 if policy == "float32" else 2e-3}
    close(logs, {"loss": [10.625], "gradient_penalty": [2.5]}, **tolerance)
    close(model.model.get_weights()[0], 0.525, **tolerance)
    expected = np.mean((0.525 * LINE_X - LINE_Y) ** 2) + 10 * 0.525**2
    close(model.evaluate(LINE_X, LINE_Y, verbose=0)[0], expected, **tolerance)


def test_cross_lipschitz_is_the_sum_over_pairs():
    net = mlp(7, 4, head="softmax")
    jacobian = mlp_derivatives(net, X)[0]
    pairs = sum(
        np.sum((jacobian[:, a] - jacobian[:, b]) ** 2)
        for a, b in itertools.combinations(range(4), 2)
    )
    close(ROWS * 4**2 / 2 * kgrad.CrossLipschitz(1.0, logits=True)(net, X), pairs)


def test_a_gradient_of_exactly_zero_gives_finite_updates():
    net = keras.Sequential([keras.Input((7,)), layers.Dense(1, kernel_initializer="zeros")])
    implied, logs = sgd_step(kgrad.Regularized(net, [kgrad.GradientPenalty(1.0)]), X, 0 * Y[:, :1])
    close([implied, logs["gradient_penalty"]], [[0, 0], 1])


@pytest.mark.parametrize("kind", [kgrad.CrossLipschitz, kgrad.JacobianNorm])
def test_probes_are_unbiased_fresh_and_seeded(kind):
    net, x = network("narrow", layers.Dense), np.repeat(X[:1], 2000, axis=0)
    exact = to_numpy(kind(1.0)(net, x))
    penalty = kind(1.0, num_probes=2, seed=5)
    first, second = (to_numpy(penalty(net, x)) for _ in range(2))
    # The rows are all alike, so only probes that differ by row can average out.
    close([first, second], [exact, exact], rtol=0.06)
    assert first != second and first == to_numpy(kind(1.0, num_probes=2, seed=5)(net, x))


@pytest.mark.parametrize("mode", MODES)
def test_probed_updates_approach_the_exact_ones_and_change_each_step(mode):
    x, y = np.tile(X, (300, 1)), np.tile(Y, (300, 1))
    exact, _ = sgd_step(
        kgrad.Regularized(network("wide", layers.Dense), [kgrad.CrossLipschitz(5.0)]), x, y
    )
    model = kgrad.Regularized(
        network("wide", kgrad.Linear), [kgrad.CrossLipschitz(5.0, num_probes=4, seed=0)]
    )
    probed, _ = sgd_step(model, x, y, **MODES[mode])
    close(probed, exact, atol=0.05 * max(np.abs(gradient).max() for gradient in exact))
    model.optimizer.learning_rate = 0.0
    values = model.fit(x, y, epochs=2, batch_size=len(x), shuffle=False, verbose=0).history[
        "cross_lipschitz"
    ]
    assert values[0] != values[1]


def test_an_embedding_regularizes_a_text_model_beside_a_penalty_elsewhere():
    net, ids, y = text_model(), np.array([[1, 2, 0], [3, 4, 5]]), normal(2, 1)
    embed, pool, head = net.layers

    def loss():
        kept = (ids > 0).astype("float32")[..., None]
        pooled = ops.sum(
            ops.multiply(ops.take(embed.embeddings, ids, axis=0), kept), 1
        ) / ops.convert_to_tensor(kept.sum(1))
        slope = ops.sum(native_gradient(head, pooled) ** 2, axis=1)
        return ops.mean((head(pooled) - ops.convert_to_tensor(y)) ** 2) + ops.mean(
            ops.divide(slope, kept.sum((1, 2))) + slope
        )

    expected = native_weight_gradients(net, loss)
    model = kgrad.Regularized(
        net, [kgrad.JacobianNorm(2.0, wrt="embed"), kgrad.JacobianNorm(2.0, wrt=pool.name)]
    )
    implied, logs = sgd_step(model, ids, y)
    close(implied, expected)
    assert sorted(logs) == ["jacobian_norm", "jacobian_norm_1", "loss"]


def test_several_inputs_and_outputs():
    z, a = keras.Input((1,), name="z"), keras.Input((2,), name="a")
    first = layers.Rescaling(3.0, name="first")(z)
    second = layers.Dense(1, name="second", kernel_initializer="ones")(a * z)
    x, y = {"z": X[:, :1], "a": X[:, 1:3]}, {"first": Y[:, :1], "second": Y[:, 1:2]}
    penalties = [
        kgrad.Monotonic(1.0, decreasing="z", output="first"),
        kgrad.JacobianNorm(2.0, output="second", wrt="a"),
        kgrad.LossGradient(1.0, wrt="z"),
    ]
    model = kgrad.Regularized(keras.Model([z, a], [first, second]), penalties)
    model.compile(
        "sgd",
        {"first": "mse", "second": keras.losses.MeanSquaredError()},
        loss_weights={"first": 1.0, "second": 0.5},
        metrics={"second": "mae"},
    )
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    total = x["a"].sum(1, keepdims=True)
    slope = 6 * (3 * x["z"] - y["first"]) + total * (total * x["z"] - y["second"])
    close(
        [logs["monotonic"], logs["jacobian_norm"], logs["loss_gradient"]],
        [9, 2 * np.mean(x["z"] ** 2), np.mean(slope**2)],
    )
    assert {"first_loss", "second_loss", "second_mae"} < set(logs)


def test_the_loss_gradient_does_not_saturate_with_the_softmax():
    net = keras.Sequential(
        [keras.Input((2,)), layers.Dense(2, "softmax", kernel_initializer="identity")]
    )
    x, y = np.array([[0.0, 40.0]]), np.array([0])
    value = kgrad.LossGradient(1.0)(net, x, y, loss="sparse_categorical_crossentropy")
    loss = keras.losses.SparseCategoricalCrossentropy()
    close(value, ops.sum(native_gradient(lambda v: loss(y, net(v)), x.astype("float32")) ** 2))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sequential", "functional", "subclassed"])
def test_with_a_factor_of_zero_everything_is_as_for_the_bare_model(kind):
    labels, runs = np.arange(ROWS * 2).reshape(ROWS, 2) % 2, []
    ids = np.array([[1, 2], [3, 0], [4, 5], [6, 0], [7, 8], [2, 2]])
    for wrap in (
        lambda net: net,
        lambda net: kgrad.Regularized(net, [kgrad.CrossLipschitz(0.0, wrt="embed")]),
    ):
        keras.utils.set_random_seed(0)
        parts = [layers.Embedding(9, 3, mask_zero=True, name="embed"), layers.Dropout(0.3)]
        parts += [layers.Dense(2, "softmax", kernel_regularizer="l2", activity_regularizer="l1")]
        net = keras.Sequential(parts)
        if kind == "functional":
            inputs = keras.Input((2,), dtype="int32")
            net = keras.Model(inputs, net(inputs))
        net = Subclassed(net) if kind == "subclassed" else net
        net(ids)
        model = wrap(net)
        model.compile(
            keras.optimizers.Adam(0.1, gradient_accumulation_steps=2),
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
        keras.utils.set_random_seed(1)
        history = model.fit(
            ids,
            labels,
            batch_size=4,
            epochs=2,
            validation_data=(ids, labels),
            shuffle=False,
            verbose=0,
        ).history
        runs.append(
            [
                {k: v for k, v in history.items() if "lipschitz" not in k},
                net.get_weights(),
                model.predict(ids, verbose=0),
            ]
        )
    close(*runs)


def test_class_weights_weigh_the_penalty():
    net, labels = mlp(7, 2), np.arange(ROWS) % 2
    per_example = (mlp_derivatives(net, X)[0] ** 2).sum((1, 2))
    model = kgrad.Regularized(net, kgrad.JacobianNorm(2.0))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    _, logs = sgd_step(model, X, labels, loss=loss, fit={"class_weight": {0: 1.0, 1: 3.0}})
    close(logs["jacobian_norm"], np.mean(per_example * (1 + 2 * labels)))


def test_penalties_share_one_pass_and_predict_pays_nothing():
    pulls, counter = [], Counter()

    @kgrad.custom_gradient
    def spy(x):
        return x * 1, lambda upstream: pulls.append(1) or upstream

    def count(*penalties):
        net = Subclassed(keras.Sequential([keras.Input((7,)), counter, layers.Dense(K)]), spy)
        model = kgrad.Regularized(net, penalties)
        model.compile("sgd", "mse", run_eagerly=True)
        model.test_on_batch(X, Y)
        calls, pulls[:] = counter.calls, []
        model.test_on_batch(X, Y)
        counts = counter.calls - calls, len(pulls)
        pulls.clear()
        model.predict_on_batch(X)
        assert not pulls
        return counts

    one = count(kgrad.JacobianNorm(1.0))
    assert one[0] == 1 and count(kgrad.JacobianNorm(1.0), kgrad.CrossLipschitz(1.0)) == one


def test_a_callback_changes_the_factor_with_no_retrace():
    counter, penalty, seen = Counter(), kgrad.GradientPenalty(1.0, target_norm=0), []
    model = kgrad.Regularized(keras.Sequential([counter, line_model().model]), [penalty])

    def schedule(epoch, logs):
        penalty.factor = 4.0 * epoch
        seen.append(counter.calls)

    model.compile(keras.optimizers.SGD(0.0), "mse")
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=schedule)
    history = model.fit(LINE_X, LINE_Y, epochs=3, callbacks=[callback], verbose=0).history
    close(history["gradient_penalty"], [0, 1, 2])
    assert counter.calls == seen[1] or BACKEND == "torch"  # torch does not trace.


def resumable():
    keras.utils.set_random_seed(0)
    model = kgrad.Regularized(
        network("normalised", kgrad.Linear), [kgrad.CrossLipschitz(0.5, num_probes=1, seed=2)]
    )
    model.compile("adam", "mse")
    return model


@pytest.mark.slow
def test_a_resumed_run_continues_as_the_unbroken_one(tmp_path):
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, "validation_data": (X, Y)}
    unbroken = resumable()
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    unbroken.fit(X, Y, epochs=3, callbacks=[checkpoint], **options)
    resumed = keras.saving.load_model(tmp_path / "1.keras")
    resumed.fit(X, Y, epochs=3, initial_epoch=1, **options)
    close(resumed.get_weights(), unbroken.get_weights(), rtol=1e-6, atol=1e-7)

    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        resumable().fit(
            X,
            Y,
            epochs=3,
            callbacks=[backup, keras.callbacks.LambdaCallback(on_epoch_begin=crash)],
            **options,
        )
    restored = resumable()
    assert restored.fit(X, Y, epochs=3, callbacks=[backup], **options).epoch == [2]
    close(restored.get_weights(), unbroken.get_weights(), rtol=1e-6, atol=1e-7)


def test_early_stopping_and_callbacks_see_through_the_wrapper():
    net, dydx = mlp(7, K), kgrad.InputGradient(X)
    model = kgrad.Regularized(net, [kgrad.JacobianNorm(0.1)])
    model.compile("sgd", "mse")
    stop = keras.callbacks.EarlyStopping(
        "val_loss", mode="max", patience=1, restore_best_weights=True
    )
    history = model.fit(
        X, Y, epochs=5, validation_data=(X, Y), callbacks=[dydx, stop], verbose=0
    ).history
    close(
        model.evaluate(X, Y, verbose=0), [history["val_loss"][0], history["val_jacobian_norm"][0]]
    )
    close(dydx.gradients, mlp_derivatives(net, X)[0].sum(1))


def test_a_direct_call_keeps_the_losses_of_the_last_pass():
    net = ending(mlp(), layers.Dense(1, activity_regularizer="l2"))
    net(X[:, :3])
    before = to_numpy(net.losses)
    kgrad.GradientPenalty(1.0)(net, 2 * X[:, :3])
    close(net.losses, before)
    assert len(before) == 1


def test_probes_never_repeat_silently_in_compiled_code():
    net, penalty = mlp(7, K), kgrad.JacobianNorm(1.0, num_probes=1)
    step = compiled(lambda x: penalty(net, x))
    if BACKEND == "jax":
        with pytest.raises(ValueError, match="same numbers"):
            step(X)
    else:
        assert len({to_numpy(step(X)).item() for _ in range(3)}) > 1


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (lambda: kgrad.CrossLipschitz(1.0, target=0), "at least two"),
        (lambda: kgrad.Monotonic(1.0, increasing=[7], target=0), "0 to 6"),
        (lambda: kgrad.Monotonic(1.0, increasing=["age"], target=0), r"\['features'\].*'age'"),
        (lambda: kgrad.Monotonic(1.0, increasing=[6], decreasing=[-1], target=0), "listed once"),
        (lambda: kgrad.Monotonic(1.0, increasing=[0]), "needs `target`"),
        (lambda: kgrad.JacobianNorm(1.0, wrt="nowhere"), "`wrt` must name"),
        (lambda: kgrad.GradientPenalty(1.0, target=3), "target=3"),
        (
            lambda: type("Flat", (Custom,), {"per_example": lambda _, c: c.gradient()})(1.0),
            "one value per example",
        ),
    ],
)
def test_a_penalty_that_does_not_fit_fails_before_the_first_update(penalty, message):
    net = mlp(7, K)
    before = state_of(net)
    with pytest.raises(ValueError, match=f"(?s){message}"):
        sgd_step(kgrad.Regularized(net, [penalty()]), X, Y)
    assert_state(net, before)


class OwnStep(Subclassed):
    def train_step(self, *args):
        return super().train_step(*args)


class OwnLoss(Subclassed):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def clipped():
    return keras.Sequential([keras.Input((7,)), kgrad.GradientClip(norm=1.0)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kgrad.JacobianNorm(-1.0), "factor=-1.0"),
        (lambda: kgrad.JacobianNorm(float("nan")), "factor=nan"),
        (lambda: setattr(kgrad.JacobianNorm(1.0), "factor", float("inf")), "factor=inf"),
        (lambda: kgrad.JacobianNorm(1.0, num_probes=0), "num_probes=0"),
        (lambda: kgrad.Monotonic(1.0), "needs a feature"),
        (lambda: kgrad.LossGradient(1.0, logits=True), "do not apply"),
        (lambda: kgrad.LossGradient(1.0)(mlp(7), X), "needs targets and a loss"),
        (lambda: kgrad.JacobianNorm(1.0, num_probes=1)(clipped(), X), "linear=False"),
        (lambda: kgrad.Regularized(OwnStep(mlp()), []), "own `train_step`"),
        (lambda: kgrad.Regularized(OwnLoss(mlp()), []), "own `compute_loss`"),
        (lambda: kgrad.Regularized(mlp(), [keras.regularizers.L2()]), "GradientRegularizer"),
        (
            lambda: layers.Dense(1, activity_regularizer=kgrad.JacobianNorm(1.0))(X),
            "kgrad.Regularized",
        ),
        (
            lambda: sgd_step(
                keras.Sequential([layers.Dense(K, kernel_regularizer=kgrad.JacobianNorm(1.0))]),
                X,
                Y,
            ),
            "kgrad.Regularized",
        ),
        (
            lambda: sgd_step(
                kgrad.Regularized(text_model(), [kgrad.JacobianNorm(1.0)]),
                np.ones((2, 2), int),
                Y[:2, :1],
            ),
            "'tokens'.*wrt='embed'",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}"):
        call()


class ByMode(keras.Layer):
    def __init__(self, in_training):
        super().__init__()
        self.in_training = in_training

    def call(self, x, training=False):
        return self.in_training(x) if training else x


def test_a_layer_is_probed_in_the_mode_in_which_it_runs():
    def network(in_training):
        first = layers.Dense(1, kernel_initializer="ones")
        return keras.Sequential([keras.Input((1,)), first, ByMode(in_training)])

    def penalty_in_fit(net):
        model = kgrad.Regularized(net, [kgrad.JacobianNorm(1.0)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model.fit(normal(4, 1), normal(4, 1), verbose=0).history["jacobian_norm"][0]

    close(penalty_in_fit(network(lambda x: 3 * x)), 9 / 2)
    # As with batch normalisation, only the pass of inference has a slope for each row.
    mixing = network(lambda x: x - ops.mean(x, axis=0))
    close(penalty_in_fit(mixing), 1 / 2)
    with pytest.raises(ValueError, match="mixes the rows of a batch in training"):
        kgrad.JacobianNorm(1.0)(mixing, normal(4, 1), training=True)
