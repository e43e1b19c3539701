"""ONNX and LiteRT files, in their real runtimes."""

import json
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.generated_models import WrongSine
from tests.helpers.models import mlp, mlp_derivatives
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND, run_python

exports = pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow's graphs convert")
formats = pytest.mark.parametrize("kind", ["onnx", "litert"])


def served(kind, path, **inputs):
    if kind == "litert":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path))
        assert len(interpreter.get_signature_list()) == 1
        return interpreter.get_signature_runner()(**inputs)
    import onnx
    import onnxruntime

    onnx.checker.check_model(path)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))


def agree(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected) != 0


def activations():
    x, names = keras.Input((5,), name="x"), set(dir(keras.activations))
    names -= {"get", "serialize", "deserialize", "threshold", "glu", "sparsemax"}
    z = layers.Dense(3)(x) * 3
    parts = [layers.Activation(name)(z) for name in sorted(names) if name[0] != "_"]
    return keras.Model(x, layers.Dense(2)(layers.Concatenate()([*parts, layers.PReLU()(z)])))


def convolutions():
    x = keras.Input((13, 10, 3), name="x")
    y = layers.Conv2D(4, (3, 4), 2, "same", activation="relu")(layers.ZeroPadding2D(1)(x))
    y = layers.MaxPooling2D((3, 2), 1, "same")(y)
    z = layers.BatchNormalization(moving_mean_initializer="random_normal")(y)
    z = layers.Conv2D(4, 2, padding="same", dilation_rate=2)(z)
    y = layers.DepthwiseConv2D(3, 2, "same", 2)(y + layers.Conv2D(4, 1, groups=2)(z))
    y = layers.Conv2D(16, (2, 3), 1, "same", groups=8)(y) + 3
    y = layers.AveragePooling2D(3, 1, "same")(layers.UpSampling2D()(y))
    y = layers.MaxPooling2D(3, 2)(layers.SeparableConv2D(8, 2, activation="silu")(y))
    y = layers.Conv2D(24, 3, 2, "same", activation="tanh")(y)  # Large beside its input.
    y = layers.Conv1D(2, 2, padding="causal")(layers.Reshape((-1, 24))(y))
    return keras.Model(x, layers.Dense(3)(layers.GlobalAveragePooling1D()(y)))


def own_layers():
    state, given = keras.Input((3,)), keras.Input((3,))
    cell = keras.Model([state, given], ops.tanh(0.3 * layers.Dense(3)(state) + given))
    parts = [
        kgrad.Linear(3, "tanh"),
        WrongSine(),
        kgrad.GradientReversal(2.0),
        kgrad.GradientClip(value=0.3),
    ]
    x = y = keras.Input((4,), name="x")
    for layer in [*parts, kgrad.FixedPoint(cell, tolerance=1e-6), kgrad.StraightThrough("round")]:
        y = layer(y)
    y = ops.take(y + x[:, ::-1][:, :3], np.array([2, 0, 2]), axis=1) * x[:, ::2][:, :1]
    return kgrad.Overridden(
        keras.Model(x, layers.Dense(2)(layers.ReLU()(y))), by_activation={"relu": "guided"}
    )


@pytest.mark.slow
@exports
@formats
@pytest.mark.parametrize("make", [activations, convolutions, own_layers])
def test_value_and_gradient(make, kind, tmp_path):
    model = make()
    kgrad.export(model, tmp_path / "file", format=kind, target=1)
    x = normal(7, *getattr(model, "model", model).input_shape[1:])
    results, y = served(kind, tmp_path / "file", x=x), model(x).numpy()
    assert sorted(results) == ["gradient", "value"]
    agree(results["value"], y)
    upstream = np.zeros_like(y) + np.eye(y.shape[1], dtype="float32")[1]
    agree(results["gradient"], np.asarray(native_gradient(model, x, upstream)))


WITH_NUMPY_ALONE = """
import json, sys
for name in ("keras", "kgrad", "tensorflow", "onnx", "tf2onnx"):
    sys.modules[name] = None
import numpy as np
x = np.array(json.loads(sys.argv[3]), "float32")
inputs = {"x": x, "tangent": x, "vector": x}
if sys.argv[1] == "onnx":
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[2])
    results = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))
else:
    from ai_edge_litert.interpreter import Interpreter
    results = Interpreter(sys.argv[2]).get_signature_runner()(**inputs)
print(json.dumps({name: value.tolist() for name, value in results.items()}))
"""


