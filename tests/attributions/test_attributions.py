import sys

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kgrad
from kgrad._attributions.quadrature import gauss_legendre
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import dataset, normal
from tests.helpers.models import Subclassed, mlp, mlp_derivatives, square, text_model, two_inputs
from tests.helpers.noise import ignoring

X = normal(5, 3)


def function_model(f, width):
    return keras.Sequential([keras.Input((width,)), layers.Lambda(f)])


@pytest.mark.filterwarnings("ignore:In 1 of 1 rows")
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: ops.relu(ops.relu(x[:, 0]) - 1 - ops.relu(x[:, 1])), [3.0, 1.0], [1.5, -0.5]),
        (lambda x: ops.relu(ops.relu(x[:, 0] - 1) - ops.relu(x[:, 1])), [3.0, 1.0], [1.5, -0.5]),
        (lambda x: 1 - ops.relu(1 - x), [2.0], [1.0]),
    ],
)
def test_the_examples_of_the_integrated_gradients_paper(f, x, expected):
    result = kgrad.integrated_gradients(function_model(f, len(x)), [x])
    close(result.values, np.array([expected]), atol=0.05)


def convolutional(data_format="channels_last"):
    shape = (6, 4, 2) if data_format == "channels_last" else (2, 6, 4)
    convolution = layers.Conv2D(
        3, 3, activation="tanh", bias_initializer="ones", data_format=data_format
    )
    return keras.Sequential(
        [keras.Input(shape), convolution, layers.Flatten(), layers.Dense(3, "softmax")]
    )


@pytest.mark.parametrize("make", [lambda: mlp(3, 3, head="softmax"), convolutional])
@pytest.mark.parametrize("general", [False, True])
def test_integrated_gradients_against_native_autodiff(make, general):
    net = make()
    x, baseline = (normal(5, *net.input_shape[1:], seed=seed) for seed in (0, 1))
    chosen = np.eye(3, dtype="float32")[net.predict(x, verbose=0).argmax(1)]
    nodes, weights = np.polynomial.legendre.leggauss(7)
    mean = sum(
        weight
        / 2
        * to_numpy(
            native_gradient(
                net, (baseline + (node + 1) / 2 * (x - baseline)).astype("float32"), chosen
            )
        )
        for node, weight in zip(nodes, weights)
    )
    change = ((net.predict(x, verbose=0) - net.predict(baseline, verbose=0)) * chosen).sum(1)
    for batch_size in (None, 3):
        result = kgrad.integrated_gradients(
            Subclassed(net) if general else net,
            x,
            baseline=baseline,
            steps=7,
            batch_size=batch_size,
        )
        close(result.values, mean * (x - baseline))
        close(result.delta, result.values.reshape(5, -1).sum(1) - change)


@ignoring("In .* rows the integrated gradients miss")
def test_integrated_gradients_agree_with_captum():
    torch = pytest.importorskip("torch")
    captum = pytest.importorskip("captum.attr")
    model = mlp(3, 4, hidden=16, activation="relu")
    w1, b1, w2, b2 = (torch.tensor(weight) for weight in model.get_weights())
    peer = captum.IntegratedGradients(lambda x: torch.relu(x @ w1 + b1) @ w2 + b2)
    expected = peer.attribute(torch.tensor(X), target=2, n_steps=32, method="gausslegendre")
    close(kgrad.integrated_gradients(model, X, target=2, steps=32).values, expected)


def test_baselines_dicts_text_and_streams():
    for baseline in (0.5, X[0], X[:1]):
        close(
            kgrad.integrated_gradients(
                square(3), dataset(X), baseline=baseline, target="sum"
            ).values,
            X**2 - np.square(baseline),
        )
    x = {"z": X[:, :1], "a": X[:, 1:2]}
    result = kgrad.integrated_gradients(two_inputs(), x, baseline={"z": 1.0, "a": X[:, 2:]})
    close(result.values, {"z": 3 * (x["z"] - 1), "a": x["a"] - X[:, 2:]})

    model, ids = text_model(), np.array([[1, 2, 0], [3, 4, 5]])
    tokens = kgrad.integrated_gradients(model, ids, wrt="embed").values.sum(-1)
    close(tokens.sum(1), model.predict(ids, verbose=0)[:, 0])
    assert tokens[0, 2] == 0


def test_a_large_completeness_error_warns():
    with pytest.warns(UserWarning, match="In 1 of 2 rows.*Leave `steps` out"):
        result = kgrad.integrated_gradients(function_model(ops.tanh, 1), [[0.1], [99.0]], steps=2)
    close(result.delta, np.array([0, -1]), atol=1e-3)


def test_smoothgrad_has_the_closed_form_mean_and_ignores_batching():
    model, x = function_model(lambda x: x**3, 2), np.array([[1.0, -1.0], [0.0, 4.0]])
    # E 3 (x + e)^2 = 3 x^2 + 3 s^2, with s a quarter of the row's range.
    smooth = kgrad.smoothgrad(model, x, target="sum", samples=20_000, noise=0.25, seed=0).values
    close(smooth, 3 * x**2 + 3 * np.array([[0.5], [1.0]]) ** 2, rtol=0.03)
    few = [
        kgrad.smoothgrad(model, x, target="sum", samples=7, seed=seed, batch_size=size).values
        for seed, size in ((1, None), (1, 3), (2, None))
    ]
    close(few[0], few[1])
    assert not np.allclose(few[0], few[2])
    close(kgrad.smoothgrad(model, x, target="sum", noise=0).values, 3 * x**2)


