"""`kgrad.gradient`, and the keywords and batching engine that every query shares."""

import gc
import itertools
import threading
import tracemalloc
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers, ops

import kgrad
from kgrad._analysis import data, rows
from tests.helpers import (
    BACKEND,
    Counter,
    assert_state,
    close,
    mlp,
    mlp_derivatives,
    native_gradient,
    normal,
    state_of,
)

X = normal(11, 3)


def square(width=1):
    return keras.Sequential([keras.Input((width,)), layers.Lambda(lambda x: x * x)])


class Rows(keras.utils.PyDataset):
    def __init__(self, x, y=None, endless=False, **kwargs):
        super().__init__(**kwargs)
        self.x, self.y, self.endless = x, x if y is None else y, endless

    @property
    def num_batches(self):
        return None if self.endless else -(-len(self.x) // 4)

    def __getitem__(self, index):
        part = slice(4 * (index % 3), 4 * (index % 3) + 4)
        return self.x[part], self.y[part]


def dataset(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(4)


def reusing_generator(x):
    buffer = np.empty_like(x[:1])
    for row in x:
        buffer[0] = row
        yield (buffer,)


def test_the_square_at_three_is_a_numpy_six():
    result = kgrad.gradient(square(), [[3]])
    assert isinstance(result, np.ndarray) and result.tolist() == [[6.0]]


@pytest.mark.parametrize(
    "wrap",
    [
        *(
            np.array,
            np.ndarray.tolist,
            pd.DataFrame,
            ops.convert_to_tensor,
            Rows,
            reusing_generator,
        ),
        lambda x: x.astype("float64"),
        scipy.sparse.csr_matrix,
        lambda x: dataset(x, x),
        lambda x: (x[i : i + 5] for i in range(0, 11, 5)),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 3])
def test_every_kind_of_data(wrap, batch_size):
    model = mlp()
    close(
        kgrad.gradient(model, wrap(X), batch_size=batch_size), mlp_derivatives(model, X)[0].sum(1)
    )


@pytest.mark.parametrize("dense", [layers.Dense, kgrad.Linear])
def test_targets_and_upstreams(dense):
    model = mlp(3, 4, dense=dense)
    jacobian, y, every = mlp_derivatives(model, X)[0], model.predict(X, verbose=0), np.arange(11)
    upstream = normal(11, 4)

    def gradient(**keywords):
        return kgrad.gradient(model, X, batch_size=4, **keywords)

    close(gradient(target=2), jacobian[:, 2])
    close(gradient(target=-1), jacobian[:, 3])
    close(gradient(target=every % 4), jacobian[every, every % 4])
    close(gradient(target="predicted"), jacobian[every, y.argmax(1)])
    close(gradient(target="sum"), jacobian.sum(1))
    close(gradient(upstream=upstream), np.einsum("nk,nki->ni", upstream, jacobian))
    close(gradient(upstream=upstream[0]), np.einsum("k,nki->ni", upstream[0], jacobian))
    for k in range(2):  # The same code, over a value that has changed.
        close(gradient(target=lambda y: y[:, k] ** 2), 2 * y[:, [k]] * jacobian[:, k])  # noqa: B023


class Subclassed(keras.Model):
    def __init__(self, inner, after=None):
        super().__init__()
        self.inner, self.after = inner, after or (lambda y: y)

    def call(self, inputs):
        return self.after(self.inner(inputs))


def ending(net, last):
    inputs = keras.Input((3,))
    return keras.Model(inputs, last(net(inputs)))


@pytest.mark.parametrize("kind", ["dense", "layer", "activation", "operation", "nested", "hidden"])
def test_a_softmax_gives_the_predicted_class(kind):
    net = mlp(3, 4, head="softmax" if kind in ("dense", "nested") else None)
    model = {
        "dense": lambda: net,
        "layer": lambda: ending(net, layers.Softmax()),
        "activation": lambda: ending(net, layers.Activation("softmax")),
        "operation": lambda: ending(net, ops.softmax),
        "nested": lambda: Subclassed(net),
        "hidden": lambda: Subclassed(net, ops.softmax),
    }[kind]()
    p, jacobian, every = model.predict(X, verbose=0), mlp_derivatives(net, X)[0], np.arange(11)
    best = jacobian[every, p.argmax(1)]
    expected = p.max(1)[:, None] * (best - np.einsum("nk,nki->ni", p, jacobian))
    close(kgrad.gradient(model, X), expected)
    with pytest.raises(ValueError, match="always sum to 1"):
        kgrad.gradient(model, X, target="sum")
    if kind == "hidden":
        with pytest.raises(ValueError, match="straight from a softmax"):
            kgrad.gradient(model, X, logits=True)
    else:
        net.layers[-1].kernel.assign(net.layers[-1].kernel * 1000)  # Saturated.
        best = mlp_derivatives(net, X)[0][every, model.predict(X, verbose=0).argmax(1)]
        close(kgrad.gradient(model, X, logits=True), best, atol=1e-3)


def test_outputs_that_sum_to_one_by_chance_are_no_softmax():
    identity = keras.Sequential([keras.Input((2,)), layers.Identity()])
    close(kgrad.gradient(identity, [[0.25, 0.75]]), np.ones((1, 2)))


@pytest.mark.parametrize("subclassed", [False, True])
@pytest.mark.parametrize(
    "x", [np.arange(4)[:, None], pd.DataFrame({"a": [1, 2, 3, 4]}), pd.Series([1, 2, 3, 4])]
)
def test_integer_data_is_cast(x, subclassed):
    model = keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.5))]
    )
    model = Subclassed(model) if subclassed else model
    close(kgrad.gradient(model, x), np.full((4, 1), 0.5))


