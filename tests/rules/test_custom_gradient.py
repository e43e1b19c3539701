import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled, native_gradient, native_weight_gradients, sgd_step
from tests.helpers.data import LINE_X, LINE_Y, normal
from tests.helpers.models import cube, line_layer
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND, MODES


def right_rule(inputs, upstream, variables):
    return upstream * variables[0], [ops.matmul(ops.transpose(inputs), upstream)]


def fit_line(model, **options):
    model.compile(keras.optimizers.SGD(0.01), "mse", auto_scale_loss=False, **options)
    model.fit(LINE_X, LINE_Y, verbose=0)
    return model.get_weights()[0].item()


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sequential", "model"])
def test_one_step_on_a_line(kind, mode, policy):
    keras.config.set_dtype_policy(policy)
    model = (
        line_layer(right_rule, keras.Model)
        if kind == "model"
        else keras.Sequential([line_layer(right_rule)])
    )
    assert fit_line(model, **MODES[mode]) == pytest.approx(
        0.625, abs=1e-6 if policy == "float32" else 2e-4
    )
    close(model.predict(LINE_X, verbose=0), 0.625 * LINE_X, atol=5e-3)
    assert model.evaluate(LINE_X, LINE_Y, verbose=0) == pytest.approx(
        np.mean((0.625 * LINE_X - LINE_Y) ** 2), rel=2e-3
    )


@ignoring("Dynamo detected a call")
@pytest.mark.parametrize(
    "options", [*MODES.values(), *[{"jit_compile": True}] * (BACKEND == "torch")]
)
def test_training_uses_the_rule_and_not_autodiff(options, monkeypatch):
    if BACKEND == "torch":  # Trace with `torch.compile`, but spare its C++ build.
        import torch

        original = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **_: original(f, backend="aot_eager"))

    def doubled(inputs, upstream, variables):
        return None, {"w": 2 * ops.matmul(ops.transpose(inputs), upstream)}

    assert fit_line(keras.Sequential([line_layer(doubled)]), **options) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x, u, v: u, r"weight\(s\) \['w'\].*return input_grads, \{\"w\": \.\.\.\}"),
        (lambda x, u, v: (u, {}), r"leaves out the weight\(s\) \['w'\]"),
        (lambda x, u, v: (u, {"w": None, "b": None}), "names no weight with 'b'"),
        (lambda x, u, v: (u, [None, None]), "must list 1 weight gradient"),
        (lambda x, u, v: ((u, u), [None]), "structure of `inputs`"),
        (lambda x, u, v: (u, ["text"]), "must return a tensor"),
        (
            lambda x, u, v: (ops.matmul(x, ops.transpose(u)), [None]),
            r"(?s)input `inputs`.*\(6, 1\).*\(6, 6\)",
        ),
        (lambda x, u, v: (u, [u * x]), r"(?s)weight `w`.*\(1, 1\).*\(6, 1\)"),
    ],
)
def test_a_malformed_rule_is_explained(rule, message):
    layer = line_layer(rule)
    layer.build((None, 1))
    with pytest.raises(ValueError, match=message) as raised:
        native_gradient(layer, LINE_X)
    assert "layer 'line'" in str(raised.value)


@pytest.mark.parametrize("mode", MODES)
def test_a_wrong_shape_stops_fit_even_when_the_batch_size_is_unknown(mode):
    layer = line_layer(lambda x, u, v: (ops.matmul(x, ops.transpose(u)), [None]))
    # JAX sees the rule as soon as the layer is called, the others in the first step.
    with pytest.raises(Exception, match="wrong shape for input `inputs`|36 values"):
        fit_line(keras.Sequential([keras.Input((1,)), layers.Dense(1), layer]), **MODES[mode])


def test_a_raw_variable_points_to_add_weight():
    import tensorflow as tf

    class Raw(keras.Layer):
        def build(self, input_shape):
            self.w = tf.Variable(2.0)

        @kgrad.custom_gradient
        def call(self, inputs):
            return inputs * 2, lambda upstream: upstream * 2

    with pytest.raises(TypeError, match="(?s)`w` of layer.*add_weight"):
        Raw()(LINE_X)


@kgrad.custom_gradient
def opaque_exp(x):
    return ops.exp(ops.stop_gradient(x)), lambda upstream, outputs: upstream * outputs


