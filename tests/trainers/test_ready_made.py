"""`SharpnessAware` and `MultiTask`, against native gradients that NumPy combines."""

import ast
import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kgrad
from tests.helpers.assertions import close, state_of, to_numpy
from tests.helpers.autodiff import native_gradient, native_weight_gradients, sgd_step
from tests.helpers.data import normal
from tests.helpers.devices import two_devices
from tests.helpers.models import mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND, MODES, ROOT
from tests.helpers.trainers import QUIET, X, Y, squared_error, twins

WEIGHTS = np.abs(normal(11))


def flat(arrays):
    return np.concatenate(arrays, axis=None).astype("float64")


def sharp_gradients(net, loss, rho, adaptive=False):
    weights, gradients = net.trainable_weights, native_weight_gradients(net, loss)
    start = [weight.numpy() for weight in weights]
    sizes = [np.abs(value) if adaptive else 1 for value in start]
    norm = np.linalg.norm(flat([size * g for size, g in zip(sizes, gradients)]))
    for weight, value, size, gradient in zip(weights, start, sizes, gradients):
        weight.assign(value + rho * size**2 * gradient / norm)
    gradients = native_weight_gradients(net, loss)
    for weight, value in zip(weights, start):
        weight.assign(value)
    return gradients


@pytest.mark.parametrize(("mode", "adaptive"), list(zip([*MODES] * 2, [False, True, False])))
def test_sharpness_aware_with_weights_a_regularizer_and_a_penalty(mode, adaptive):
    net, x = mlp(), ops.convert_to_tensor(X)
    net.layers[0].kernel.regularizer = keras.regularizers.L2(0.1)

    def penalty():
        squares = ops.sum(ops.square(native_gradient(net, x)), axis=1)
        return 0.3 * ops.mean(ops.multiply(squares, WEIGHTS))

    def loss():
        decay = 0.1 * ops.sum(ops.square(net.layers[0].kernel))
        return keras.losses.MeanSquaredError()(Y, net(x), WEIGHTS) + decay + penalty()

    expected = sharp_gradients(net, loss, 0.4, adaptive)
    at_start = to_numpy({"loss": loss(), "gradient_penalty": penalty()})
    inner = kgrad.Regularized(net, kgrad.GradientPenalty(0.3, target_norm=0))
    model = kgrad.SharpnessAware(inner, rho=0.4, adaptive=adaptive)
    found = sgd_step(model, X, Y, fit={"sample_weight": WEIGHTS}, **MODES[mode])
    close(found, (expected, at_start), atol=1e-4)


def test_sharpness_aware_has_the_state_and_the_masks_of_one_pass():
    def make():
        stack = [layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.4, seed=1)]
        return keras.Sequential([keras.Input((3,)), *stack, layers.Dense(2)])

    net, twin = twins(make)
    expected = sharp_gradients(twin, squared_error(twin, training=True), 0.3)
    found, logs = sgd_step(kgrad.SharpnessAware(net, rho=0.3), X, Y, metrics=["mae"])
    close(found, expected, atol=1e-4)
    close(logs, sgd_step(twin, X, Y, metrics=["mae"])[1])
    close(*([v.numpy() for v in each.non_trainable_variables] for each in (net, twin)))


def test_sharpness_aware_stays_at_a_minimum():
    net = keras.Sequential([layers.Dense(2, kernel_initializer="zeros")])
    model = kgrad.SharpnessAware(net)
    model.compile("sgd", "mse")
    model.fit(X, 0 * Y, **QUIET)
    close(net.get_weights(), [0, 0])


def heads(count=3):
    """A trunk that all heads share, a layer that the first two share, and a regularizer."""
    x = keras.Input((3,))
    trunk = layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.1), name="trunk")(x)
    sources = [layers.Dense(4, "tanh", name="pair")(trunk)] * 2 + [trunk]
    return keras.Model(x, [layers.Dense(2, name=n)(s) for n, s in zip("abc"[:count], sources)])


TARGETS, FACTORS = [3 * Y, -3 * Y[::-1], normal(11, 2, seed=3)], [1.0, 0.5, 2.0]


def pcgrad(rows, orders):
    total = 0
    for row, order in zip(rows, orders):
        for other in rows[list(order)]:
            row = row - min(row @ other, 0) / (other @ other) * other
        total = total + row
    return total


def config(rows):
    direction = np.linalg.pinv(rows / np.linalg.norm(rows, axis=1, keepdims=True)).sum(1)
    direction /= np.linalg.norm(direction)
    return (rows @ direction).sum() * direction


@keras.saving.register_keras_serializable("tests")
def inverse_norms(gram):
    return ops.rsqrt(ops.diagonal(gram))


