"""`kgrad.ops`, and the same operators on data, against closed forms."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import kgrad
from kgrad._operators import matrices
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import (
    compiled,
    compiled_on_jax,
    native_gradient,
    native_weight_gradients,
    sgd_step,
)
from tests.helpers.data import normal
from tests.helpers.models import mlp, mlp_derivatives, text_model
from tests.helpers.noise import last_bias_untrained
from tests.helpers.runtime import BACKEND, MODES

WRAPS = {"eager": lambda f: f, "graph": compiled, "xla": lambda f: compiled(f, xla=True)}
X = normal(4, 3)


@pytest.mark.parametrize("mode", MODES)
def test_scalars_nest_to_fourth_order(mode):
    def derivative(f):
        return lambda x: kgrad.ops.gradient(f, x)

    def pushed(f):
        return lambda x: kgrad.ops.jvp(f, x, 1.0)[1]

    def orders(x):
        return [
            kgrad.ops.gradient(lambda x: x * x, 3),
            derivative(pushed(derivative(pushed(lambda x: x**5))))(x),
            derivative(derivative(derivative(lambda x: x * x)))(x),
            # The inner derivative must not see the outer variable that it closes over.
            derivative(lambda a: a * kgrad.ops.gradient(lambda b: a * b, a))(x),
        ]

    close(WRAPS[mode](orders)(ops.convert_to_tensor(2.0)), [6, 240, 0, 4])


@pytest.mark.parametrize("mode", [*MODES, "data"])
@pytest.mark.parametrize(
    ("outputs", "dense"), [(1, layers.Dense), (3, kgrad.Linear), (8, layers.Dense)]
)
def test_every_operator_on_a_network(mode, outputs, dense):
    model, v, u = mlp(3, outputs, dense=dense), normal(4, 3, seed=1), normal(4, outputs)
    jacobian, hessian = mlp_derivatives(model, X)

    def everything(module, f, x):
        pushed = module.jvp(f, x, v)
        return [
            module.gradient(f, x, upstream=u),
            pushed if module is kgrad else pushed[1],
            *(module.jacobian(f, x), module.hessian(f, x), module.hvp(f, x, v)),
            *(module.laplacian(f, x), module.laplacian(f, x, columns=[2, 0])),
        ]

    if mode == "data":
        results = everything(kgrad, model, X)
    else:
        general = WRAPS[mode](lambda x: everything(kgrad.ops, lambda z: model(z), x))
        results = general(ops.convert_to_tensor(X))
    expected = [
        *(np.einsum("nk,nki->ni", u, jacobian), np.einsum("nki,ni->nk", jacobian, v)),
        *(jacobian, hessian, np.einsum("nkij,nj->ni", hessian, v)),
        *(np.einsum("nkii->nk", hessian), hessian[..., 0, 0] + hessian[..., 2, 2]),
    ]
    close(results, expected)


def test_values_pullbacks_and_divergence():
    model = mlp(3, 3)
    y, jacobian = model.predict(X, verbose=0), mlp_derivatives(model, X)[0]
    close(kgrad.ops.value_and_gradient(model, X), (y, jacobian.sum(1)))
    value, pullback = kgrad.ops.vjp(model, X)
    close(
        [value, pullback(X), pullback(2.0)],
        [y, np.einsum("nk,nki->ni", X, jacobian), 2 * jacobian.sum(1)],
    )
    close(kgrad.ops.divergence(model, X), np.einsum("nii->n", jacobian))


def test_targets_on_data():
    model = mlp(3, 4, head="softmax")
    jacobian, hessian = mlp_derivatives(model, X)
    every, classes = np.arange(4), np.array([3, 0, 1, 1])
    close(kgrad.jacobian(model, X, logits=True, target=2), jacobian[:, 2])
    close(kgrad.hessian(model, X, logits=True, target=classes), hessian[every, classes])
    close(kgrad.laplacian(model, X, logits=True, target="sum"), np.einsum("nkii->n", hessian))
    best = hessian[every, model.predict(X, verbose=0).argmax(1)]
    close(kgrad.hvp(model, X, X[0], logits=True), best @ X[0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_nested_inputs_and_outputs_of_any_rank(mode):
    a, b = normal(2, 2, 3), normal(2)

    def f(x):
        return {"p": x["a"][:, 0] * x["b"][:, None] ** 2, "q": [x["b"] ** 3, x["ids"]]}

    def operators(x):
        tangent = {"a": 1.0, "b": x["b"]}
        return (
            kgrad.ops.jacobian(f, x),
            kgrad.ops.hessian(f, x),
            kgrad.ops.laplacian(f, x),
            kgrad.ops.jvp(f, x, tangent)[1],
        )

    x = {"b": b, "a": a, "ids": np.ones((2, 1), "int32")}
    jacobian, hessian, laplacian, pushed = WRAPS[mode](operators)(
        keras.tree.map_structure(ops.convert_to_tensor, x)
    )
    picks = np.zeros((2, 3, 2, 3))
    picks[:, :, 0] = np.eye(3)
    close(
        jacobian["p"],
        {"a": picks * b[:, None, None, None] ** 2, "b": 2 * a[:, 0] * b[:, None], "ids": None},
    )
    close(hessian["p"]["a"]["b"], 2 * picks * b[:, None, None, None])
    close(hessian["p"]["a"]["a"], np.zeros((2, 3, 2, 3, 2, 3)))
    close(laplacian, {"p": 2 * a[:, 0], "q": [6 * b, None]})
    close(pushed["q"], [3 * b**3, None])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_biharmonic_operator_and_chunks(mode, monkeypatch):
    monkeypatch.setattr(matrices, "CHUNK", 2)

    def laplacian(x):
        return kgrad.ops.laplacian(lambda z: ops.sum(z * z, axis=1) ** 2, x)

    # In d = 3: 4 (d + 2) r^2, then 8 d (d + 2).
    both = WRAPS[mode](lambda x: [laplacian(x), kgrad.ops.laplacian(laplacian, x)])
    close(both(ops.convert_to_tensor(X)), [20 * (X**2).sum(1), np.full(4, 120)])


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4)),
    seed=st.integers(0, 99),
)
def test_adjoint_and_symmetry_identities(shape, seed):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input(shape[1:]),
            kgrad.Linear(3, "softplus"),
            layers.Flatten(),
            layers.Dense(2, "tanh"),
        ]
    )
    x, v, u = (
        normal(*shape, seed=seed),
        normal(*shape, seed=seed + 1),
        normal(shape[0], 2, seed=seed),
    )
    operators = compiled_on_jax(
        lambda x: (
            kgrad.ops.jvp(model, x, v)[1],
            kgrad.ops.gradient(model, x, u),
            kgrad.ops.hessian(model, x),
        )
    )
    pushed, pulled, hessian = to_numpy(operators(x))
    close(np.sum(u * pushed), np.sum(pulled * v))
    close(hessian, hessian.transpose(0, 1, 4, 5, 2, 3))


@last_bias_untrained
@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["gradient", "jvp", "jacobian", "hessian", "hvp", "laplacian", "divergence"]
)
def test_operators_train(name, mode):
    net = mlp(2, 2, dense=kgrad.Linear)
    x = normal(4, 2)

    class Derivative(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = net

        def call(self, inputs):
            extra = [inputs] if name in ("jvp", "hvp") else []
            result = getattr(kgrad.ops, name)(lambda z: self.net(z), inputs, *extra)
            return ops.reshape(result[1] if name == "jvp" else result, (ops.shape(inputs)[0], -1))

    def closed_form_loss():
        w1, b1, w2, _ = net.weights
        h = ops.tanh(ops.matmul(x, w1) + b1)
        jacobian = ops.einsum("ih,nh,hk->nki", w1, 1 - h**2, w2)
        hessian = ops.einsum("ih,jh,nh,hk->nkij", w1, w1, -2 * h * (1 - h**2), w2)
        result = {
            "gradient": ops.sum(jacobian, 1),
            "jvp": ops.einsum("nki,ni->nk", jacobian, x),
            "jacobian": jacobian,
            "hessian": hessian,
            "hvp": ops.einsum("nkij,nj->ni", hessian, x),
            "laplacian": hessian[..., 0, 0] + hessian[..., 1, 1],
            "divergence": jacobian[:, 0, 0] + jacobian[:, 1, 1],
        }[name]
        return ops.mean((result - 1) ** 2)

    expected = native_weight_gradients(net, closed_form_loss)
    close(sgd_step(Derivative(), x, np.ones((4, 1)), **MODES[mode])[0], expected)


def test_forward_mode_follows_custom_rules():
    close(kgrad.ops.jvp(kgrad.GradientReversal(), X, 2 * X), (X, -2 * X))
    clipped = keras.Sequential(
        [
            keras.Input((3,)),
            kgrad.GradientClip(value=0.5, name="clip"),
            layers.Dense(9, name="wide"),
        ]
    )
    with pytest.raises(ValueError, match="'clip'.*linear=False"):
        kgrad.jvp(clipped, X, X)
    close(kgrad.jvp(clipped, X, 1.0, wrt="wide"), np.ones((4, 9)))
    close(kgrad.jacobian(clipped, X)[0], np.clip(clipped.get_weights()[1].T, -0.5, 0.5))


@pytest.mark.parametrize("mode", MODES)
def test_a_rule_that_calls_a_rule_survives_vectorising(mode):
    doubled = kgrad.custom_gradient(lambda x: (x * 1, lambda upstream: 2 * upstream))
    half_square = kgrad.custom_gradient(
        lambda x: (x * x / 2, lambda upstream: doubled(upstream * x))
    )
    hessian = WRAPS[mode](lambda x: kgrad.ops.hessian(half_square, x))(ops.convert_to_tensor(X))
    close(to_numpy(hessian)[:, 1, 1, 1], np.full(4, 2))


def test_zero_hessians():
    linear = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    close(kgrad.hessian(linear, X), np.zeros((4, 2, 3, 3)))
    close(kgrad.ops.hessian(linear, X), np.zeros((4, 2, 3, 3)))
    for hessian in (kgrad.hessian, kgrad.ops.hessian):
        with pytest.warns(UserWarning, match="piecewise linear"):
            close(hessian(mlp(activation="relu"), X), np.zeros((4, 2, 3, 3)))


def test_state_and_losses_leave_a_differentiated_call():
    def make():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [
                keras.Input((3,)),
                layers.Dense(3, activity_regularizer="l2"),
                layers.BatchNormalization(),
                layers.Dropout(0.5, seed=1),
            ]
        )

    plain, differentiated = make(), make()
    y = plain(X, training=True)
    close(kgrad.ops.value_and_gradient(lambda x: differentiated(x, training=True), X)[0], y)
    close([v.numpy() for v in differentiated.variables], [v.numpy() for v in plain.variables])
    close(differentiated.losses, plain.losses)


def test_the_graph_does_not_grow_with_the_outputs():
    def size(outputs):
        model = mlp(400, outputs)
        if BACKEND == "tensorflow":
            graph = (
                compiled(lambda x: kgrad.ops.jacobian(model, x))
                .get_concrete_function(normal(2, 400))
                .graph
            )
            return len(graph.as_graph_def().node)
        if BACKEND == "jax":
            import jax

            return len(jax.make_jaxpr(lambda x: kgrad.ops.jacobian(model, x))(normal(2, 400)).eqns)
        nodes, stack = set(), [kgrad.ops.jacobian(model, normal(2, 400)).grad_fn]
        while stack:
            nodes.add(node := stack.pop())
            stack += [child for child, _ in node.next_functions if child and child not in nodes]
        return len(nodes)

    assert size(100) == size(5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kgrad.ops.gradient(X, X), "must be a function"),
        (lambda: kgrad.ops.gradient(ops.stop_gradient, X), "does not depend differentiably"),
        (lambda: kgrad.ops.gradient(text_model("float32"), np.ones((1, 2))), "'tokens'.*embed"),
        (lambda: kgrad.ops.jacobian(text_model(), np.ones((1, 2), int)), "'tokens'.*embed"),
        (lambda: kgrad.ops.gradient(ops.tanh, X, X[0]), r"`upstream`.*\(4, 3\).*\(3,\)"),
        (lambda: kgrad.ops.jvp(lambda x: x[0] * x[1], [X, X], [X]), "structure"),
        (lambda: kgrad.ops.jacobian(ops.sum, X), "one row per example"),
        (lambda: kgrad.ops.divergence(mlp(), X), "as many outputs as inputs"),
        (lambda: kgrad.ops.laplacian(ops.tanh, X, columns=[3]), r"columns=\[3\]"),
        (lambda: kgrad.ops.gradient(ops.tanh, keras.Input((2,))), "kgrad.Derivatives"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_python_numbers_are_floats():
    close(kgrad.ops.gradient(lambda p: p["a"] * p["b"], {"a": 2.0, "b": 3}), {"a": 3, "b": 2})


def test_a_weight_as_x():
    weight = keras.Variable(X)
    close(kgrad.ops.gradient(ops.square, weight), native_gradient(ops.square, X))


def test_value_and_gradient_with_something_beside_the_value():
    def f(x):
        return ops.sin(x), {"twice": 2 * x, "note": "text", "count": ops.shape(x)[0]}

    x, upstream = np.float32([[1, 2, 3]]), np.float32([[2, 0, -1]])
    (y, aux), gradient = kgrad.ops.value_and_gradient(f, x, upstream, has_aux=True)
    close([y, aux["twice"], gradient], [np.sin(x), 2 * x, upstream * np.cos(x)])
    assert (aux["note"], aux["count"]) == ("text", 1)
    with pytest.raises(ValueError, match="must return a pair"):
        kgrad.ops.value_and_gradient(ops.sin, x, has_aux=True)
