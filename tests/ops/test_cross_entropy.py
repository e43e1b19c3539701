"""`linear_cross_entropy`, against the closed form on whole logits in float64."""

import keras
import numpy as np
import pytest
from keras import ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled, native_gradient
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND

X, KERNEL, BIAS = normal(3, 5, 4), normal(4, 7, seed=1), normal(7, seed=2)
LABELS, UPSTREAM = np.random.default_rng(0).integers(0, 7, (3, 5)), normal(3, 5, seed=3)
WRAPS = {"eager": lambda f: f, "compiled": compiled, "xla": lambda f: compiled(f, xla=True)}
each_way = pytest.mark.parametrize("way", list(WRAPS)[: {"torch": 1, "jax": 2}.get(BACKEND)])


def closed_form(x, kernel, bias, labels, upstream, cap=None):
    x, z = x.astype("float64"), x.astype("float64") @ kernel + bias
    logits = z if cap is None else cap * np.tanh(z / cap)
    shifted, flags = logits - logits.max(-1, keepdims=True), np.eye(len(bias))[labels]
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    slopes = np.asarray(upstream)[..., None] * (np.exp(log_p) - flags)
    slopes = slopes if cap is None else slopes / np.cosh(z / cap) ** 2
    rows = slopes.reshape(-1, len(bias))
    return -(log_p * flags).sum(-1), [slopes @ kernel.T, x.reshape(-1, 4).T @ rows, rows.sum(0)]


def run(x, kernel, bias, labels, upstream, wrap=lambda f: f, **options):
    def compute(tensors, labels):
        def loss(t):
            return kgrad.ops.linear_cross_entropy(t[0], t[1], labels, bias=t[2], **options)

        return loss(tensors), native_gradient(loss, tensors, upstream)

    return wrap(compute)(list(map(ops.convert_to_tensor, (x, kernel, bias))), ops.array(labels))


@each_way
@pytest.mark.parametrize(("chunk_size", "cap"), [(4, None), (2, 1.5), (None, None)])
def test_values_and_gradients(way, chunk_size, cap):
    found = run(X, KERNEL, BIAS, LABELS, UPSTREAM, WRAPS[way], chunk_size=chunk_size, soft_cap=cap)
    close(found, closed_form(X, KERNEL, BIAS, LABELS, UPSTREAM, cap))


@pytest.mark.parametrize("at", [np.s_[0], np.s_[0, 0], np.s_[None], np.s_[:0]])
def test_any_leading_shape(at):
    given = X[at], KERNEL, BIAS, LABELS[at], UPSTREAM[at]
    close(run(*given, chunk_size=2), closed_form(*given))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_huge_logits_stay_finite(dtype):
    x = (3e3 * X).astype(dtype)
    losses, gradients = run(x, KERNEL, BIAS, LABELS, UPSTREAM, chunk_size=4)
    expected = closed_form(x, KERNEL, BIAS, LABELS, UPSTREAM)
    assert ops.dtype(losses) == "float32" and expected[0].max() > 1e4
    close((losses, [ops.cast(each, "float32") for each in gradients]), expected, 2e-3, 2e-3)


def test_bfloat16_adds_up_in_float32():
    """In bfloat16, a sum of ones stops at 256."""
    x, labels = ops.ones((2000, 4), "bfloat16"), np.zeros(2000, "int32")
    _, gradients = run(x, 0 * KERNEL[:, :2], 0 * BIAS[:2], labels, np.ones(2000), chunk_size=2)
    close(gradients[1:], [np.tile([-1000, 1000], (4, 1)), np.array([-1000, 1000])])


def test_a_frozen_kernel_costs_no_product(monkeypatch):
    kernel, calls = keras.Variable(KERNEL, trainable=False), []
    monkeypatch.setattr("kgrad._backend.native.add_product", lambda *given: calls.append(given))
    found = kgrad.ops.gradient(lambda x: kgrad.ops.linear_cross_entropy(x, kernel, LABELS), X)
    close(found, closed_form(X, KERNEL, 0 * BIAS, LABELS, 1 + 0 * UPSTREAM)[1][0])
    assert not calls


def test_a_second_derivative_is_refused():
    def loss(x):
        return kgrad.ops.linear_cross_entropy(x, KERNEL, LABELS)

    with pytest.raises(NotImplementedError, match="linear_cross_entropy.*only first"):
        kgrad.ops.hvp(loss, X, X)


@pytest.mark.parametrize("label", [7, -1, 2.5])
def test_a_label_out_of_range_is_an_error_or_nan(label):
    labels = np.where(np.arange(15).reshape(3, 5) == 6, label, LABELS)
    with pytest.raises(ValueError, match=f"from 0 to 6.*Received: {label}"):
        kgrad.ops.linear_cross_entropy(X, KERNEL, labels)
    if BACKEND != "torch":
        losses, gradients = to_numpy(run(X, KERNEL, BIAS, labels, UPSTREAM, compiled))
        assert np.argwhere(np.isnan(losses)).tolist() == [[1, 1]]
        assert np.isnan(gradients[0][1, 1]).all() and np.isnan(gradients[1]).all()


def test_mistakes():
    for given in [(X, KERNEL.T, LABELS), (X, KERNEL, LABELS.T), (X, KERNEL, np.eye(7)[LABELS])]:
        with pytest.raises(ValueError, match="Expected floats"):
            kgrad.ops.linear_cross_entropy(*given)
    for options in ({"soft_cap": 0}, {"chunk_size": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            kgrad.ops.linear_cross_entropy(X, KERNEL, LABELS, **options)


@keras.saving.register_keras_serializable("tests")
class Endpoint(keras.Layer):
    """A last layer that takes the labels too, and adds its loss."""

    def build(self, hidden_shape):
        self.kernel = self.add_weight((4, 7), keras.initializers.Constant(KERNEL))

    def call(self, hidden, labels):
        losses = kgrad.ops.linear_cross_entropy(hidden, self.kernel, labels, chunk_size=5)
        self.add_loss(ops.sum(losses))
        return losses


def with_endpoint(length):
    inputs = [keras.Input((length, 4)), keras.Input((length,), dtype="int32")]
    return keras.Model(inputs, Endpoint()(*inputs))


@pytest.mark.parametrize("length", [5, None])
def test_in_a_layer_of_a_functional_model(length):
    model = with_endpoint(length)
    losses, (of_x, of_kernel, _) = closed_form(X, KERNEL, 0 * BIAS, LABELS, np.ones((3, 5)))
    close(model.predict([X, LABELS], verbose=0), losses)
    close(kgrad.gradient(model, [X, LABELS], target="sum", wrt=model.inputs[0].name), of_x)
    model.compile(keras.optimizers.SGD(0.1))
    model.fit([X, LABELS], verbose=0)
    close(model.get_weights(), [KERNEL - 0.1 * of_kernel])


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="It writes no SavedModel without a further package")
def test_an_exported_file_takes_any_number_of_rows(tmp_path):
    import tensorflow as tf

    with_endpoint(4).export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    for rows in ([0], [0, 1, 2], [0, 1, 2, 1, 0]):
        x, labels = X[rows, :4], LABELS[rows, :4].astype("int32")
        close(loaded.serve([x, labels]).numpy(), closed_form(x, KERNEL, 0 * BIAS, labels, 1)[0])


def test_symbolic_tensors_are_refused():
    with pytest.raises(TypeError, match="inside the `call` of a layer"):
        kgrad.ops.linear_cross_entropy(keras.Input((4,)), KERNEL, keras.Input((), dtype="int32"))
