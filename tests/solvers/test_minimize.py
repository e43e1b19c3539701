"""`minimize` ends at closed forms, and leaves a model whole however it ends."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._solvers import jacobian, lbfgs
from kgrad._solvers.objective import Objective
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND

LM = "levenberg_marquardt"
methods = pytest.mark.parametrize("method", ["lbfgs", LM])
# L-BFGS sees only the loss, which float32 flattens near a minimum.
TOLERANCE = {"lbfgs": 2e-3, LM: 2e-5}


def line(inputs=3, loss="mse", **keywords):
    model = keras.Sequential([keras.Input((inputs,)), layers.Dense(1, use_bias=False, **keywords)])
    model.compile(loss=loss)
    return model


@pytest.mark.slow
@methods
@pytest.mark.parametrize(("rows", "batch_size"), [(11, 4), (2, None)])
def test_weighted_ridge_regression(method, rows, batch_size):
    x, y, weights = normal(rows, 3), normal(rows, 1, seed=1), np.arange(rows) + 1.0
    weights[2:4] = 0
    model = line(kernel_regularizer=keras.regularizers.L2(0.3))
    history = kgrad.minimize(
        model, x, y, method=method, sample_weight=weights, batch_size=batch_size, verbose=0
    )
    weighted = x.T * weights / rows
    expected = np.linalg.solve(weighted @ x + 0.3 * np.eye(3), weighted @ y)
    close(model.get_weights(), [expected], atol=TOLERANCE[method])
    close(history.history["loss"][-1], model.evaluate(x, y, sample_weight=weights, verbose=0))
    assert "no step lowers" in history.stop_reason


@methods
def test_plain_lists_and_a_start_at_the_minimum(method):
    model = line(1, kernel_initializer="ones")
    history = kgrad.minimize(
        model, [[1.0], [2.0], [3.0]], [1, 2, 9], method=method, sample_weight=[1, 2, 0], verbose=0
    )
    assert history.history == {"loss": [0]} and model.get_weights()[0] == 1


def test_a_column_far_smaller_than_the_others_is_fitted_too():
    x, y = normal(9, 3) * np.float32([1, 1, 1e-6]), normal(9, 1, seed=1)
    model = line(kernel_initializer="zeros")
    kgrad.minimize(model, x, y, method=LM, verbose=0)
    close(model.get_weights(), [np.linalg.lstsq(x.astype("float64"), y, rcond=None)[0]])


class Pulled(keras.Layer):
    def call(self, x):
        self.add_loss(0.05 * ops.sum(ops.square(x - 1)))
        return x


@pytest.mark.slow
@methods
@pytest.mark.parametrize("batch_size", [None, 3])
def test_inputs_that_differ_in_rows_with_loss_weights_and_add_loss(method, batch_size):
    shared, frozen = (
        layers.Dense(1, use_bias=False),
        layers.Dense(2, use_bias=False, trainable=False),
    )
    a, b = keras.Input((2,), name="a"), keras.Input((2,), name="b")
    model = keras.Model({"a": a, "b": b}, {"p": Pulled()(shared(a)), "q": shared(frozen(b))})
    model.compile(loss={"p": "mse", "q": "mse"}, loss_weights={"p": 1.0, "q": 5.0})
    x, before = {"a": normal(7, 2), "b": normal(4, 2, seed=1)}, frozen.get_weights()
    y = {"p": normal(7, 1, seed=2), "q": normal(4, 1, seed=3)}
    history = kgrad.minimize(model, x, y, method=method, batch_size=batch_size, verbose=0)
    terms = [
        (1 / 7, x["a"], y["p"]),
        (5 / 4, x["b"] @ before[0], y["q"]),
        (0.05, x["a"], 1 + 0 * y["p"]),
    ]
    left, right = (np.vstack([term[0] ** 0.5 * term[side] for term in terms]) for side in (1, 2))
    close(shared.get_weights(), [np.linalg.lstsq(left, right, rcond=None)[0]], atol=2e-3)
    close(frozen.get_weights(), before, rtol=0, atol=0)
    assert set(history.history) == {"loss", "p_loss", "q_loss"}


@pytest.mark.parametrize("coupled", [False, True])
def test_the_jacobian_comes_by_example_only_where_that_holds(coupled, monkeypatch):
    x, kernel, made = normal(6, 3), normal(3, 2, seed=1), []
    inputs = keras.Input((3,))
    y = ops.tanh(layers.Dense(2, use_bias=False, kernel_initializer="zeros")(inputs))
    model = keras.Model(inputs, y + ops.mean(y, axis=0, keepdims=True) if coupled else y)
    model.compile(loss="mse")
    original = jacobian.OutputJacobian.__call__
    monkeypatch.setattr(
        jacobian.OutputJacobian, "__call__", lambda *both: made.append(both[0]) or original(*both)
    )
    targets = np.tanh(0.3 * x @ kernel)
    kgrad.minimize(model, x, targets + coupled * targets.mean(0), method=LM, verbose=0)
    close(model.get_weights(), [0.3 * kernel])
    assert (made[0]._parts is None) == coupled


def test_masked_steps_from_a_data_set():
    x, y = normal(6, 3, 2), normal(6, 3, 1, seed=1)
    x[:2, 1:] = 0
    model = keras.Sequential([keras.Input((3, 2)), layers.Masking(), layers.Dense(1)])
    model.compile(loss="mse")
    stream = ((x[at : at + 2], y[at : at + 2]) for at in (0, 2, 4))
    kgrad.minimize(model, stream, method=LM, batch_size=3, verbose=0)
    kept = x.any(-1)
    expected = np.linalg.lstsq(np.c_[x[kept], np.ones(14)], y[kept], rcond=None)[0]
    close(np.vstack(model.get_weights()), expected)


def test_logistic_regression_with_a_penalty_ends_where_its_gradient_is_zero():
    x, y, net = normal(20, 3), np.arange(20) % 2, line()
    model = kgrad.Regularized(net, [kgrad.JacobianNorm(0.2)])
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    kgrad.minimize(model, x, y, batch_size=10, verbose=0)
    w = net.get_weights()[0][:, 0]
    close((1 / (1 + np.exp(-x @ w)) - y) @ x / 20 + 0.2 * w, 0, atol=3e-4)


@ignoring("Skipping variable loading for optimizer")
@methods
def test_it_behaves_like_fit(method, tmp_path, capsys):
    model, x, y = mlp(), normal(12, 3), normal(12, 2, seed=1)
    model.compile(loss="mse", metrics=["mae"])
    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    history = kgrad.minimize(
        model, x, y, method=method, validation_data=(x, -y), callbacks=[stopping, saving]
    )
    assert set(history.history) == {"loss", "mae", "val_loss", "val_mae"}
    assert len(history.epoch) == stopping.best_epoch + 3 and "callback" in history.stop_reason
    for each in (model, keras.saving.load_model(tmp_path / "best.keras")):
        error = np.mean(np.square(each.predict_on_batch(x) + y))
        close(error, min(history.history["val_loss"]))
    assert "val_mae" in (printed := capsys.readouterr().out) and history.stop_reason in printed


@methods
def test_an_interruption_leaves_the_best_weights(method, monkeypatch):
    model, x, y, losses = mlp(), normal(12, 3), normal(12, 2, seed=1), []
    model.compile(loss="mse")
    original = Objective.note

    def note(self, vector, loss, gradient):
        if len(losses) == 7:
            raise KeyboardInterrupt
        losses.append(loss)
        original(self, vector, loss, gradient)

    monkeypatch.setattr(Objective, "note", note)
    with pytest.raises(KeyboardInterrupt):
        kgrad.minimize(model, x, y, method=method, verbose=0)
    close(np.mean(np.square(model.predict_on_batch(x) - y)), min(losses))
    assert min(losses) < losses[0]


@methods
def test_a_step_into_nan_is_taken_back(method):
    start = keras.initializers.Constant(0.5)
    model = line(1, activation=ops.log, kernel_initializer=start)
    kgrad.minimize(model, [[1.0]], [np.log(0.01)], method=method, verbose=0)
    close(model.get_weights()[0].item(), 0.01, rtol=1e-3)


def test_a_wall_of_nan_is_named():
    model = line(1, lambda y, p: ops.where(p < 0, float("nan"), p), kernel_initializer="zeros")
    with pytest.warns(RuntimeWarning, match="not finite"):
        history = kgrad.minimize(model, [[1.0]], [0.0], verbose=0)
    assert "not finite" in history.stop_reason and model.get_weights()[0] == 0


def spread(y, predictions):
    return ops.square(predictions - ops.mean(predictions))


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (lambda: line(loss="mae"), {"method": LM}, "squared errors.*'lbfgs'"),
        (lambda: line(loss=keras.losses.Huber(50.0)), {"method": LM}, "squared errors.*'lbfgs'"),
        (lambda: line(kernel_regularizer="l1"), {"method": LM}, "regularizer of weight.*'lbfgs'"),
        (lambda: line(loss=spread), {"batch_size": 2}, "Leave `batch_size` out"),
        (lambda: line(kernel_constraint="non_neg"), {}, "constraints of"),
        (lambda: line(trainable=False), {}, "no trainable weights"),
        (line, {"y": np.full(4, np.nan)}, "not finite at the start"),
        (line, {"y": np.ones(1)}, "a row for each row"),
        (line, {"y": None}, "needs targets"),
        (line, {"method": "bfgs"}, "levenberg_marquardt"),
        (mlp, {}, "compiled"),
    ],
)
def test_what_it_cannot_do_is_refused_and_nothing_changes(model, keywords, message):
    model = model()
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        kgrad.minimize(model, normal(4, 3), **{"y": normal(4, 1), **keywords})
    assert_state(model, before)


def test_a_system_too_large_for_memory_is_refused():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(100_000)])
    model.compile(loss="mse")
    with pytest.raises(MemoryError, match="'lbfgs'"):
        kgrad.minimize(model, normal(10, 1), np.zeros((10, 100_000)), method=LM)


@methods
@pytest.mark.parametrize(("inputs", "targets"), [(1, 1e8), (1, 1e14), (1e-6, 1), (1e4, 1e-4)])
def test_the_units_of_the_data_do_not_matter(method, inputs, targets):
    model, x = line(), inputs * normal(30, 3)
    kernel = np.float32([[1], [-2], [3]]) * targets / inputs
    kgrad.minimize(model, x, x @ kernel, method=method, verbose=0)
    close(model.get_weights(), [kernel], rtol=2e-3, atol=0)


def test_the_history_of_lbfgs_shrinks_to_fit(monkeypatch):
    monkeypatch.setattr(lbfgs, "total_memory", lambda: 2**40)
    for size in (1000, 11_000_000, 150_000_000):
        steps = lbfgs.history_for(size)
        # This is the length of the workspace that SciPy makes.
        assert (2 * steps + 5) * size + 11 * steps**2 + 8 * steps < 2**31
        assert steps == 100 or (2 * steps + 8) * size > 2**31
    with pytest.raises(MemoryError, match="use `fit`"):
        lbfgs.history_for(200_000_000)
    monkeypatch.setattr(lbfgs, "total_memory", lambda: 2**33)
    assert lbfgs.history_for(11_000_000) == 14


@pytest.mark.skipif(BACKEND != "jax", reason="needs `DataParallel`")
@methods
@pytest.mark.parametrize("batch_size", [None, 4])
def test_rows_that_two_devices_cannot_share_evenly(method, batch_size):
    x, y = normal(11, 3), normal(11, 1, seed=1)
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
        model = line()
        model.compile("sgd", "mse", metrics=["mae"])
        logs = kgrad.minimize(
            model, x, y, method=method, batch_size=batch_size, validation_data=(x[:3], y[:3])
        ).history
        expected = np.linalg.lstsq(x, y, rcond=None)[0]
        close(model.get_weights(), [expected], atol=TOLERANCE[method])
        close(logs["val_mae"][-1], np.abs(x @ model.get_weights()[0] - y)[:3].mean())
        assert model.fit(x[:4], y[:4], validation_data=(x[:2], y[:2]), verbose=0).epoch == [0]


def test_lbfgs_does_not_stop_at_a_column_far_larger_than_the_others():
    x, y = (normal(40, 3) + 3) * np.float32([1e6, 1, 1e-2]), normal(40, 1, seed=1) + 3
    history = kgrad.minimize(line(), x, y, verbose=0)
    least = np.linalg.lstsq(x.astype("float64"), y, rcond=None)[1].item() / 40
    close(history.history["loss"][-1], least)
