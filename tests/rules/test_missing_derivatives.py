"""A lost branch is never a zero, even beside one that works."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.special
from keras import layers, ops
from scipy import ndimage

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled, native_gradient, on_host, sgd_step
from tests.helpers.data import normal
from tests.helpers.models import Applied, mlp
from tests.helpers.runtime import BACKEND

X = normal(2, 1)
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])


def model_of(function, shape=(1,)):
    return keras.Sequential([keras.Input(shape), Applied(function)])


@kgrad.custom_gradient
def stopped(x):
    return x * 1, ops.stop_gradient


@keras.ops.custom_gradient
def half_stopped(x):
    def grad(*args, upstream=None):
        upstream = args[-1] if upstream is None else upstream
        return (upstream + ops.stop_gradient(upstream)) / 2

    return x * 1, grad


def fake_quantized(x):
    return keras.quantizers.fake_quant_with_min_max_vars(x, -4.0, 4.0, num_bits=8)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("branch", [stopped, half_stopped, fake_quantized])
def test_forward_mode_keeps_a_branch_whose_rule_hides_its_upstream(branch, wrap):
    def f(x):
        return ops.tile(x + branch(x), (1, 3))

    def both(x):
        return kgrad.ops.jacobian(f, x), kgrad.ops.jvp(f, x, x)[1]

    expected = [np.full((2, 3, 1), 2), np.tile(2 * X, 3)]
    close(wrap(both)(ops.convert_to_tensor(X)), expected)
    close([kgrad.jacobian(model_of(f), X), kgrad.jvp(model_of(f), X, X)], expected)


@kgrad.custom_gradient
def tripled(x):
    return x * 1, lambda upstream: 3 * upstream


@both_ways
def test_a_rule_inside_vectorized_map_counts_or_is_refused(wrap):
    def f(x):
        return x + ops.vectorized_map(tripled, x)

    x = ops.convert_to_tensor(normal(2, 3))
    close(wrap(f)(x), 2 * x)
    if BACKEND != "torch":  # There, no gradient can be taken inside.
        close(ops.vectorized_map(lambda row: kgrad.ops.gradient(tripled, row), x), 3)
    for gradient in (kgrad.ops.gradient, native_gradient):
        if BACKEND == "tensorflow":
            with pytest.raises(Exception, match="drops custom gradient rules"):
                wrap(lambda x, gradient=gradient: gradient(f, x))(x)
        else:
            close(wrap(lambda x, gradient=gradient: gradient(f, x))(x), 4)


class Around(keras.Model):
    def __init__(self, dense, wrapper, early=False):
        super().__init__()
        self.dense, self.wrapper = dense(2, kernel_initializer="ones", name="dense"), wrapper
        self.dense.build((None, 1))
        self.early = wrapper(self.square) if early else None

    def square(self, x):
        return self.dense(x) ** 2

    def call(self, x):
        return (self.early or self.wrapper(self.square))(x)


def in_cond(f):
    return lambda x: ops.cond(ops.all(x < 99), lambda: f(x), lambda: ops.tile(x, (1, 2)))


@pytest.mark.slow
def test_a_rule_inside_cond():
    model = Around(kgrad.Linear, in_cond)
    close(kgrad.gradient(model, X), 4 * X)
    close(kgrad.hessian(model, X), 2)
    close(
        sgd_step(model, X, np.zeros((2, 2)))[0],
        sgd_step(Around(layers.Dense, in_cond), X, np.zeros((2, 2)))[0],
    )
    if BACKEND != "torch":
        with pytest.raises(ValueError, match="inside `ops.cond`"):
            kgrad.gradient(model, X, wrt="dense")


@pytest.mark.parametrize("early", [False, True])
def test_an_inner_layer_under_remat(early):
    close(
        kgrad.gradient(Around(layers.Dense, keras.remat, early), X, wrt="dense"), np.tile(2 * X, 2)
    )


def test_an_inner_layer_and_logits_under_a_remat_scope():
    with keras.RematScope("full"):
        model = mlp(1, head="softmax")
    expected = np.tile(model.layers[1].kernel.numpy()[:, 0], (2, 1))
    close(kgrad.gradient(model, X, wrt="hidden", target=0, logits=True), expected)


@both_ways
@pytest.mark.parametrize("factor", [3, 3j])
def test_a_rule_on_complex_tensors(factor, wrap):
    scaled = kgrad.custom_gradient(lambda z: (z * 1, lambda upstream: upstream * factor))

    def f(x):
        return ops.real(scaled(ops.view_as_complex(ops.stack([x, 2 * x], axis=-1))))

    close(
        wrap(lambda x: kgrad.ops.gradient(f, x))(ops.convert_to_tensor(X)), 3 if factor == 3 else 6
    )


@kgrad.custom_gradient
def bessel(x):
    return on_host(
        scipy.special.j0, x
    ), lambda u: -u * on_host(scipy.special.j1, ops.stop_gradient(x))


@kgrad.custom_gradient
def bessel_computed_early(x):
    slope = -on_host(scipy.special.j1, x)
    return on_host(scipy.special.j0, x), lambda upstream: upstream * slope


@kgrad.custom_gradient
def bessel_to_second_order(x):
    @kgrad.custom_gradient
    def slope(x):
        bend = on_host(lambda v: scipy.special.jvp(0, v, 2), x)
        return -on_host(scipy.special.j1, x), lambda upstream: upstream * bend

    return on_host(scipy.special.j0, x), lambda upstream: upstream * slope(x)


POINTS = np.array([[0.5], [1.0]], "float32")


@both_ways
@pytest.mark.parametrize("function", [bessel, bessel_computed_early])
def test_a_rule_from_scipy_gives_one_order_and_refuses_the_next(function, wrap):
    def f(x):
        return function(x) + x**3

    x = ops.convert_to_tensor(POINTS)
    close(wrap(lambda x: kgrad.ops.gradient(f, x))(x), 3 * POINTS**2 - scipy.special.j1(POINTS))
    for ask in (
        lambda: wrap(lambda x: kgrad.ops.hvp(f, x, 1.0))(x),
        lambda: kgrad.hessian(model_of(f), POINTS),
    ):
        with pytest.raises((NotImplementedError, ValueError), match="through.* NumPy"):
            ask()


@both_ways
def test_a_rule_that_calls_a_decorated_function_gives_one_order_more(wrap):
    second = wrap(lambda x: kgrad.ops.hvp(bessel_to_second_order, x, 1.0))
    close(second(ops.convert_to_tensor(POINTS)), np.array([[-0.45393], [-0.32515]]))


def test_a_stop_gradient_in_a_rule_is_a_deliberate_zero():
    sine = kgrad.custom_gradient(
        lambda x: (ops.sin(x), lambda u: u * ops.cos(ops.stop_gradient(x)))
    )
    close(kgrad.ops.hvp(lambda x: sine(x) + x * x, POINTS, 1.0), 2)


def test_a_detour_through_numpy_beside_a_working_branch():
    def f(x, stop=False):
        detour = (
            on_host(np.sin, x, stop=False) if not stop else ops.stop_gradient(on_host(np.sin, x))
        )
        return x + detour

    for ask in (lambda: kgrad.ops.gradient(f, X), lambda: kgrad.gradient(model_of(f), X)):
        with pytest.raises(ValueError, match="NumPy|callbacks do not support"):
            ask()
    close(kgrad.gradient(model_of(lambda x: f(x, stop=True)), X), 1)


@pytest.mark.slow
@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "reflect", "wrap"])
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_an_image_warp_has_its_transpose_as_gradient(interpolation, fill_mode):
    def warp(x, matrix=(0.6, 0.3, -0.85, -0.2, 1.3, 0.42, 0, 0)):
        matrices = ops.tile(ops.convert_to_tensor([matrix], "float32"), (ops.shape(x)[0], 1))
        return ops.image.affine_transform(x, matrices, interpolation, fill_mode)

    # The warp is linear, so its matrix is the image of the identity.
    matrix = to_numpy(warp(np.eye(15, dtype="float32").reshape(15, 3, 5, 1))).reshape(15, 15)
    x, upstream = normal(2, 3, 5, 1), normal(2, 3, 5, 1, seed=1)
    close(
        kgrad.ops.gradient(warp, x, upstream), (upstream.reshape(2, 15) @ matrix.T).reshape(x.shape)
    )
    model = keras.Sequential([keras.Input((3, 5, 1)), layers.Lambda(warp, output_shape=(3, 5, 1))])
    close(kgrad.jacobian(model, x).reshape(2, 15, 15), np.stack([matrix.T] * 2))
    zoom = kgrad.ops.gradient(
        lambda x: warp(x, (0.5, 0, 0, 0, 0.5, 0, 0, 0)), np.ones((1, 4, 4, 1))
    )
    close(ops.sum(zoom), 16)


def test_an_id_column_beside_numbers_is_named():
    x = keras.Input((2,))
    model = keras.Model(x, layers.Embedding(9, 1)(x[:, 0]) + 2 * x[:, 1:])
    frame = pd.DataFrame({"shop": [1, 4, 7], "price": [2, 3, 5]})
    for ask in (kgrad.sensitivity, kgrad.gradient):
        with pytest.warns(UserWarning, match=r"\['shop'\].*no derivative"):
            ask(model, frame)


def test_an_op_whose_gradient_tensorflow_leaves_out():
    def f(x):
        return x + ops.image.hsv_to_rgb(x)

    x = np.full((1, 1, 1, 3), 0.3, "float32")
    expected = native_gradient(f, x)
    if BACKEND != "tensorflow":
        return close(kgrad.ops.gradient(f, x), expected)
    with pytest.raises(ValueError, match="HSVToRGB"):
        kgrad.ops.gradient(f, x)
    close(native_gradient(f, x), 1)  # Outside kgrad, TensorFlow is as it was.


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only its eager tensors pass as arrays")
@pytest.mark.parametrize(
    "leave",
    [
        np.sin,
        lambda x: np.clip(x, -9, 9),
        lambda x: x.numpy() ** 2,
        ops.convert_to_numpy,
        lambda x: np.asarray(x) ** 2,
        lambda x: np.array(list(x)),
        lambda x: ndimage.gaussian_filter(x, 1),
    ],
    ids=["ufunc", "function", "method", "op", "conversion", "list", "scipy"],
)
def test_numpy_on_an_eager_tensor_is_refused_unless_it_is_stopped_or_unused(leave):
    with pytest.raises(ValueError, match="NumPy"):
        kgrad.ops.gradient(lambda x: x * x + leave(x), X)
    close(kgrad.ops.gradient(lambda x: x * x + leave(ops.stop_gradient(x)), X), 2 * X)
    close(kgrad.ops.gradient(lambda x: (leave(x), x * x)[1], X), 2 * X)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only there is NumPy watched")
def test_a_compiler_still_knows_numpys_functions_while_they_are_watched():
    known, found = {np.asarray: "asarray"}, []
    kgrad.ops.gradient(lambda x: (found.append(known[np.asarray]), x * x)[1], X)
    assert found == ["asarray"]
    assert np.asarray is next(iter(known))


def test_numpy_still_converts_a_buffer_inside_a_gradient():
    close(kgrad.ops.gradient(lambda x: ops.multiply(x, np.array(memoryview(X))), X), X)
