"""Other backward passes for a model that is not edited."""

import threading
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_gradient, native_weight_gradients, sgd_step
from tests.helpers.data import normal
from tests.helpers.layer_cases import flipped
from tests.helpers.models import Applied, Subclassed
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND, MODES

X = normal(5, 3)


@keras.saving.register_keras_serializable(package="tests")
def soft(upstream, inputs, outputs):
    return upstream * ops.sigmoid(inputs)


def spelt(kind):
    first, last = (
        layers.Dense(4, "relu" if kind == "argument" else None, name="first"),
        layers.Dense(2, name="last"),
    )
    relu = {
        "argument": layers.Identity(),
        "layer": layers.ReLU(),
        "op": ops.relu,
        "function": keras.activations.relu,
    }
    x = keras.Input((3,))
    model = keras.Model(x, last(relu.get(kind, layers.Activation("relu"))(first(x))))
    model = Subclassed(keras.Sequential([model])) if kind == "subclassed" else model
    model(X)
    return model


def surrogate_pass(model, upstream):
    """The input gradient and the weight gradients under `soft`, by hand."""
    w1, b1, w2, _ = model.get_weights()
    z = X @ w1 + b1
    inner = (upstream @ w2.T) / (1 + np.exp(-z))
    return inner @ w1.T, [X.T @ inner, inner.sum(0), np.maximum(z, 0).T @ upstream, upstream.sum(0)]


@pytest.mark.parametrize("kind", ["argument", "layer", "op", "function", "subclassed"])
def test_an_activation_however_it_is_spelt(kind):
    model, upstream = spelt(kind), normal(5, 2)
    overridden, before = (
        kgrad.Overridden(model, by_activation={"relu": soft}),
        native_gradient(model, X, upstream),
    )
    close(kgrad.gradient(overridden, X, upstream=upstream), surrogate_pass(model, upstream)[0])
    close(overridden(X), model(X))
    close(kgrad.gradient(model, X, upstream=upstream), before)


@pytest.mark.parametrize("mode", MODES)
def test_it_trains_in_fit(mode):
    model, y = spelt("argument"), normal(5, 2)
    expected = surrogate_pass(model, (to_numpy(model(X)) - y) / 5)[1]
    close(
        sgd_step(kgrad.Overridden(model, by_activation={"relu": soft}), X, y, **MODES[mode])[0],
        expected,
    )


@pytest.mark.parametrize("key", ["middle", "inner/middle", kgrad.Linear])
def test_a_layer_gets_another_input_gradient_and_its_weights_keep_theirs(key):
    front, middle = layers.Dense(3), kgrad.Linear(3, name="middle")
    model = keras.Sequential([keras.Input((3,)), front, keras.Sequential([middle], name="inner")])
    upstream = 2 * (to_numpy(model(X)) - X) / 15
    own = native_weight_gradients(
        middle, lambda: ops.sum(model(X) * ops.convert_to_tensor(upstream))
    )
    close(
        sgd_step(kgrad.Overridden(model, by_layer={key: flipped}), X, X)[0],
        [-X.T @ upstream, -upstream.sum(0), *own],
    )


def test_every_query_follows_the_rule():
    model = spelt("layer")
    overridden, (w1, b1, w2, _) = (
        kgrad.Overridden(model, by_activation={"relu": soft}),
        model.get_weights(),
    )
    slope = 1 / (1 + np.exp(-(X @ w1 + b1)))
    jacobian = np.einsum("ih,nh,hk->nki", w1, slope, w2)
    close(kgrad.jacobian(overridden, X), jacobian)
    close(kgrad.jvp(overridden, X, 1.0), jacobian.sum(2))
    close(kgrad.laplacian(overridden, X), np.einsum("ih,nh,hk->nk", w1**2, slope * (1 - slope), w2))
    close(kgrad.gradient(overridden, X, wrt="first", target=0), slope * w2[:, 0])
    close(kgrad.smoothgrad(overridden, X, samples=1, noise=0, target=1).values, jacobian[:, 1])
    close(kgrad.JacobianNorm(1.0)(overridden, X), np.square(jacobian).sum() / 10)
    x = keras.Input((3,))
    dense = spelt("argument")
    dense.set_weights(model.get_weights())
    nested = keras.Model(x, kgrad.Derivatives(dense, ["jacobian", "laplacian"])(x)["jacobian"])
    close(kgrad.Overridden(nested, by_activation={"relu": soft})(X), jacobian)