@kgrad.custom_gradient
def recursive_exp(x):
    return ops.exp(ops.stop_gradient(x)), lambda upstream: upstream * recursive_exp(x)


@pytest.mark.parametrize("differentiate", [native_gradient, kgrad.ops.gradient])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled, lambda f: compiled(f, xla=True)])
@pytest.mark.parametrize(
    ("function", "expected"),
    [(cube, [12, 12, 6]), (opaque_exp, [np.exp(2)] * 3), (recursive_exp, [np.exp(2)] * 3)],
)
def test_rules_are_right_to_third_order(function, expected, wrap, differentiate):
    def first(x):
        return differentiate(function, x)

    def second(x):
        return differentiate(first, x)

    orders = wrap(lambda x: [first(x), second(x), differentiate(second, x)])
    close(orders(ops.convert_to_tensor(2.0)), expected)


def test_nested_and_integer_inputs_and_several_outputs():
    @kgrad.custom_gradient
    def mix(pair, scale, counts, label, *, training=False):
        assert (scale, label.shape, training) == (3, (2, 3), True)

        def grad(of_sum, of_dict, of_label):
            assert of_label.dtype == label.dtype
            return {"z": 7 * of_sum, "a": [of_dict["p"] * 5, None]}, None, None

        return (pair["z"] + pair["a"][0], {"p": pair["a"][1] * 2}, label + 1), grad

    u, v, ids = normal(2, 3), normal(2, 3, seed=1), ops.ones((2, 3), "int32")

    def total(pair):
        added, named, _ = mix(pair, 3, ids, ids, training=True)
        return added * ops.convert_to_tensor(u) + named["p"] * ops.convert_to_tensor(v)

    result = native_gradient(total, {"z": normal(2, 3), "a": [normal(2, 3), normal(2, 3)]})
    close(result, {"z": 7 * u, "a": [5 * v, 0 * v]})


class Nested(keras.Layer):
    """Its rule gives each weight the constant that `constants` lists for it."""

    def __init__(self, constants, **kwargs):
        super().__init__(**kwargs)
        vars(self)["constants"], vars(self)["seen"] = constants, []
        self.proj = layers.Dense(4)
        self.blocks = [layers.Dense(2, use_bias=False)]

    def build(self, input_shape):
        self.first = self.add_weight(shape=(5,))
        self.fixed = self.add_weight(shape=(6,), trainable=False)
        self.count = self.add_weight(shape=(), dtype="int32", trainable=False)
        self.last = self.add_weight(shape=(7,))

    @kgrad.custom_gradient
    def call(self, inputs):
        def grad(upstream, variables):
            self.seen[:] = [
                (tuple(v.shape), keras.backend.standardize_dtype(v.dtype)) for v in variables
            ]
            shapes = dict(zip(KEYS, self.seen))
            return None, {key: ops.full(shapes[key][0], c) for key, c in self.constants.items()}

        return self.blocks[0](self.proj(inputs)), grad


KEYS = ["first", "fixed", "last", "proj.kernel", "proj.bias", "blocks.0.kernel"]
CONSTANTS = {
    "blocks.0.kernel": 5.0,
    "proj.bias": 4.0,
    "first": 1.0,
    "last": 2.0,
    "proj.kernel": 3.0,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("policy", "frozen"), [("float32", False), ("mixed_float16", True)])
def test_variables_keep_their_order_and_paths_reach_sublayers(mode, policy, frozen):
    keras.config.set_dtype_policy(policy)
    layer = Nested(CONSTANTS)
    model = keras.Sequential([keras.Input((3,)), layer])
    layer.proj.trainable = not frozen
    implied, _ = sgd_step(model, normal(4, 3), normal(4, 2), auto_scale_loss=False, **MODES[mode])
    close(implied, [1, 2, 5] if frozen else [1, 2, 3, 4, 5])
    shapes = [(5,), (6,), (7,), (3, 4), (4,), (4, 2)]
    assert layer.seen == [(shape, layer.compute_dtype) for shape in shapes]