@pytest.mark.slow
@exports
@formats
def test_a_physics_network_is_served_by_the_runtime_alone(kind, tmp_path):
    net, x, inputs = mlp(3, 3), normal(5, 3), keras.Input((3,), name="x")
    names = ("gradient", "jacobian", "hessian", "laplacian", "divergence", "jvp", "hvp")
    kgrad.export(
        keras.Model(inputs, net(inputs)), tmp_path / "file", format=kind, derivatives=names
    )
    printed = run_python(WITH_NUMPY_ALONE, kind, tmp_path / "file", x.tolist())
    jacobian, hessian = mlp_derivatives(net, x)
    expected = {
        "value": net(x),
        "gradient": jacobian.sum(1),
        "jacobian": jacobian,
        "hessian": hessian,
        "laplacian": np.einsum("nkii->nk", hessian),
        "divergence": np.einsum("nii->n", jacobian),
        "jvp": np.einsum("nki,ni->nk", jacobian, x),
        "hvp": np.einsum("nkij,nj->ni", hessian, x),
    }
    close({name: np.array(value) for name, value in json.loads(printed).items()}, expected)


@pytest.mark.slow
@exports
@formats
def test_attention_at_its_embedding(kind, tmp_path):
    ids = keras.Input((5,), dtype="int32", name="ids")
    x = layers.Embedding(9, 6, "he_normal", mask_zero=True, name="embed")(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = x + layers.Dense(6)(layers.Dense(200, "gelu")(x))
    model = keras.Model(ids, layers.Dense(3, "softmax")(x[:, 0]))
    names, data = ("gradient", "jacobian", "integrated_gradients"), np.int32([[3, 8, 1, 0, 0]] * 5)
    data[:, 0] = range(1, 6)
    kgrad.export(model, tmp_path / "file", format=kind, derivatives=names, wrt="embed", steps=3)
    results = served(kind, tmp_path / "file", ids=data)
    agree(results["gradient"], kgrad.gradient(model, data, wrt="embed"))
    agree(results["jacobian"], kgrad.jacobian(model, data, wrt="embed"))
    with pytest.warns(UserWarning, match="miss the change"):
        agree(
            results["integrated_gradients"], kgrad.integrated_gradients(model, data, steps=3).values
        )


@pytest.mark.slow
@exports
@formats
def test_maps_and_jacobians_of_a_cnn_with_tied_maxima(kind, tmp_path):
    parts = [layers.MaxPooling2D(2), layers.Conv2D(3, 2, activation="softplus"), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 6, 2), name="x"), *parts, layers.Dense(2, "softmax")])
    names, x = ("grad_cam", "jacobian", "hvp"), normal(6, 8, 6, 2).round()
    kgrad.export(model, tmp_path / "file", format=kind, derivatives=names)
    results = served(kind, tmp_path / "file", x=x, vector=x + 1)
    agree(results["grad_cam"], kgrad.grad_cam(model, x).values)
    agree(results["jacobian"], kgrad.jacobian(model, x))
    agree(results["hvp"], kgrad.hvp(model, x, x + 1))


@ignoring("When providing `inputs` as a dict")
@exports
@formats
def test_names_come_from_the_users_safely(kind, tmp_path):
    inputs = {name: keras.Input((2,)) for name in ("a b", "a_b", "value__größe")}
    a, b, c = inputs.values()
    model = keras.Model(inputs, {"größe": a * b + 3 * c, "x:0": a})
    kgrad.export(model, tmp_path / "new" / "file", format=kind, output="größe")
    a, b, c = (normal(1, 2, seed=seed) for seed in range(3))
    expected = {"value__gr__e": a * b + 3 * c, "value__x_0": a, "gradient__a_b": a}
    expected |= {"gradient__a_b_2": b, "gradient__value__gr__e": 3 + 0 * c}
    close(served(kind, tmp_path / "new" / "file", a_b_2=a, a_b=b, value__gr__e_2=c), expected)


@exports
@formats
def test_a_branch_that_is_not_taken_does_not_leak_its_nan(kind, tmp_path):
    x = keras.Input((2,), name="x")
    y = ops.where(x > -5, ops.log(x + 5), x) + ops.sqrt(ops.relu(x + 5))
    kgrad.export(keras.Model(x, y), tmp_path / "file", format=kind)
    results = served(kind, tmp_path / "file", x=np.float32([[-4, -6]]))
    close(results, {"value": np.array([[1, -6]]), "gradient": np.array([[1.5, 1]])})


