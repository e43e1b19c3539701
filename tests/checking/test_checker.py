import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers import checker_cases as cases
from tests.helpers.assertions import assert_state, state_of
from tests.helpers.data import LINE_X, normal
from tests.helpers.models import cube, line_layer
from tests.helpers.noise import maybe_inconclusive
from tests.helpers.runtime import BACKEND


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "tensor", "opaque"), cases.WRONG_RULES)
def test_every_seeded_fault_is_caught_and_named(fault, tensor, opaque):
    assert cases.is_caught(fault, tensor, opaque)


@pytest.mark.parametrize("opaque", [False, True])
def test_the_same_rule_without_a_fault_passes_to_second_order(opaque):
    assert kgrad.check_gradients(cases.Bilinear(opaque=opaque), normal(4, 4), order=2).passed


@maybe_inconclusive
@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(cases.STOCK_LAYERS)))
def test_stock_layers_raise_no_alarm(index, name):
    # One seed and scale each; `benchmarks/checker.py` runs them all.
    report = cases.check_stock_layer(name, index, cases.SCALES[index % 3])
    assert report.passed, report


def test_weights_returned_as_their_own_gradient_are_named():
    layer = line_layer(lambda inputs, upstream, variables: (upstream * variables[0], variables))
    with pytest.raises(kgrad.GradientCheckError, match="WRONG") as raised:
        kgrad.check_gradients(layer, LINE_X)
    assert raised.value.report.failures == [layer.w.path]
    assert not pickle.loads(pickle.dumps(raised.value)).report.passed


def test_weights_of_one_name_are_told_apart():
    doubled = kgrad.custom_gradient(lambda kernel: (kernel, lambda upstream: 2 * upstream))

    class Doubled(kgrad.Linear):
        def call(self, inputs):
            return ops.matmul(inputs, doubled(self.kernel)) + self.bias

    def block(name, kind):
        inputs = keras.Input((3,))
        return keras.Model(inputs, kind(3, name="dense")(inputs), name=name)

    model = keras.Sequential([keras.Input((3,)), block("a", kgrad.Linear), block("b", Doubled)])
    report = kgrad.check_gradients(model, normal(2, 3), raise_on_failure=False)
    assert report.failures == ["b/dense/kernel"]
    assert "a/dense/kernel" in str(report)


@pytest.mark.parametrize(("slope", "passes"), [(2.0, True), (2.02, False)])
def test_a_foreign_decorator_beside_ours(slope, passes):
    @keras.ops.custom_gradient
    def square(x):
        def grad(*args, upstream=None):
            return (args[-1] if upstream is None else upstream) * slope * x

        return x * x, grad

    report = kgrad.check_gradients(lambda x: cube(square(x)), normal(3, 2), raise_on_failure=False)
    assert report.failures == ([] if passes else ["x"])


@pytest.mark.parametrize(("slope", "passes"), [(2.0, True), (1.0, False)])
def test_a_forward_pass_that_autodiff_sees_only_in_part(slope, passes):
    square = kgrad.custom_gradient(lambda x: (x * ops.stop_gradient(x), lambda u: slope * x * u))
    assert kgrad.check_gradients(square, normal(3, 2), raise_on_failure=False).passed == passes


@maybe_inconclusive
def test_kinks_and_ties_are_no_fault():
    relu = kgrad.custom_gradient(lambda x: (ops.relu(x), lambda u: u * ops.cast(x >= 0, u.dtype)))
    assert kgrad.check_gradients(relu, [[0.0, 1.0, -1.0, 0.0]]).passed
    assert kgrad.check_gradients(layers.MaxPooling1D(2), np.ones((2, 4, 3))).passed
    assert kgrad.check_gradients(cases.STOCK_LAYERS["ReLU network"][0](), np.zeros((4, 5))).passed


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("opaque", [False, True])
def test_one_percent_is_found_at_any_scale(scale, opaque):
    def make(slope):
        hide = ops.stop_gradient if opaque else lambda y: y
        return kgrad.custom_gradient(lambda x: (hide(x * x), lambda u: slope * x * u))

    x = scale * normal(3, 4)
    assert kgrad.check_gradients(make(2.0), x).passed
    assert not kgrad.check_gradients(make(2.02), x, raise_on_failure=False).passed


def test_straight_through_needs_a_reference():
    layer, x = kgrad.StraightThrough("round"), normal(3, 4)
    assert not kgrad.check_gradients(layer, x, raise_on_failure=False).passed
    assert kgrad.check_gradients(layer, x, reference=lambda x: x).passed
    assert not kgrad.check_gradients(layer, x, reference=ops.tanh, raise_on_failure=False).passed


def test_an_undeclared_nonlinear_rule_is_found():
    def clip(x):
        return x, lambda upstream: ops.clip(upstream, -50, 50)

    report = kgrad.check_gradients(
        kgrad.custom_gradient(clip), normal(3, 2), raise_on_failure=False
    )
    assert "linear=False" in str(report) and report.failures == ["x"]
    assert kgrad.check_gradients(kgrad.custom_gradient(clip, linear=False), normal(3, 2)).passed