def test_a_rule_reaches_the_backward_solve_of_a_fixed_point():
    z, x = keras.Input((3,)), keras.Input((3,))
    step = keras.Model([z, x], layers.Rescaling(0.5, name="half")(z + x))
    model = keras.Sequential([keras.Input((3,)), kgrad.FixedPoint(step, tolerance=1e-6)])
    quarter = kgrad.Overridden(model, by_layer={"half": lambda upstream, x, y: upstream / 4})
    close(kgrad.ops.gradient(quarter, X), 1 / 3)


def test_masks_and_other_threads_are_left_alone():
    seen = []

    def pause(x):
        if seen and threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: seen.append(native_gradient(model, x_data)))
            thread.start()
            thread.join()
        return x

    spy, x_data = Applied(pause), np.array([[[1.0], [0.0]]], "float32")
    spy.supports_masking = True
    model = keras.Sequential(
        [keras.Input((2, 1)), layers.Masking(), layers.ReLU(), spy, layers.GlobalAveragePooling1D()]
    )
    seen.append(np.array([[[1.0], [0.0]]]))
    close(
        kgrad.ops.gradient(kgrad.Overridden(model, by_layer={layers.ReLU: flipped}), x_data),
        -seen[0],
    )
    close(seen[1:], seen[:1])


@ignoring("Setting backward hooks")
@pytest.mark.parametrize("rule", ["guided", "deconvnet"])
def test_the_named_rules_equal_captums_on_a_residual_network(rule):
    attr, torch = pytest.importorskip("captum.attr"), pytest.importorskip("torch")
    images, convolutions = (
        keras.Input((5, 4, 2)),
        [layers.Conv2D(2, 3, padding="same", activation=a) for a in ("relu", None)],
    )
    hidden = layers.ReLU()(convolutions[1](convolutions[0](images)) + images)
    model, x = keras.Model(images, layers.GlobalAveragePooling2D()(hidden)), normal(3, 5, 4, 2)

    class Twin(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.ReLU(), torch.nn.ReLU()

        def forward(self, x):
            def convolve(x, layer):
                return torch.conv2d(
                    x, torch.tensor(layer.kernel.numpy()).permute(3, 2, 0, 1), padding=1
                )

            return self.second(
                convolve(self.first(convolve(x, convolutions[0])), convolutions[1]) + x
            ).mean((2, 3))

    method = attr.GuidedBackprop if rule == "guided" else attr.Deconvolution
    expected = method(Twin()).attribute(torch.tensor(x).permute(0, 3, 1, 2).requires_grad_(), 1)
    overridden = kgrad.Overridden(model, by_activation={"relu": rule})
    close(kgrad.gradient(overridden, x, target=1), expected.permute(0, 2, 3, 1).numpy(force=True))
    with pytest.raises(ValueError, match="linear=False"):
        kgrad.jvp(overridden, x, 1.0)


def test_it_saves_and_exports_with_its_rules(tmp_path):
    inner = spelt("layer")
    model = kgrad.Overridden(
        keras.Sequential([keras.Input((3,)), inner, layers.Identity()]),
        by_layer={layers.Identity: flipped},
        by_activation={"relu": soft},
    )
    expected = -surrogate_pass(inner, np.ones((5, 2)))[0]
    model.save(tmp_path / "model.keras")
    close(kgrad.gradient(keras.saving.load_model(tmp_path / "model.keras"), X), expected)
    if BACKEND != "torch":
        import tensorflow as tf

        kgrad.export(model, tmp_path / "ours")
        model.export(tmp_path / "stock", verbose=False)
        ours, stock, x = (
            tf.saved_model.load(tmp_path / "ours"),
            tf.saved_model.load(tmp_path / "stock"),
            tf.constant(X),
        )
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = stock.serve(x)
        close([np.asarray(ours.gradient(x)), np.asarray(tape.gradient(y, x))], [expected] * 2)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"by_layer": {"frist": flipped}}, r"'first': 'Dense'.*Received: 'frist'"),
        ({"by_layer": {layers.LSTM: flipped}}, "'last': 'Dense'"),
        ({"by_activation": {"tanh": soft}}, r"\['linear', 'relu'\]"),
        ({"by_activation": {"relu": "lrp"}}, "guided"),
        ({"by_layer": {"last": flipped}}, r"(?s)layer 'last'.*\(\d+, 4\).*\(\d+, 2\)"),
    ],
)
def test_bad_input(rules, message):
    with pytest.raises(ValueError, match=message):
        kgrad.gradient(kgrad.Overridden(spelt("layer"), **rules), X)