@exports
@formats
def test_weights_are_stored_once(kind, tmp_path):
    parts = [layers.Conv2D(64, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    model = keras.Sequential(
        [
            keras.Input((3, 3, 64)),
            *parts,
            layers.Flatten(),
            layers.Dense(64, "tanh"),
            layers.Dense(1),
        ]
    )
    kgrad.export(model, tmp_path / "file", format=kind)
    assert (tmp_path / "file").stat().st_size < 1.2 * 4 * model.count_params()


@pytest.mark.slow
@exports
@formats
def test_nothing_broken_is_written(kind, tmp_path, monkeypatch):
    from kgrad._export.lowering.rewriting import LOWERINGS

    def refused(model, error, message, path=tmp_path / "file"):
        with pytest.raises(error, match=message):
            kgrad.export(model, path, format=kind)
        assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]

    def around(layer, shape=(4, 2)):
        return keras.Sequential([keras.Input(shape), layers.Dense(2, name="odd_1"), layer])

    (tmp_path / "file").write_text("earlier")
    odd = layers.Lambda(lambda x: ops.erfinv(ops.tanh(x)), name="odd")
    refused(around(odd), ValueError, "`Erfinv`, which layer 'odd' needs")
    refused(around(layers.GRU(2, name="memory")), ValueError, "`TensorList.*layer 'memory' needs")
    refused(around(layers.ReLU(), (None, 2)), ValueError, "input_signature")
    refused(mlp(), ValueError, "must be a local file", tmp_path)
    monkeypatch.setitem(LOWERINGS, "TanhGrad", lambda node: node[1] * (1.001 - node[0] * node[0]))
    refused(mlp(), ValueError, "the output 'gradient' differs")
    monkeypatch.setitem(
        sys.modules, "tf2onnx" if kind == "onnx" else "ai_edge_litert.interpreter", None
    )
    refused(mlp(), ImportError, f"kgrad's `{kind}` extra")


@formats
@pytest.mark.skipif(BACKEND == "tensorflow", reason="It writes every format")
def test_other_back_ends_point_to_tensorflow(kind, tmp_path):
    with pytest.raises(NotImplementedError, match="m.keras.*KERAS_BACKEND=tensorflow"):
        kgrad.export(mlp(), tmp_path / "file", format=kind)


@exports
@formats
def test_a_root_of_zero_under_an_upstream_of_zero(kind, tmp_path):
    lengths = layers.Lambda(lambda z: ops.relu(ops.sqrt(ops.sum(z * z, -1)) - 0.1))
    model = keras.Sequential([keras.Input((2, 3), name="x"), lengths, layers.Dense(1)])
    x = np.array([[[1, 2, 2], [0, 0, 0]]], "float32")
    kgrad.export(model, tmp_path / "m", format=kind, verbose=False)
    close(served(kind, tmp_path / "m", x=x)["gradient"], native_gradient(model, x))


@exports
@formats
def test_a_sigmoid_keeps_its_digits_far_out(kind, tmp_path):
    model = keras.Sequential([keras.Input((1,), name="x"), layers.Activation("sigmoid")])
    x = np.array([[-8], [-15], [-19], [-100]], "float32")
    kgrad.export(model, tmp_path / "m", format=kind, verbose=False)
    close(served(kind, tmp_path / "m", x=x)["gradient"], np.exp(x), rtol=2e-3, atol=1e-30)


def of(function, shape=(2,), dtype="float32"):
    return keras.Model(x := keras.Input(shape, dtype=dtype, name="x"), function(x))


@exports
@formats
def test_integers_below_zero(kind, tmp_path):
    def function(x):
        whole = ops.cast(x, "int32")
        found = ops.sum(ops.one_hot(whole, 3), -1)
        return x * ops.cast(whole // 2 + 10 * (whole % -3), "float32") + 100 * found * x

    kgrad.export(of(function), tmp_path / "file", format=kind)
    x = np.float32([[-3, -1], [2, 7], [-4, 0]])
    expected = x // 2 + 10 * (x % -3) + 100 * np.isin(x, [0, 1, 2])
    close(served(kind, tmp_path / "file", x=x)["gradient"], expected)


@pytest.mark.slow
@exports
@formats
def test_values_that_are_not_finite(kind, tmp_path):
    def function(x, numpy=ops):
        a, b = x[:, 0], x[:, 1]
        parts = [numpy.exp(a), numpy.log(a), numpy.log1p(a), numpy.expm1(a), 1 / numpy.sqrt(a)]
        parts += [numpy.maximum(a, b), numpy.minimum(a, b), numpy.max(x, 1), numpy.min(x, 1)]
        parts += [numpy.arctan2(a, b), numpy.mod(a, b), numpy.where(numpy.isinf(a), b, a)]
        return numpy.stack(parts, 1)

    kgrad.export(of(function), tmp_path / "file", format=kind, target=0)
    values = np.float32([np.nan, np.inf, -np.inf, 0, 1.5, -2])
    x = np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)
    with np.errstate(all="ignore"):
        expected = function(x, np)
    np.testing.assert_allclose(served(kind, tmp_path / "file", x=x)["value"], expected, 1e-4, 1e-6)


@exports
@formats
def test_what_follows_the_batch_in_no_straight_line(kind, tmp_path):
    class Odd(keras.Layer):
        def call(self, x):
            rows = ops.shape(x)[0]
            early = ops.cast(ops.arange(rows) < 20, x.dtype)[:, None]
            count = ops.maximum(ops.sum(ops.ones_like(x[:, 0])), 25)
            return x * early * count / ops.cast(ops.maximum(rows, 30) + rows * rows, x.dtype)

    kgrad.export(of(Odd()), tmp_path / "file", format=kind)
    for rows in (2, 40):
        expected = (np.arange(rows) < 20) * max(rows, 25) / (max(rows, 30) + rows**2)
        close(served(kind, tmp_path / "file", x=normal(rows, 2))["gradient"][:, 0], expected)


@exports
@formats
def test_a_grouped_convolution_before_linear_layers(kind, tmp_path):
    parts = [layers.Conv2D(4, 2, groups=2), layers.Flatten(), layers.Dense(1)]
    model, x = keras.Sequential([keras.Input((4, 3, 4), name="x"), *parts]), normal(5, 4, 3, 4)
    kgrad.export(model, tmp_path / "file", format=kind)
    close(served(kind, tmp_path / "file", x=x)["gradient"], native_gradient(model, x))


@exports
def test_a_model_with_a_domain(tmp_path):
    kgrad.export(of(lambda x: ops.log(x - 5.0)), tmp_path / "file", format="onnx")
    close(served("onnx", tmp_path / "file", x=np.float32([[7, 9]]))["gradient"], [[0.5, 0.25]])
    narrow = of(lambda x: ops.log(x - 1e5))
    with pytest.warns(UserWarning, match="not fully verified.*`example=`"):
        kgrad.export(narrow, tmp_path / "file", format="onnx")
    with warnings.catch_warnings(action="error", category=UserWarning):
        kgrad.export(narrow, tmp_path / "file", format="onnx", example=[[2e5, 3e5]])


@exports
def test_a_fault_in_a_single_row_is_found(tmp_path, monkeypatch):
    import tensorflow as tf

    from kgrad._export.lowering.rewriting import LOWERINGS

    def wrong_above(limit):
        def lowering(node):
            return tf.where(node[0] > limit, 0.0, tf.cos(node[0]))

        monkeypatch.setitem(LOWERINGS, "Cos", lowering)

    model, example = of(ops.sin), np.r_[normal(30, 2), [[5001.5, 0.5]]]
    wrong_above(100)
    with pytest.raises(ValueError, match="'gradient' differs.*pass `example=`"):
        kgrad.export(model, tmp_path / "file", format="onnx")
    wrong_above(5000)
    with pytest.raises(ValueError, match=r"'gradient' differs.*in 1 row"):
        kgrad.export(model, tmp_path / "file", format="onnx", example=example)
    with pytest.raises(ValueError, match=r"\(None, 2\)"):
        kgrad.export(model, tmp_path / "file", format="onnx", example=normal(4, 3))
    assert not list(tmp_path.iterdir())


@exports
def test_a_row_at_a_kink_may_differ(tmp_path, monkeypatch):
    import tensorflow as tf

    from kgrad._export.lowering.rewriting import LOWERINGS

    monkeypatch.setitem(LOWERINGS, "ReluGrad", lambda node: tf.where(node[1] >= 0, node[0], 0.0))
    model = of(lambda x: layers.ReLU()(x - 0.5))
    kgrad.export(model, tmp_path / "file", format="onnx", example=[[0.5, 0.7], [0.6, 0.7]])
    with pytest.raises(ValueError, match="in 6 row"):  # This row is repeated to fill a batch.
        kgrad.export(model, tmp_path / "file", format="onnx", example=[[0.5, 0.7], [0.1, 0.7]])


@exports
def test_an_example_gives_a_subclassed_model_its_inputs(tmp_path):
    class Pair(keras.Model):
        def call(self, x):
            return ops.square(x["size"]) * ops.take(ops.array([1.0, 2, 3]), x["sort"])

    model, x = Pair(), {"size": normal(4, 1), "sort": np.int32([[0], [2], [1], [2]])}
    model(x)
    kgrad.export(model, tmp_path / "file", format="onnx", example=x)
    found = served("onnx", tmp_path / "file", **x)["gradient__size"]
    close(found, 2 * x["size"] * (x["sort"] + 1))


@exports
@formats
def test_weights_that_no_file_can_hold_are_refused_at_once(kind, tmp_path):
    with keras.StatelessScope(initialize_variables=False):  # The weights get no memory.
        model = keras.Sequential([keras.Input((2**15,)), layers.Dense(2**14 + 1)])
        with pytest.raises(ValueError, match="a file holds 2 GiB"):
            kgrad.export(model, tmp_path / "file", format=kind)