def test_sublayers_that_build_in_the_first_call_give_the_same_output_as_later():
    layer, x = Nested(CONSTANTS), normal(4, 3)
    close(layer(x), layer(x), rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_shared_layer_adds_up_and_masks_and_gathers_pass(mode):
    def make(dense):
        ids = keras.Input((4,), dtype="int32")
        shared = dense(3, "tanh")
        hidden = shared(shared(layers.Embedding(5, 3, mask_zero=True)(ids)))
        pooled = layers.GlobalAveragePooling1D()(hidden)
        return keras.Model(ids, ops.take(dense(3)(pooled), [2, 0], axis=1))

    ours, theirs = make(kgrad.Linear), make(layers.Dense)
    ours.set_weights(theirs.get_weights())
    x, y = np.array([[1, 2, 0, 0], [3, 4, 1, 0]]), normal(2, 2)
    close(sgd_step(ours, x, y, **MODES[mode])[0], sgd_step(theirs, x, y, **MODES[mode])[0])


@pytest.mark.parametrize("mode", MODES)
def test_state_losses_and_dropout_inside_a_rule(mode):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.5)
            self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, inputs, training=False):
            return self.forward_pass(inputs, training=training)

        def forward_pass(self, inputs, training):
            self.seen.assign(self.seen + 1)
            self.add_loss(ops.sum(inputs**2))
            return self.dropout(inputs, training=training)

    class Ruled(Block):
        @kgrad.custom_gradient
        def forward_pass(self, inputs, training):
            # Calling the dropout again must draw the mask of the forward pass.
            outputs = super().forward_pass(inputs, training)
            return outputs, lambda upstream: (self.dropout(upstream, training=training), {})

    results = []
    for kind in (Block, Ruled):
        keras.utils.set_random_seed(0)
        dense = layers.Dense(4, kernel_initializer=keras.initializers.GlorotUniform(0))
        model = keras.Sequential([keras.Input((3,)), dense, kind()])
        results.append([*sgd_step(model, normal(5, 3), normal(5, 4), **MODES[mode])])
        results[-1] += [variable.numpy() for variable in model.non_trainable_variables]
    close(*results)


def test_a_rule_works_when_vectorised():
    @kgrad.custom_gradient
    def tripled(x):
        return x * 1, lambda upstream: 3 * upstream

    per_row = ops.vectorized_map if BACKEND != "torch" else None
    x = normal(4, 2)
    if per_row is None:
        import torch

        close(torch.vmap(torch.func.grad(lambda row: tripled(row).sum()))(torch.tensor(x)), 3.0)
    else:
        close(per_row(lambda row: native_gradient(tripled, row), ops.convert_to_tensor(x)), 3.0)


def test_tensors_that_would_get_no_gradient_are_refused():
    weight = keras.Variable(np.ones(1, "float32"), name="outside")

    @kgrad.custom_gradient
    def scaled(x, by=1.0):
        return x * by, lambda upstream: upstream * by

    @kgrad.custom_gradient
    def capturing(x):
        return ops.multiply(x, weight), lambda upstream: upstream

    with pytest.raises(TypeError, match="`by` reached function `scaled` by keyword"):
        scaled(LINE_X, by=ops.ones(()))
    with pytest.raises(ValueError, match="'outside' is used by function `capturing`"):
        capturing(LINE_X)
    with pytest.raises(TypeError, match="symbolic tensor"):
        scaled(keras.Input((1,)))
    weight.trainable = False
    close(capturing(LINE_X), LINE_X)


def test_a_weight_passed_by_position_gets_its_gradient():
    @kgrad.custom_gradient
    def product(x, w):
        return x * w, lambda upstream: (upstream * w, 2 * ops.sum(upstream * x, axis=0))

    layer = layers.Dense(1)
    layer.build((None, 1))
    gradients = native_weight_gradients(layer, lambda: ops.sum(product(LINE_X, layer.bias)))
    close(gradients[1], [2 * LINE_X.sum()])


def test_wrong_forms_of_the_decorated_function():
    with pytest.raises(TypeError, match=r"must return `\(outputs, grad\)`"):
        kgrad.custom_gradient(lambda x: x)(LINE_X)
    two_outputs = kgrad.custom_gradient(lambda x: ((x, x), lambda upstream: upstream))
    with pytest.raises(TypeError, match="must take 2 upstream"):
        native_gradient(lambda x: two_outputs(x)[0], LINE_X)
    with pytest.raises(TypeError, match="keyword-only"):
        kgrad.custom_gradient(False)