@pytest.mark.parametrize(
    ("method", "mode"), list(zip(["pcgrad", "config", "norm", inverse_norms], [*MODES][::-1] * 4))
)
def test_multi_task(method, mode):
    net = heads()
    is_shared = flat([np.full(w.shape, w.path[:4] in "trunk pair") for w in net.weights]) > 0
    by_task = [
        factor * flat(native_weight_gradients(net, squared_error(lambda x, k=k: net(x)[k], X, y)))
        for k, (y, factor) in enumerate(zip(TARGETS, FACTORS))
    ]
    rows, added = np.array(by_task), flat(native_weight_gradients(net, lambda: sum(net.losses)))
    shared, options = rows[:, is_shared], {"loss": ["mse"] * 3, "loss_weights": FACTORS}
    norms = np.linalg.norm(shared, axis=1)
    cosines = shared @ shared.T / np.outer(norms, norms)
    assert cosines.min() < -0.05
    twin = heads()
    twin.set_weights(net.get_weights())
    found, logs = sgd_step(
        kgrad.MultiTask(net, method=method), X, TARGETS, **options, **MODES[mode]
    )
    close(logs, {**sgd_step(twin, X, TARGETS, **options)[1], "gradient_cosine": cosines.min()})
    found = flat(found) - added
    if method == "norm":
        whole = np.linalg.norm(rows, axis=1)
        return close(found, (0.9 + 0.1 * whole.mean() / whole) @ rows, atol=1e-4)
    close(found[~is_shared], rows.sum(0)[~is_shared], atol=1e-4)
    if method != "pcgrad":
        expected = config(shared) if method == "config" else (1 / norms) @ shared
        return close(found[is_shared], expected, atol=1e-4)
    others = [itertools.permutations({0, 1, 2} - {task}) for task in range(3)]
    errors = [found[is_shared] - pcgrad(shared, each) for each in itertools.product(*others)]
    assert np.abs(errors).max(1).min() < 1e-4


def linear_tasks(slopes, method):
    """The step of a shared weight vector, for tasks with these gradients, and the cosine."""
    x = keras.Input((1,))
    shared = layers.Dense(2, use_bias=False, kernel_initializer="zeros")(x)
    outputs = [layers.Identity()(shared) for _ in slopes]
    targets = [np.array([slope], "float32") for slope in slopes]
    model = kgrad.MultiTask(keras.Model(x, outputs), method=method)
    losses = [lambda y, p: ops.sum(y * p, axis=1)] * len(slopes)
    (step,), logs = sgd_step(model, np.ones((1, 1)), targets, loss=losses)
    return step[0], logs["gradient_cosine"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slopes", "expected", "cosine"),
    [
        ([[1, 2], [2, 4]], {"pcgrad": [3, 6], "config": [3, 6]}, 1),
        ([[1, 2], [-3, -6]], {"pcgrad": [0, 0], "config": [0, 0], "norm": [-1.8, -3.6]}, -1),
        ([[1, 2], [0, 0]], {"pcgrad": [1, 2], "config": [1, 2], "norm": [1, 2]}, 1),
        ([[0, 0], [0, 0]], {"config": [0, 0], "norm": [0, 0]}, 1),
        ([[1, 2]], {"pcgrad": [1, 2], "config": [1, 2], "norm": [1, 2]}, 1),
    ],
    ids=["parallel", "opposite", "one zero", "all zero", "one task"],
)
def test_degenerate_tasks(slopes, expected, cosine):
    for method, step in expected.items():
        close(linear_tasks(slopes, method), (step, cosine))


def test_a_task_that_reaches_no_shared_weight_keeps_its_gradient():
    def make():
        x = keras.Input((3,))
        trunk = layers.Dense(4, "tanh")(x)
        return keras.Model(
            x, [layers.Dense(2, name=n)(s) for n, s in zip("abc", [trunk, trunk, x])]
        )

    net, twin = twins(make)
    found, _ = sgd_step(kgrad.MultiTask(net, method="config"), X, TARGETS, loss=["mse"] * 3)
    assert np.isfinite(flat(found)).all()
    close(found[2:], sgd_step(twin, X, TARGETS, loss=["mse"] * 3)[0][2:])


def penalized(net):
    return kgrad.Regularized(net, kgrad.JacobianNorm(0.1, num_probes=1, seed=0, output="a"))