ONE = np.ones((1, 1), "float32")


def scale(value, activation=None, **keywords):
    return layers.Dense(1, activation, False, keras.initializers.Constant(value), **keywords)


class Quantizer(keras.Layer):
    def call(self, z):
        self.add_loss(ops.mean(ops.square(z - ops.stop_gradient(ops.round(z)))))
        return ops.round(z)


@pytest.mark.parametrize("mode", MODES)
def test_a_layers_own_loss_still_reaches_earlier_weights(mode):
    net = keras.Sequential([keras.Input((1,)), scale(1.25), Quantizer(name="codes")])
    model = kgrad.Overridden(net, by_layer={"codes": lambda upstream, x, y: 3 * upstream})
    model.compile(keras.optimizers.SGD(1.0), "mse", **MODES[mode])
    close(model.train_on_batch(ONE, 0 * ONE), 1 + 0.25**2)
    close(1.25 - net.get_weights()[0].item(), 3 * 2 + 0.5)


def test_second_derivatives_in_the_weights_survive():
    second = scale(3.0, name="b")
    net = keras.Sequential([keras.Input((1,)), scale(2.0), second])
    model = kgrad.Overridden(net, by_layer={"b": lambda upstream, x, y: upstream * second.kernel})
    expected = np.array([[18, 24], [24, 8]])  # This is the Hessian of (a b)^2.
    close(kgrad.curvature(model, ONE, 0 * ONE, loss="mse") @ np.eye(2), expected)
    found = kgrad.ops.hvp(lambda _: ops.square(model(ONE)), net.trainable_variables, 1.0)
    close(found, expected.sum(1))
    close(list(kgrad.weight_gradients(model, ONE, 0 * ONE, loss="mse").values()), [36, 24])


def test_second_derivatives_in_a_keyword_argument_survive():
    class Product(keras.Layer):
        def call(self, x, other):
            return x * x * other

    x = keras.Input((1,))
    net = keras.Model(x, Product(name="product")(x, other=3 * x))
    model = kgrad.Overridden(net, by_layer={"product": lambda upstream, x, y: upstream * 6 * x * x})
    close(kgrad.laplacian(model, 2 * ONE), 36)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("key", ["by_layer", "by_activation"])