def test_a_gradient_that_is_not_finite_fails():
    report = kgrad.check_gradients(lambda x: ops.sqrt(x), [0.0, 1.0], raise_on_failure=False)
    assert "not finite" in str(report)


def test_tolerances_can_be_set():
    layer = cases.Bilinear("1% off", "left")
    assert kgrad.check_gradients(layer, normal(4, 4), rtol=0.05).passed


def test_integer_ids_mixed_precision_and_several_arguments():
    assert kgrad.check_gradients(layers.Embedding(5, 3), np.array([[1, 2], [4, 1]])).passed
    assert kgrad.check_gradients(
        kgrad.Linear(3, "tanh", dtype="mixed_float16"), normal(4, 2)
    ).passed

    @kgrad.custom_gradient
    def product(a, b):
        return a * b["k"], lambda upstream: (upstream * b["k"], {"k": upstream})

    report = kgrad.check_gradients(
        product, [normal(2), {"k": normal(2, seed=1)}], raise_on_failure=False
    )
    assert report.failures == ["b['k']"]


def test_nothing_changes():
    model = keras.Sequential(
        [keras.Input((3,)), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)]
    )
    before = state_of(model)
    assert kgrad.check_gradients(model, normal(5, 3), training=True).passed
    assert_state(model, before)


@pytest.mark.slow
def test_forward_passes_do_not_grow_with_the_weights(monkeypatch):
    passes = []
    original = keras.Variable.assign
    monkeypatch.setattr(keras.Variable, "assign", lambda *args: passes.append(1) or original(*args))
    model = keras.Sequential([keras.Input((1000,)), kgrad.Linear(1000, use_bias=False)])
    assert kgrad.check_gradients(model, normal(2, 1000)).passed
    assert 0 < len(passes) < 200


def test_a_forward_pass_in_numpy():
    @kgrad.custom_gradient
    def sine(x):
        if BACKEND == "jax":
            import jax

            y = jax.pure_callback(np.sin, x, ops.stop_gradient(x))
        else:
            y = ops.convert_to_tensor(np.sin(ops.convert_to_numpy(x)))
        return y, lambda upstream: upstream * ops.cos(x)

    assert kgrad.check_gradients(sine, normal(2, 3), order=2).passed


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((layers.Dense, LINE_X), {}, "instance of a layer"),
        ((lambda x: x, np.zeros((0, 2))), {}, "nothing to check"),
        ((lambda x: ops.log(x), [-1.0]), {}, "not finite at `inputs`"),
        ((lambda a, b: a * b, LINE_X), {}, r"arguments \['a', 'b'\]"),
        ((cube, LINE_X), {"order": 0}, "order=0"),
        ((cube, LINE_X), {"reference": lambda x: ops.sum(x)}, "shaped like"),
    ],
)
def test_bad_input(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kgrad.check_gradients(*arguments, **keywords)


def hidden(forward, slope):
    return kgrad.custom_gradient(lambda x: (ops.stop_gradient(forward(x)), lambda u: u * slope(x)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("forward", "slope", "scales"),
    [
        (ops.log, lambda x: 1 / x, [1e7, 1e7, 1e7]),
        (ops.log, lambda x: 1 / x, [1e7, 1, 1e-4]),
        (ops.square, lambda x: 2 * x, [1, 1, 2e5]),
        (ops.square, lambda x: 2 * x, [1e-3, 1e3, 1e9]),
        (lambda x: ops.sum(x * x, axis=1, keepdims=True), lambda x: 2 * x, [1, 1, 1e3]),
    ],
)
def test_a_fault_is_found_in_a_column_of_any_scale(forward, slope, scales, sign):
    x, signs = (1 + np.abs(normal(4, 3))) * scales, np.array([sign, 1, 1], "float32")
    rule = hidden(forward, lambda x: ops.multiply(slope(x), signs))
    assert kgrad.check_gradients(rule, x, raise_on_failure=False).passed == (sign == 1)


def test_what_cannot_be_resolved_is_inconclusive():
    rule = hidden(lambda x: 1e8 + ops.sin(x), lambda x: -ops.cos(x))
    with pytest.warns(UserWarning, match=r"\['x'\] is inconclusive"):
        report = kgrad.check_gradients(rule, normal(4, 3))
    assert report.inconclusive == ["x"] and "inconclusive" in str(report)


@maybe_inconclusive
@pytest.mark.parametrize(
    ("name", "seed"), [("Attention", 0), ("MultiHeadAttention", 0), ("Dense", 1), ("SimpleRNN", 1)]
)
def test_the_rounding_behind_a_saturated_unit_is_no_fault(name, seed):
    assert cases.check_stock_layer(name, seed, 1e3).passed
