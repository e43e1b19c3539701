"""Data in, rows out."""

import itertools
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers, ops

import kgrad
from kgrad._engine import progress, source
from tests.helpers.assertions import close
from tests.helpers.data import Rows, dataset, normal
from tests.helpers.models import Subclassed, mlp, mlp_derivatives, square
from tests.helpers.runtime import BACKEND

X = normal(11, 3)


def reusing_generator(x):
    buffer = np.empty_like(x[:1])
    for row in x:
        buffer[0] = row
        yield (buffer,)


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


def test_a_declared_batch_size_binds_only_where_it_must():
    built_by_a_batch = keras.Sequential([layers.Dense(1, kernel_initializer="ones")])
    built_by_a_batch(X[:4])
    close(kgrad.gradient(built_by_a_batch, X, batch_size=5), np.ones((11, 3)))
    fixed = keras.Sequential(
        [keras.Input((3,), batch_size=4), layers.Lambda(lambda x: ops.reshape(x * x, (4, 3)))]
    )
    close(kgrad.gradient(fixed, X), 2 * X)


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x[i : i + 1000] for i in range(0, len(x), 1000))]
)
def test_working_memory_does_not_grow_with_the_rows(wrap, compiled_at_once):
    model, peaks = mlp(), []
    for count in (200_000, 20_000, 20_000, 200_000):  # The first two compile.
        x = np.ones((count, 3), "float64")
        tracemalloc.start()
        result = kgrad.gradient(model, wrap(x))
        peaks.append(tracemalloc.get_traced_memory()[1] - result.nbytes)
        tracemalloc.stop()
    assert peaks[3] < peaks[2] + 300_000  # One more copy of the result would be 2,400,000.


def test_the_progress_bar_waits_for_long_work(capsys, monkeypatch):
    kgrad.gradient(square(3), X, batch_size=4)
    assert not capsys.readouterr().out
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_PROGRESS", -1)
    kgrad.gradient(square(3), X, batch_size=4)
    assert "3/3" in capsys.readouterr().out


def test_rows_that_are_not_finite_are_counted():
    root = keras.Sequential([keras.Input((1,)), layers.Lambda(ops.sqrt)])
    with pytest.warns(RuntimeWarning, match="not finite in 2 of 3 rows"):
        result = kgrad.gradient(root, [[0.0], [4.0], [-1.0]], batch_size=2)
    assert result[1] == 0.25


def test_endless_data_needs_steps(monkeypatch):
    monkeypatch.setattr(source, "MAX_OPEN_BATCHES", 50)
    for make in (
        lambda: dataset(X).repeat(),
        lambda: Rows(X, endless=True),
        lambda: itertools.cycle([X[:4], X[4:8]]),
    ):
        with pytest.raises(ValueError, match="steps="):
            kgrad.gradient(square(3), make())
        close(kgrad.gradient(square(3), make(), steps=2), 2 * X[:8])


def test_a_result_too_large_for_memory_is_refused_at_once():
    model = keras.Sequential([keras.Input((10_000,)), layers.Activation("tanh")])
    with pytest.raises(MemoryError, match=r"GiB.*`target`"):
        kgrad.hessian(model, np.zeros((10, 10_000), "float32"))


def native_sparse(x):
    if BACKEND == "jax":
        from jax.experimental import sparse

        return sparse.BCOO.fromdense(x)
    return (
        ops.convert_to_tensor(x).to_sparse()
        if BACKEND == "torch"
        else tf_module().sparse.from_dense(x)
    )


def tf_module():
    import tensorflow

    return tensorflow


class Lists(Rows):
    def __getitem__(self, index):
        return list(super().__getitem__(index))


@pytest.mark.parametrize(
    "wrap",
    [
        native_sparse,
        lambda x: tf_module().sparse.from_dense(x),
        lambda x: tf_module().RaggedTensor.from_tensor(x),
        lambda x: dataset(tf_module().sparse.from_dense(x)),
        Lists,
    ],
)
def test_sparse_and_ragged_tensors_and_lists(wrap):
    model, x = mlp(), np.maximum(X, 0)
    close(kgrad.gradient(model, wrap(x), batch_size=3), mlp_derivatives(model, x)[0].sum(1))


def test_a_sparse_matrix_is_made_dense_a_batch_at_a_time():
    model = keras.Sequential([keras.Input((2_000,)), layers.Dense(1, None, False, "ones")])
    x = scipy.sparse.eye(20_000, 2_000, dtype="float32", format="csr")
    kgrad.sensitivity(model, x[:64], batch_size=64)
    tracemalloc.start()
    table = kgrad.sensitivity(model, x, batch_size=64, verbose=0).to_dict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    close(table["x[7]"]["per_std"], np.std(x[:, 7].toarray()))
    assert peak < 40e6  # Dense, it would be 160e6.


def test_a_symbolic_input_points_to_the_layer():
    with pytest.raises(TypeError, match="kgrad.Derivatives"):
        kgrad.gradient(mlp(), keras.Input((3,)))


def test_batches_that_differ_in_length_are_padded_with_zeros():
    model = keras.Sequential(
        [keras.Input((None, 1)), layers.Lambda(lambda x: ops.mean(x * x, axis=1))]
    )
    batches = [normal(2, 3, 1), normal(1, 5, 1), normal(3, 2, 1), normal(1, 2, 1)]

    def padded(function):
        return np.concatenate(
            [np.pad(function(b), [(0, 0), (0, 5 - b.shape[1]), (0, 0)]) for b in batches]
        )

    slopes = padded(lambda x: 2 * x / x.shape[1])
    close(kgrad.gradient(model, iter(batches)), slopes)
    close(kgrad.jacobian(model, iter(batches))[:, 0], slopes)
    close(kgrad.jvp(model, iter(batches), slopes), np.square(slopes).sum(1))
    close(kgrad.smoothgrad(model, iter(batches), noise=0).values, slopes)
    shares = kgrad.integrated_gradients(model, iter(batches), baseline=1.0).values
    close(shares, padded(lambda x: (x * x - 1) / x.shape[1]))
    callback = kgrad.InputGradient(iter(batches))
    model.compile("sgd", "mse")
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_train_end()
    close([callback.inputs, callback.gradients], [padded(lambda x: x), slopes])


def test_ragged_rows_are_what_predict_makes_of_them():
    model = Subclassed(layers.Identity(), lambda x: ops.mean(x * x, axis=1))
    x = tf_module().ragged.constant([[1.0], [2.0, 3.0]])
    # Of degree two, so the gradient times the input is twice the output.
    gradient = kgrad.gradient(model, x)
    close((gradient * x.to_tensor().numpy()).sum(1), 2 * model.predict(x, verbose=0))


def test_the_limit_of_a_container_counts(tmp_path, monkeypatch):
    (tmp_path / "v2").write_text("max\n")
    (tmp_path / "v1").write_text("2000000\n")
    monkeypatch.setattr(
        "kgrad._engine.memory._CONTAINER_LIMITS", [tmp_path / "v2", tmp_path / "v1"]
    )
    with pytest.raises(MemoryError):
        kgrad.jacobian(square(100), np.zeros((100, 100)))
