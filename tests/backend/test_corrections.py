"""The corrections reach `fit`, stay inside kgrad's passes, and do not depend on the route."""

import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_gradient, sgd_step
from tests.helpers.data import normal
from tests.helpers.models import Applied
from tests.helpers.runtime import BACKEND, MODES, run_python

only_torch = pytest.mark.skipif(BACKEND != "torch", reason="These are torch's own")


def differences(f, point, step=1e-3):
    return np.array([f(point + d) - f(point - d) for d in step * np.eye(len(point))]) / (2 * step)


def normalized(h):
    return (h - h.mean()) / np.sqrt(h.var() + 1e-3)


#: A layer, the same in NumPy, and the weights of the dense layer before it.
THROUGH = {
    "layer normalisation": (
        lambda: layers.LayerNormalization(scale=False, center=False),
        normalized,
        [1.0, -0.5, 0.2, 0.3, 1.0, -1.0],
    ),
    "a product with a zero": (
        lambda: Applied(lambda h: ops.cumprod(h, axis=1)),
        np.cumprod,
        [1.0, -0.5, 0.2, -0.5, 1.0, -1.0],
    ),
    "a power of zero": (
        lambda: Applied(lambda h: ops.power(h, ops.convert_to_tensor([2.0, 1.0, 3.0]))),
        lambda h: h ** np.array([2, 1, 3]),
        [1.0, -0.5, 0.2, -0.5, 0.25, -1.0],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", THROUGH)
def test_fit_on_a_laplacian_takes_the_right_step(name, mode):
    make, function, start = THROUGH[name]
    last, start = np.array([1.0, 0.5, -2.0]), np.array(start)
    head = layers.Dense(1, use_bias=False, trainable=False)
    net = keras.Sequential([keras.Input((1,)), layers.Dense(3), make(), head])
    net.set_weights([start[None, :3], start[3:], last[:, None]])

    def loss(w, h=1e-3):
        u = [function(t * w[:3] + w[3:]) @ last for t in (0.5 - h, 0.5, 0.5 + h)]
        return ((u[0] - 2 * u[1] + u[2]) / h**2 - 1) ** 2

    x = keras.Input((1,))
    model = keras.Model(x, kgrad.Derivatives(net, "laplacian")(x)["laplacian"])
    step, _ = sgd_step(model, np.full((1, 1), 0.5, "f"), np.ones((1, 1)), **MODES[mode])
    close(np.concatenate(step, axis=None), differences(loss, start), rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_fit_refuses_a_penalty_through_an_op_that_lacks_the_second_order(mode):
    def ctc(frames):
        lengths = ops.ones(2, "int32")
        return ops.ctc_loss(lengths[:, None], frames, lengths, 3 * lengths)[:, None]

    def gamma(h):
        return ops.gammainc(ops.exp(h[:, 0]), ops.exp(h[:, 1]))

    function = ctc if BACKEND == "torch" else gamma
    net = keras.Sequential([layers.Dense(2), Applied(function)])
    x = normal(2, 3, 2)
    y = to_numpy(net(x))
    before = net.get_weights()
    with pytest.raises(ValueError, match="(?i)(ctc_loss|igamma).*no derivative of order 2"):
        sgd_step(kgrad.Regularized(net, [kgrad.GradientPenalty(1.0)]), x, y, **MODES[mode])
    close(net.get_weights(), before)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only it compiles for an open batch size")
def test_the_third_order_of_a_recurrent_layer_under_xla_with_an_open_batch_size():
    import tensorflow as tf

    layer, x = layers.SimpleRNN(2), normal(4, 3, 2)
    layer.build((None, 3, 2))

    def third(gradient, z):
        return gradient(lambda a: gradient(lambda b: gradient(layer, b), a), z)

    open_batch = [tf.TensorSpec((None, 3, 2))]
    compiled = tf.function(lambda z: third(kgrad.ops.gradient, z), open_batch, jit_compile=True)
    close(compiled(x), third(native_gradient, tf.constant(x)))


def test_other_code_and_other_threads_keep_the_frameworks_gradients():
    def third(gradient):
        def f(x):
            return ops.power(x, ops.convert_to_tensor([1.0]))

        x = ops.zeros(1)
        return to_numpy(gradient(lambda a: gradient(lambda b: gradient(f, b), a), x)).item()

    seen = []

    def meanwhile(x):
        thread = threading.Thread(target=lambda: seen.append(third(native_gradient)))
        thread.start()
        thread.join()
        return x * x

    assert third(kgrad.ops.gradient) == 0
    kgrad.ops.gradient(meanwhile, np.ones(1, "f"))
    assert np.isnan([*seen, third(native_gradient)]).all() and seen


def test_a_corrected_op_under_remat():
    norm, x, v = layers.LayerNormalization(), normal(2, 3), normal(2, 3, seed=1)
    norm.build((None, 3))
    norm.trainable = False

    def f(z):
        return ops.sin(norm(z))

    close(kgrad.ops.gradient(keras.remat(f), x, upstream=v), native_gradient(f, x, v))


POOLING = """
import os
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
import keras, kgrad, numpy as np
from tests.helpers.autodiff import native_gradient

model = keras.Sequential([keras.Input((2, 2, 2, 1)), keras.layers.MaxPooling3D(2)])
x = 1e-6 * np.arange(8, dtype="float32").reshape(1, 2, 2, 2, 1)
print(kgrad.gradient(model, x).ravel().tolist(), np.sum(native_gradient(model, x)))
"""


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="The fault is in TensorFlow's own kernel")
def test_max_pooling_in_3d_without_one_dnn():
    assert run_python(POOLING).strip() == f"{[0.0] * 7 + [1.0]} 8.0"


@pytest.mark.skipif(BACKEND != "tensorflow", reason="The fault is in TensorFlow's own kernel")
def test_a_pooling_that_keeps_the_size_still_clears_its_upstream():
    import tensorflow as tf

    @tf.function
    def second(x):
        window = {"ksize": [1] * 4, "strides": [1] * 4, "padding": "VALID"}
        return tf.raw_ops.MaxPoolGradGrad(orig_input=x, orig_output=x, grad=tf.exp(x), **window)

    assert not second(tf.zeros((1, 2, 3, 1))).numpy().any()


@only_torch
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_the_normalisations_of_torch_at_the_third_order(name):
    from torch.nn import functional

    axes = (0, 2) if name == "batch_norm" else (2,)
    x, v, w = (normal(3, 2, 4, seed=seed) for seed in range(3))
    settings = {"training": True} if name == "batch_norm" else {}

    def along(t):
        moved = ops.add(x, t[0] * ops.convert_to_tensor(v))
        return ops.sum(ops.multiply(getattr(functional, name)(moved, None, None, **settings), w))

    def exact(t):
        z = x.astype("float64") + t * v
        z -= z.mean(axes, keepdims=True)
        return (w * z / np.sqrt(z.var(axes, keepdims=True) + 1e-5)).sum()

    def third(gradient):
        return gradient(lambda a: gradient(lambda b: gradient(along, b), a), ops.zeros(1))

    expected = np.dot([-1, 2, -2, 1], [exact(t * 1e-3) for t in (-2, -1, 1, 2)]) / 2e-9
    close(third(kgrad.ops.gradient), [expected], rtol=1e-3)
    assert abs(to_numpy(third(native_gradient)) - expected) > 2e-3 * abs(expected)