def text_model(dtype="int32"):
    return keras.Sequential(
        [
            keras.Input((None,), dtype=dtype, name="tokens"),
            layers.Embedding(9, 3, mask_zero=True, name="embed"),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, "tanh"),
        ]
    )


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("subclassed", [False, True])
def test_token_ids_point_to_their_embedding(dtype, subclassed):
    net, ids = text_model(dtype), np.array([[3, 5, 0, 0]], dtype)
    model = Subclassed(net) if subclassed else net
    with pytest.raises(ValueError, match=f"'{'x' if subclassed else 'tokens'}'.*wrt='.*embed'"):
        kgrad.gradient(model, ids)
    y = net.predict(ids, verbose=0).item()
    token = (1 - y**2) * net.layers[-1].kernel.numpy()[:, 0] / 2
    close(kgrad.gradient(model, ids, wrt="embed"), np.array([[token, token, 0 * token, 0 * token]]))
    close(kgrad.gradient(model, ids[:, :2], wrt="embed"), np.array([[token, token]]))


def two_inputs(as_dict=True):
    z, a = keras.Input((1,), name="z"), keras.Input((1,), name="a")
    return keras.Model({"z": z, "a": a} if as_dict else [z, a], 3 * z + a)


def test_several_inputs_keep_their_names():
    z, a, three, one = normal(2, 1), normal(2, 1), np.full((2, 1), 3), np.ones((2, 1))
    for model in (two_inputs(), two_inputs(as_dict=False)):
        close(kgrad.gradient(model, {"z": z, "a": a}), {"z": three, "a": one})
        close(
            kgrad.gradient(model, pd.DataFrame({"z": z[:, 0], "a": a[:, 0], "note": "text"})),
            {"z": three, "a": one},
        )
        close(kgrad.gradient(model, {"a": a, "z": z}, wrt="z"), three)
    close(kgrad.gradient(model, [z, a]), [three, one])
    close(kgrad.gradient(model, (z[:, 0], a[:, 0])), (three[:, 0], one[:, 0]))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_beside_floats_are_none(dtype):
    ids, size = keras.Input((2,), dtype=dtype, name="ids"), keras.Input((1,), name="size")
    model = keras.Model(
        [ids, size], ops.sum(layers.Embedding(4, 2, name="embed")(ids), 1) + 2 * size
    )
    x = {"ids": np.ones((3, 2), dtype), "size": normal(3, 1)}
    close(kgrad.gradient(model, x), {"ids": None, "size": np.full((3, 1), 4)})
    with pytest.raises(ValueError, match="'ids'.*wrt='embed'"):
        kgrad.gradient(model, x, wrt="ids")