@pytest.mark.parametrize("kind", ["sigmoid", "softmax"])
def test_a_cross_entropy_keeps_its_logits(kind, key, mode):
    """The rule doubles the true gradient. One of the two rows is confidently wrong."""
    kernel, x = np.float32([[-1, 0]]), np.float32([[30], [0.5]])
    y = np.float32([[1, 0], [0, 1]])

    def make():
        head = layers.Dense(2, kind, False, keras.initializers.Constant(kernel), name="head")
        return keras.Sequential([keras.Input((1,)), scale(1.0), head])

    def doubled(upstream, inputs, p):
        mean = p * upstream if kind == "sigmoid" else ops.sum(p * upstream, -1, keepdims=True)
        found = 2 * p * (upstream - mean)
        return found if key == "by_activation" else ops.matmul(found, kernel.T)

    plain, losses, steps, first = make(), [], [], None
    model = kgrad.Overridden(make(), **{key: {"head" if key == "by_layer" else kind: doubled}})
    for each in (plain, model):
        loss = "binary_crossentropy" if kind == "sigmoid" else "categorical_crossentropy"
        each.compile(keras.optimizers.SGD(1.0), loss, **MODES[mode])
        if each is model:  # The loss's input gradient follows the rule as well.
            close(kgrad.loss_gradient(model, x[1:], y[1:]), 2 * first, rtol=1e-3)
        first = kgrad.loss_gradient(each, x[1:], y[1:])
        losses.append(each.train_on_batch(x, y))
        steps.append([old - new for old, new in zip((1, kernel), each.get_weights())])
    close(*losses)
    close(steps[1], [2 * steps[0][0], (1 + (key == "by_activation")) * steps[0][1]], rtol=1e-3)


def test_a_change_to_what_a_rule_reads_is_followed():
    net, settings = keras.Sequential([keras.Input((1,)), layers.ReLU()]), {"slope": 1.0}
    model = kgrad.Overridden(net, by_activation={"relu": lambda u, x, y: u * settings["slope"]})
    close(kgrad.gradient(model, ONE), 1)
    settings["slope"] = 2.0
    close(kgrad.gradient(model, ONE), 2)


def test_a_rule_that_is_not_linear_has_no_hessian():
    model = kgrad.Overridden(spelt("layer"), by_activation={"relu": "guided"})
    for kind in ("hessian", "gauss_newton"):
        with pytest.raises(ValueError, match="linear=False"):
            kgrad.curvature(model, X, normal(5, 2), loss="mse", kind=kind) @ np.ones(26)
    with pytest.raises(ValueError, match="Hessian-vector product needs.*linear=False"):
        kgrad.hvp(model, X, 1.0)


def test_a_key_that_passes_over_a_relative_says_so():
    net = keras.Sequential([keras.Input((1,)), layers.ReLU(), layers.ReLU(6), layers.ELU()])
    with pytest.warns(UserWarning, match=r"'relu'.*does not cover \['relu6'\]"):
        kgrad.Overridden(net, by_activation={"relu": soft})
    with warnings.catch_warnings(action="error", category=UserWarning):
        kgrad.Overridden(net, by_activation={"relu": soft, "relu6": soft})


def test_under_minimize_a_rule_reads_the_weights_that_are_tried():
    second = scale(-3.0, name="b")
    net = keras.Sequential([keras.Input((1,)), scale(2.0), second])
    true = {"b": lambda upstream, x, y: upstream * second.kernel}
    model, start, found = kgrad.Overridden(net, by_layer=true), net.get_weights(), []
    for each in (net, model):
        net.set_weights(start)
        each.compile(loss="mse")
        kgrad.minimize(each, ONE, 4 * ONE, max_iterations=3, verbose=0)
        found.append(net.get_weights())
    close(*found)


def test_the_frameworks_own_second_derivative_is_right_in_the_input_and_refused_in_the_weights():
    dense = layers.Dense(1, "tanh", use_bias=False)
    net = keras.Sequential([keras.Input((2,)), dense])
    model = kgrad.Overridden(net, by_layer={dense.name: lambda up, x, y: up * x})
    x, kernel = normal(3, 2), dense.kernel.numpy()

    def slope_in_weights(x):
        return native_gradient(lambda w: model.stateless_call([w], [], x)[0], kernel)

    close(slope_in_weights(x), x.T @ (1 - np.tanh(x @ kernel) ** 2))
    close(native_gradient(lambda x: native_gradient(model, x), x), 1)
    with pytest.raises(NotImplementedError, match="value_and_weight_gradient"):
        native_gradient(slope_in_weights, x)
