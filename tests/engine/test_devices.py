"""Queries on several devices, and on one whose memory runs out."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._backend import devices
from kgrad._engine import loop, memory
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.devices import two_devices
from tests.helpers.models import Applied, Subclassed, mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND

X, Y = normal(11, 3), normal(11, 2)
several = pytest.mark.skipif(BACKEND == "torch", reason="Its devices have a process each")
#: Each gives a result from the first `rows`.
QUERIES = {
    "gradient": lambda net, rows: kgrad.gradient(net, X[:rows]),
    "hessian": lambda net, rows: kgrad.hessian(net, X[:rows]),
    "fixed steps": lambda net, rows: integrated(net, rows, steps=6),
    "automatic steps": lambda net, rows: integrated(net, rows, steps="auto", tolerance=1e-4),
    "smoothgrad": lambda net, rows: kgrad.smoothgrad(net, X[:rows], target=0, seed=1).values,
    "weights": lambda net, rows: list(kgrad.weight_gradients(net, X[:rows], target=0).values()),
    "fisher": lambda net, rows: list(
        kgrad.fisher_diagonal(net, X[:rows], Y[:rows], loss="mse").values()
    ),
    "curvature": lambda net, rows: times_ones(kgrad.curvature(net, X[:rows], Y[:rows], loss="mse")),
}


def integrated(net, rows, **options):
    return kgrad.integrated_gradients(net, X[:rows], target=1, **options).values


def times_ones(operator):
    return operator @ np.ones(operator.shape[1])


@several
@pytest.mark.parametrize(
    "name", [n if n == "gradient" else pytest.param(n, marks=pytest.mark.slow) for n in QUERIES]
)
def test_two_devices_give_the_results_of_one(name):
    alone = mlp()
    with two_devices():
        net = mlp()
        net.set_weights(alone.get_weights())
        found = [QUERIES[name](net, rows) for rows in (1, 11)]
    close(found, [QUERIES[name](alone, rows) for rows in (1, 11)])


@several
def test_each_device_gets_a_share_of_the_rows(monkeypatch):
    seen, start_copy = [], devices.start_copy

    def noting(tensor, to_numpy):
        parts = [each.data for each in tensor.addressable_shards] if BACKEND == "jax" else [tensor]
        seen.extend((str(part.device), len(part)) for part in parts)
        return start_copy(tensor, to_numpy)

    with two_devices():
        net, x = mlp(), normal(64, 3)
        monkeypatch.setattr(devices, "start_copy", noting)
        close(kgrad.gradient(net, x), mlp_derivatives(net, x)[0].sum(1))
    assert len(set(seen)) == 2 and [rows for _, rows in seen] == [32, 32]


@several
@pytest.mark.filterwarnings("ignore:.*differentiated as a whole")
def test_rows_that_affect_each_other_stay_together():
    with two_devices():
        model = Subclassed(layers.Identity(), lambda x: ops.square(x - ops.mean(x, 0)))
        close(kgrad.gradient(model, X[:10]), 2 * (X[:10] - X[:10].mean(0)))


@pytest.mark.skipif(BACKEND != "jax", reason="Keras shards weights in one process only on JAX")
def test_sharded_weights_stay_so_in_a_query_and_in_its_probes():
    import jax

    mesh = keras.distribution.DeviceMesh(
        (1, 2), ["batch", "model"], keras.distribution.list_devices("cpu")
    )
    layouts, seen = keras.distribution.LayoutMap(mesh), []
    layouts[".*kernel"] = (None, "model")

    def spy(y):
        jax.debug.inspect_array_sharding(dense.kernel.value, callback=seen.append)
        return y * y

    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        dense = layers.Dense(4, use_bias=False)
        model = keras.Sequential([keras.Input((3,)), dense, Applied(spy)])
        found = kgrad.gradient(model, X, target="sum")
    close(found, 2 * X @ dense.kernel.numpy() @ dense.kernel.numpy().T)
    assert seen and not any(each.is_fully_replicated for each in seen)


def out_of_memory():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
    if BACKEND == "jax":
        import jax

        return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    import torch

    return torch.OutOfMemoryError("CUDA out of memory.")


def limit_memory(monkeypatch, points, is_late):
    """More `points` than this fail, as they start or as their result is fetched."""
    start_whole, failures = loop.Step.start_whole, []

    def fail():
        failures.append(True)
        raise out_of_memory()

    def start(step, *arguments):
        if step.padded_rows * step.copies <= points:
            return start_whole(step, *arguments)
        return fail if is_late else fail()

    monkeypatch.setattr(loop.Step, "start_whole", start)
    return failures


@pytest.mark.parametrize("is_late", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", QUERIES)
def test_a_batch_that_runs_out_of_memory_is_halved(name, is_late, monkeypatch):
    net = mlp()
    expected = QUERIES[name](net, 11)
    failures = limit_memory(monkeypatch, 3, is_late)
    close(QUERIES[name](net, 11), expected)
    assert failures


def test_a_stream_goes_on_after_memory_ran_out(monkeypatch):
    net, failures = mlp(), limit_memory(monkeypatch, 3, is_late=True)
    close(kgrad.gradient(net, iter([X[:6], X[6:]])), mlp_derivatives(net, X)[0].sum(1))
    assert failures


@pytest.mark.parametrize(("points", "batch_size"), [(0, None), (3, 8)])
def test_one_row_and_a_given_batch_size_are_never_halved(points, batch_size, monkeypatch):
    limit_memory(monkeypatch, points, is_late=False)
    with pytest.raises(type(out_of_memory())):
        kgrad.gradient(mlp(), X, batch_size=batch_size)


def test_batches_follow_the_free_memory_of_an_accelerator(monkeypatch):
    sizes = []
    for gigabytes in (1, 16):
        monkeypatch.setattr(devices, "free_memory", lambda free=gigabytes * 2**30: free)
        sizes.append(memory.rows_within_budget(1024, 10**6))
    assert memory.MAX_ROWS < sizes[0] == sizes[1] / 16


def test_the_next_batch_starts_before_the_last_is_fetched(monkeypatch):
    events = []

    def start_copy(tensor, to_numpy):
        events.append("start")
        return lambda: events.append("fetch") or to_numpy(tensor)

    monkeypatch.setattr(devices, "start_copy", start_copy)
    kgrad.gradient(mlp(), X[:6], batch_size=2)
    assert events == ["start", "start", "fetch", "start", "fetch", "fetch"]


@pytest.mark.skipif(BACKEND != "torch", reason="Only there are variables written in place")
@pytest.mark.parametrize("dense", [layers.Dense, kgrad.Linear])
def test_no_large_frozen_weight_is_copied(dense):
    from tests.helpers.kernels import Results

    frozen = dense(300, trainable=False)
    parts = [layers.Dense(300), layers.BatchNormalization(), frozen, Applied(ops.sin)]
    net = keras.Sequential([keras.Input((3,)), *parts, layers.Dense(2)])
    model = kgrad.SharpnessAware(kgrad.Regularized(net, kgrad.GradientPenalty(1.0, target=0)))
    model.compile("sgd", "mse")
    with Results() as results:
        kgrad.gradient(net, X)
        model.fit(X, Y, verbose=0)
    assert results.copied and max(results.copied) < 300**2