def test_several_outputs():
    x = keras.Input((3,))
    double, triple = layers.Rescaling(2, name="z")(x), layers.Rescaling(3, name="a")(x)
    for model in (keras.Model(x, [double, triple]), keras.Model(x, {"z": double, "a": triple})):
        for output, slope in (("z", 2), ("a", 3), (0, 2), (-1, 3)):
            close(kgrad.gradient(model, X, output=output), slope)
        with pytest.raises(ValueError, match="pass one name or position as `output`"):
            kgrad.gradient(model, X)


@pytest.mark.parametrize("built", ["add", "nested", "subclassed", "regularized"])
def test_an_inner_layer_however_the_model_was_built(built):
    hidden, head = layers.Dense(5, "tanh", name="hidden"), layers.Dense(2, "sigmoid")
    model = keras.Sequential(name="backbone")
    model.add(hidden)
    model.add(head)
    model.build((None, 3))
    if built != "add":
        model = {
            "nested": lambda m: ending(m, layers.Identity()),
            "subclassed": Subclassed,
            "regularized": lambda m: kgrad.Regularized(m, []),
        }[built](model)
    h, tangent = hidden(X), normal(11, 5)
    for name in ("hidden", "backbone/hidden"):
        close(kgrad.gradient(model, X, wrt=name), native_gradient(head, h))
    close(kgrad.jvp(model, X, tangent, wrt="hidden", logits=True), tangent @ head.kernel.numpy())
    assert "call" not in vars(hidden) and head.activation is keras.activations.sigmoid


def test_inner_layers_that_cannot_be_used_are_explained():
    class Tangle(keras.Model):
        def __init__(self):
            super().__init__()
            self.twice, self.never = layers.Dense(3, name="twice"), layers.ReLU(name="never")
            self.left = keras.Sequential([layers.Dense(3, name="block")], name="left")
            self.right = keras.Sequential([layers.Dense(3, name="block")], name="right")
            self.steps = layers.TimeDistributed(layers.Dense(1, name="each"), name="steps")

        def call(self, x):
            return self.steps(self.right(self.left(self.twice(self.twice(x))))[..., None])

    model = Tangle()
    model(X)
    for name, message in {
        "twice": "runs several times",
        "never": "never runs",
        "block": r"\['left/block', 'right/block'\]",
        "each": "several times inside 'steps'",
        "twise": r"Did you mean .*'twice'",
    }.items():
        with pytest.raises(ValueError, match=message):
            kgrad.gradient(model, X, wrt=name)
    assert not any("call" in vars(layer) for layer in model.layers)
    assert kgrad.gradient(model, X, wrt="left/block").shape == (11, 3)


def test_another_thread_sees_the_model_untouched():
    outputs, expected = [], []

    class Pause(keras.Layer):
        def call(self, inputs):
            if expected and threading.current_thread() is threading.main_thread():
                thread = threading.Thread(target=lambda: outputs.append(model(X)))
                thread.start()
                thread.join()
            return inputs

    model = keras.Sequential(
        [keras.Input((3,)), Pause(), layers.Dense(4, name="inner"), layers.Dense(2, "softmax")]
    )
    expected.append(model(X))
    close(
        kgrad.gradient(model, 2 * X, wrt="inner", target=0, logits=True),
        np.tile(model.layers[-1].kernel.numpy()[:, 0], (11, 1)),
    )
    assert outputs
    close(outputs, expected * len(outputs))


