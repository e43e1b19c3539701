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
from kgrad._engine import data, progress
from tests.helpers.assertions import close
from tests.helpers.data import Rows, dataset, normal
from tests.helpers.models import mlp, mlp_derivatives, square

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
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_PROGRESS", -1)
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


def test_a_result_too_large_for_memory_is_refused_at_once():
    model = keras.Sequential([keras.Input((10_000,)), layers.Activation("tanh")])
    with pytest.raises(MemoryError, match=r"GiB.*`target`"):
        kgrad.hessian(model, np.zeros((10, 10_000), "float32"))