def test_smoothgrad_keeps_the_class_of_the_clean_row():
    model = keras.Sequential(
        [keras.Input((2,)), layers.Dense(2, "softmax", kernel_initializer="identity")]
    )
    close(kgrad.smoothgrad(model, [[0.0, 1.0]], noise=9.0, logits=True).values, np.array([[0, 1]]))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_grad_cam_is_the_class_activation_map_under_average_pooling(rank, data_format):
    spatial, first = (4, 6, 2)[:rank], data_format == "channels_first"
    convolution = getattr(layers, f"Conv{rank}D")(3, 2, strides=2, data_format=data_format)
    pool = getattr(layers, f"GlobalAveragePooling{rank}D")(data_format=data_format)
    inputs, head = keras.Input((5, *spatial) if first else (*spatial, 5)), layers.Dense(2)
    model = keras.Model(
        inputs, head(pool(keras.Sequential([convolution], name="backbone")(inputs)))
    )
    x = normal(3, *inputs.shape[1:])
    features = to_numpy(convolution(x))
    features = np.moveaxis(features, 1, -1) if first else features
    expected = np.maximum(features @ head.kernel.numpy()[:, 1], 0) / features[0, ..., 0].size
    for axis, size in enumerate(spatial, 1):
        centres = np.arange(size // 2) * 2 + 0.5
        expected = np.apply_along_axis(
            lambda v, s=size, c=centres: np.interp(np.arange(s), c, v), axis, expected
        )
    close(kgrad.grad_cam(model, x, target=1).values, expected)


def test_grad_cam_on_a_nested_keras_application():
    backbone = keras.applications.MobileNet((64, 64, 3), 0.25, include_top=False, weights=None)
    for layer in backbone.layers:  # Untrained, the signal would die out on the way.
        if isinstance(layer, layers.BatchNormalization):
            layer.gamma.assign(3 * np.ones(layer.gamma.shape))
    inputs, head = keras.Input((64, 64, 3)), layers.Dense(4, "softmax")
    model = keras.Model(inputs, head(layers.GlobalAveragePooling2D()(backbone(inputs))))
    x = normal(2, 64, 64, 3)
    head.kernel.assign(np.abs(head.kernel.numpy()))
    maps = kgrad.grad_cam(
        model, x, wrt=f"{backbone.name}/conv_pw_13_relu", target=0, logits=True
    ).values
    coarse = np.maximum(backbone.predict(x, verbose=0) @ head.kernel.numpy()[:, 0], 0) / 4
    assert coarse.any()
    close(maps[:, ::63, ::63] / coarse.max(), coarse / coarse.max(), atol=1e-4)
    last = kgrad.grad_cam(model, x, wrt=f"{backbone.name}/conv_pw_13_relu").values
    assert last.any()
    close(kgrad.grad_cam(model, x).values, last)


def test_sensitivity_streams_ranks_and_names():
    model, x = mlp(3, 1), normal(50, 3) * [1, 100, 0.01] + [0, 0, 1]
    gradient = mlp_derivatives(model, x)[0][:, 0]
    numbers = np.stack(
        [gradient.mean(0), np.abs(gradient).mean(0), np.abs(gradient).mean(0) * x.std(0)], 1
    )
    frame = pd.DataFrame(x, columns=["age", "dose", "ratio"])
    for data in (frame, (frame[i : i + 7] for i in range(0, 50, 7))):
        table = kgrad.sensitivity(model, data, batch_size=16).to_dict()
        assert list(table) == ["dose", "age", "ratio"]
        close(np.array([list(table[name].values()) for name in frame.columns]), numbers, atol=1e-7)
    assert sorted(kgrad.sensitivity(model, x).to_dict()) == ["x[0]", "x[1]", "x[2]"]


def test_sensitivity_lists_what_has_no_derivative_and_keeps_names_as_text():
    ids, size = keras.Input((1,), dtype="int32", name="ids"), keras.Input((2,), name="size")
    model = keras.Model([ids, size], layers.Embedding(4, 2)(ids)[:, 0] + 2 * size)
    x = {"ids": np.ones((5, 1), int), "size": X[:, :2]}
    assert list(kgrad.sensitivity(model, x, target="sum").to_dict().items())[-1] == ("ids", None)
    table = kgrad.sensitivity(
        model, x, target="sum", feature_names=["<script>$\\x$", "a\x1b[2J\nb"]
    )
    assert (
        "no derivative" in str(table)
        and "\x1b" not in str(table)
        and len(str(table).splitlines()) == 5
    )
    assert "<script>" not in table._repr_html_() and "&lt;script&gt;" in table._repr_html_()
    table.plot().figure.canvas.draw()  # As mathematics, the first name would not parse.


def test_pictures_are_labelled_and_centred():
    images = normal(2, 6, 4, 2)
    _, given = plt.subplots()
    signed = kgrad.smoothgrad(convolutional(), images, samples=2)
    assert signed.plot(1, ax=given) is given
    close(np.asarray(given.images[-1].get_array()), signed.values[1].sum(-1))
    low, high = given.images[-1].get_clim()
    assert low == -high
    table = kgrad.integrated_gradients(
        square(3), pd.DataFrame([[1.0, 3.0, 2.0]], columns=list("abc")), target="sum"
    )
    bars = table.plot()
    assert [label.get_text() for label in bars.get_yticklabels()] == ["a", "c", "b"]
    text = kgrad.integrated_gradients(text_model(), np.array([[1, 2]]), wrt="embed").plot()
    for ax in (given, bars, text, kgrad.grad_cam(convolutional(), images).plot()):
        assert (
            ax.get_xlabel() and ax.get_ylabel() and ax.figure.axes[-1].get_label() == "<colorbar>"
        )
    plt.close("all")


def test_a_missing_matplotlib_gives_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        kgrad.sensitivity(mlp(), X, target=0).plot()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: kgrad.integrated_gradients(mlp(), X, target=0, baseline=np.zeros(2)),
            r"`baseline`.*\(3,\).*\(2,\)",
        ),
        (lambda: kgrad.integrated_gradients(mlp(), X, steps=0), "steps=0"),
        (lambda: kgrad.smoothgrad(mlp(), X, samples=0), "samples=0"),
        (lambda: kgrad.smoothgrad(mlp(), X, noise=-1), "noise=-1"),
        (lambda: kgrad.grad_cam(mlp(), X), "needs a convolution"),
        (lambda: kgrad.grad_cam(mlp(), X, wrt="hidden"), "feature map"),
        (lambda: kgrad.sensitivity(mlp(), X, target=0, feature_names=["a"]), "each of the 3"),
        (
            lambda: kgrad.sensitivity(mlp(), X, target=0, feature_names=list("aab")),
            "distinct names",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("count", [257, 600])
def test_many_steps_are_still_gauss_legendre(count):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    close(gauss_legendre(count), ((nodes + 1) / 2, weights / 2), rtol=0, atol=1e-7)


def test_a_hundred_thousand_steps():
    close(kgrad.integrated_gradients(square(), [[3.0]], steps=100_000).values, 9)


@pytest.mark.parametrize("padding", [0.0, -1.0])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_padding_stays_masked_along_the_path_and_under_noise(padding, batch_size):
    parts = [layers.Masking(padding), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((4, 1)), *parts])
    x = np.float32([[1, 2, padding, padding], [3, padding, padding, padding]])[..., None]
    slopes = np.float32([[0.5, 0.5, 0, 0], [1, 0, 0, 0]])[..., None]
    close(kgrad.smoothgrad(model, x, samples=6, batch_size=batch_size).values, slopes)
    for baseline in (0.0, 5.0):
        found = kgrad.integrated_gradients(model, x, baseline=baseline, batch_size=batch_size)
        close([found.values, found.delta], [slopes * (x - baseline), 0])