def test_no_query_changes_the_model():
    inputs = keras.Input((3,))
    hidden = layers.Dropout(0.5)(layers.BatchNormalization(name="norm")(inputs))
    model = keras.Model(inputs, layers.Dense(2, "tanh")(hidden))
    before = state_of(model)
    close(kgrad.gradient(model, X), native_gradient(lambda x: model(x, training=False), X))
    kgrad.hessian(model, X, wrt="norm")
    kgrad.smoothgrad(model, X, samples=2)
    assert_state(model, before)


@pytest.mark.parametrize(("first", "second"), [(1e-4, 1e-4), (30.0, 30.0)])
def test_float16_neither_underflows_nor_overflows(first, second):
    keras.config.set_dtype_policy("mixed_float16")
    model = keras.Sequential(
        [
            layers.Dense(1, kernel_initializer=keras.initializers.Constant(w))
            for w in (first, second)
        ]
    )
    x = np.ones((2, 1), "float32")
    model(x)
    for result in (
        kgrad.gradient(model, x),
        kgrad.jvp(model, x, 1.0),
        kgrad.jacobian(model, x)[:, 0],
    ):
        close(result, first * second, rtol=5e-3, atol=0)
    model.add(layers.Rescaling(first, name="last"))
    close(kgrad.gradient(model, x, wrt=model.layers[0].name), first * second, rtol=5e-3, atol=0)


def test_one_compilation_serves_other_data_weights_and_targets():
    counter = Counter()
    model = keras.Sequential([keras.Input((3,)), counter, *mlp().layers])
    queries = [
        lambda x, k: kgrad.gradient(model, x, target=k, batch_size=4),
        lambda x, k: kgrad.hessian(model, x, target=k),
        lambda x, k: kgrad.jvp(model, x, x + k),
        lambda x, k: kgrad.gradient(model, x, wrt="hidden"),
        lambda x, k: kgrad.integrated_gradients(model, x, baseline=k, target=lambda y: y[:, 0]),
    ]
    for query in queries:
        query(X[:8], 0)
    traces = counter.calls
    model.set_weights([2 * weight for weight in model.get_weights()])
    results = [query(normal(23, 3), 1) for query in queries]
    assert counter.calls == traces or BACKEND == "torch"  # torch does not trace.
    close(results[0], mlp_derivatives(model, normal(23, 3))[0][:, 1])


def test_a_changed_model_is_traced_again():
    model = mlp(head="sigmoid")
    kgrad.gradient(model, X)
    model.layers[-1].activation = keras.activations.linear
    close(kgrad.gradient(model, X), mlp_derivatives(model, X)[0].sum(1))
    model.add(layers.Rescaling(3.0))
    close(kgrad.gradient(model, X), 3 * mlp_derivatives(model, X)[0].sum(1))


def test_a_declared_batch_size_binds_only_where_it_must():
    built_by_a_batch = keras.Sequential([layers.Dense(1, kernel_initializer="ones")])
    built_by_a_batch(X[:4])
    close(kgrad.gradient(built_by_a_batch, X, batch_size=5), np.ones((11, 3)))
    fixed = keras.Sequential(
        [keras.Input((3,), batch_size=4), layers.Lambda(lambda x: ops.reshape(x * x, (4, 3)))]
    )
    close(kgrad.gradient(fixed, X), 2 * X)


def test_the_cache_does_not_keep_a_model_alive():
    model = mlp()
    kgrad.gradient(model, X)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x[i : i + 1000] for i in range(0, len(x), 1000))]
)
def test_working_memory_does_not_grow_with_the_rows(wrap):
    model, peaks = mlp(), []
    for count in (20_000, 20_000, 200_000):
        x = np.ones((count, 3), "float64")
        tracemalloc.start()
        result = kgrad.gradient(model, wrap(x))
        peaks.append(tracemalloc.get_traced_memory()[1] - result.nbytes)
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 300_000  # One more copy of the result would be 2,400,000.