WRAPPERS = {
    "sharpness": lambda net: kgrad.SharpnessAware(penalized(net), rho=0.2, adaptive=True),
    "pcgrad": lambda net: kgrad.MultiTask(penalized(net), seed=1),
    "norm": lambda net: kgrad.MultiTask(net, method="norm"),
    "a function": lambda net: kgrad.MultiTask(net, method=inverse_norms),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_saved_run_goes_on(name, tmp_path):
    model, fresh = (WRAPPERS[name](heads()) for _ in range(2))
    for each in (model, fresh):
        each.compile("adam", ["mse"] * 3)
    model.fit(X, TARGETS, **QUIET)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    close(*([v.numpy() for v in m.variables + m.optimizer.variables] for m in (fresh, model)))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    close(*([each.fit(X, TARGETS, **QUIET).history, state_of(each)] for each in (loaded, model)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [kgrad.SharpnessAware, lambda net: kgrad.MultiTask(net, method="norm")]
)
def test_an_overflow_in_float16_is_skipped(wrap):
    net = heads(2)
    keras.config.set_dtype_policy("mixed_float16")
    half = heads(2)
    half.set_weights(net.get_weights())
    model, exact = wrap(half), wrap(net)
    model.compile(keras.optimizers.LossScaleOptimizer(SGD(0.1), 2.0**19), ["mse"] * 2)
    model.fit(X, TARGETS[:2], epochs=6, **QUIET)
    steps = int(model.optimizer.iterations.numpy())
    assert 0 < steps < 6
    exact.compile(SGD(0.1), ["mse"] * 2)
    exact.fit(X, TARGETS[:2], epochs=steps, **QUIET)
    close(half.get_weights(), net.get_weights(), atol=2e-3)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="needs logical devices")
@pytest.mark.parametrize("wrap", [kgrad.SharpnessAware, kgrad.MultiTask])
def test_two_devices(wrap):
    def run():
        keras.utils.set_random_seed(0)
        model = wrap(kgrad.Regularized(heads(2), kgrad.LossGradient(0.1)))
        model.compile(SGD(0.1), ["mse"] * 2)
        logs = model.fit(X[:10], [y[:10] for y in TARGETS[:2]], **QUIET).history
        return logs, model.get_weights()

    expected = run()
    with two_devices():
        close(run(), expected)


def test_queries_callbacks_and_export_see_the_model(tmp_path):
    net = mlp()
    model, callbacks = kgrad.SharpnessAware(net), [kgrad.InputGradient(), kgrad.GradientMonitor()]
    model.compile(SGD(0.1), "mse")
    logs = model.fit(X, Y, callbacks=[*callbacks, kgrad.SelfInfluence(X, Y)], **QUIET).history
    slopes = mlp_derivatives(net, X)[0].sum(1)
    close([callbacks[0].gradients, kgrad.gradient(model, X, wrt="features")], [slopes] * 2)
    norm = np.linalg.norm(flat(native_weight_gradients(net, squared_error(net))))
    close(logs["gradient_norm"], [norm])
    close(
        kgrad.loss_gradient(model, X, Y), 11 * native_gradient(lambda x: squared_error(net, x)(), X)
    )
    if BACKEND == "tensorflow":
        import tensorflow as tf

        kgrad.export(model, tmp_path / "saved", verbose=False)
        served = tf.saved_model.load(tmp_path / "saved")
        close(served.gradient(X), slopes)


def test_a_penalty_belongs_to_the_call_whose_outputs_are_given():
    class TwoCalls(kgrad.ModelTrainer):
        def training_step(self, data):
            def loss():
                y_pred = self(data[0])
                self(2 * data[0])
                return self.compute_loss(*data, y_pred)

            return {"loss": self.update(loss)}

    first, second = (kgrad.Regularized(net, kgrad.GradientPenalty(1.0)) for net in twins())
    close(sgd_step(TwoCalls(first), X, Y), sgd_step(second, X, Y))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kgrad.SharpnessAware(mlp(), rho=-1), "rho=-1"),
        (lambda: kgrad.SharpnessAware(layers.Dense(1)), "must be a `keras.Model`"),
        (lambda: kgrad.SharpnessAware(kgrad.MultiTask(mlp())), "its own `train_step`"),
        (lambda: kgrad.MultiTask(mlp(), method="mgda"), "method='mgda'"),
        (
            lambda: sgd_step(kgrad.MultiTask(mlp(), method=lambda gram: gram), X, Y),
            "one weight for",
        ),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("name", ["sharpness_aware", "multi_task"])
def test_they_use_only_public_names(name):
    nodes = list(ast.walk(ast.parse((ROOT / "kgrad" / "trainers" / f"{name}.py").read_text())))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("kgrad")]
    assert {a.name for n in imports for a in n.names} <= {*kgrad.__all__, *kgrad.ops.__all__}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.value for node in nodes if isinstance(node, ast.Constant)}  # As in `vars(self)`.
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {attribute for attribute in used if attribute.startswith("_")} <= own