@pytest.mark.parametrize("kind", ["sigmoid", "hidden", "logit", "logits=True"])
def test_one_output_stands_for_two_classes(kind):
    activation = {"hidden": lambda z: ops.sigmoid(z), "logit": None}.get(kind, "sigmoid")
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, activation, False, "ones")])
    if kind in ("hidden", "logit"):
        model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=kind == "logit"))
    x, asked = np.float32([[-3], [0.2]]), {"target": "predicted", "logits": kind == "logits=True"}
    p, of_logit = 1 / (1 + np.exp(-x)), "logit" in kind
    slopes = np.ones_like(x) if of_logit else p * (1 - p)
    close(kgrad.gradient(model, x, **asked), np.sign(x) * slopes)
    close(kgrad.jacobian(model, x, **asked), np.sign(x) * slopes)
    close(kgrad.gradient(model, x, logits=asked["logits"]), slopes)
    (found,) = kgrad.weight_gradients(model, x, **asked).values()
    close(found[:, 0], np.abs(x) * slopes)
    # The class is that at the data, though the other one is predicted on part of the path.
    shares = kgrad.integrated_gradients(model, x, baseline=-1.0, **asked)
    change = x + 1 if of_logit else p - 1 / (1 + np.e)
    close(shares.values, np.sign(x) * change)
    assert "class 0" in shares.plot(0).get_title().lower()


def test_one_plain_output_has_no_predicted_class():
    with pytest.warns(UserWarning, match="not known to be a sigmoid or a logit"):
        close(kgrad.gradient(function_model(lambda x: 2 * x, 1), [[-3.0]], target="predicted"), 2)


def test_endless_data_is_not_told_to_pass_steps(monkeypatch):
    monkeypatch.setattr("kgrad._engine.source.MAX_OPEN_BATCHES", 3)
    with pytest.raises(ValueError, match="no sign of ending. Pass a part of it"):
        kgrad.integrated_gradients(mlp(), (X for _ in iter(int, 1)), target=0)