def test_the_progress_bar_waits_for_long_work(capsys, monkeypatch):
    kgrad.gradient(square(3), X, batch_size=4)
    assert not capsys.readouterr().out
    monkeypatch.setattr(rows, "_SECONDS_BEFORE_PROGRESS", -1)
    kgrad.gradient(square(3), X, batch_size=4)
    assert "3/3" in capsys.readouterr().out


def test_rows_that_are_not_finite_are_counted():
    root = keras.Sequential([keras.Input((1,)), layers.Lambda(ops.sqrt)])
    with pytest.warns(RuntimeWarning, match="not finite in 2 of 3 rows"):
        result = kgrad.gradient(root, [[0.0], [4.0], [-1.0]], batch_size=2)
    assert result[1] == 0.25


def test_endless_data_needs_steps(monkeypatch):
    monkeypatch.setattr(data, "MAX_OPEN_BATCHES", 50)
    for make in (
        lambda: dataset(X).repeat(),
        lambda: Rows(X, endless=True),
        lambda: itertools.cycle([X[:4], X[4:8]]),
    ):
        with pytest.raises(ValueError, match="steps="):
            kgrad.gradient(square(3), make())
        close(kgrad.gradient(square(3), make(), steps=2), 2 * X[:8])


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (X[:0], {}, "`x` is empty"),
        (iter([]), {}, "`x` is empty"),
        (None, {}, "`x` is empty"),
        (X[:, :2], {}, r"'features' of `x` must have shape \(None, 3\).*\(11, 2\)"),
        (X[0], {}, r"x\[None\]"),
        ({"other": X}, {}, r"lacks the input\(s\) \['features'\]"),
        ([X, X], {}, "one array for each"),
        (np.full((2, 3), "a"), {}, "must hold numbers"),
        (iter([X, X[:, :2]]), {}, "Batch 1"),
        (X, {"target": 2}, "pass 0 to 1. Received: target=2"),
        (X, {"target": [0, 1]}, "one entry per row"),
        (iter([X]), {"target": [0] * 12}, "It has 12, and `x` has 11"),
        (X, {"target": 0.5}, "`target` must be"),
        (X, {"target": "best"}, "`target` must be"),
        (X, {"target": ops.sum}, "same rows"),
        (X, {"target": 0, "upstream": 1}, "not both"),
        (X, {"upstream": np.ones((11, 3))}, r"`upstream`.*\(11, 2\).*\(11, 3\)"),
        (X, {"logits": True}, "softmax or sigmoid"),
        (X, {"wrt": 0}, "`wrt` must be the name"),
        (X, {"batch_size": 0}, "batch_size=0"),
        (X, {"steps": 1}, "slice it"),
        (X, {"verbose": "loud"}, "`verbose`"),
    ],
)
def test_bad_input(x, keywords, message):
    model = mlp()
    before = state_of(model)
    with pytest.raises((TypeError, ValueError), match=message):
        kgrad.gradient(model, x, **keywords)
    assert_state(model, before)


def test_bad_models():
    unbuilt = keras.Sequential([layers.Dense(1)])
    with pytest.raises(ValueError, match="must be built"):
        kgrad.gradient(unbuilt, X)
    assert not unbuilt.built
    with pytest.raises(ValueError, match="does not depend differentiably on 'features'"):
        kgrad.gradient(
            keras.Sequential(
                [
                    keras.Input((3,), name="features"),
                    layers.Lambda(ops.stop_gradient),
                    layers.Dense(1),
                ]
            ),
            X,
        )
    with pytest.raises(TypeError, match="kgrad.ops"):
        kgrad.gradient(lambda x: x, X)


def test_a_result_too_large_for_memory_is_refused_at_once():
    model = keras.Sequential([keras.Input((10_000,)), layers.Activation("tanh")])
    with pytest.raises(MemoryError, match=r"GiB.*`target`"):
        kgrad.hessian(model, np.zeros((10, 10_000), "float32"))
