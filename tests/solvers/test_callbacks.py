"""Under `minimize`, a callback works or is refused, and every log is that of all rows."""

import contextlib
import csv

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.noise import ignoring

LM = "levenberg_marquardt"
methods = pytest.mark.parametrize("method", ["lbfgs", LM])
X, Y = normal(11, 3), normal(11, 2, seed=1)


def compiled(model=None, loss="mse", **keywords):
    model = model or mlp()
    model.compile("sgd", loss, **keywords)
    return model


def line():
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, use_bias=False)])


def ridge(factor):
    return np.linalg.solve(X.T @ X / Y.size + factor * np.eye(3), X.T @ Y / Y.size)


class Counting(keras.Model):
    """It has a metric of its own that takes the mean of each batch, and one that takes its sum."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean, self.total = keras.metrics.Mean("activity"), keras.metrics.Sum("total")

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        self.mean.update_state(ops.mean(ops.square(y_pred[1])))
        self.total.update_state(y_pred[1])
        return super().compute_loss(x, y, y_pred, sample_weight, training)


def spread(y, predictions):
    return ops.std(predictions - y)


@pytest.mark.slow
def test_the_logs_of_chunks_are_those_of_one_batch():
    steps, extra = keras.Input((4, 3)), layers.Dense(1, name="extra")
    main = layers.Dense(2, name="main")(layers.Dense(3)(layers.Masking()(steps)))
    net = Counting(steps, [main, extra(layers.Flatten()(steps))])
    metrics = [["mae", keras.metrics.RootMeanSquaredError()], [spread]]
    model = compiled(net, ["mse", "mae"], metrics=metrics, weighted_metrics=[[], ["mse"]])
    x, y = normal(11, 4, 3), [normal(11, 4, 2, seed=1), normal(11, 1, seed=2)]
    x[:3, 1:] = 0
    weights = [np.abs(normal(11, 4, seed=3)), np.abs(normal(11, seed=4))]
    held_out = x[:7], [-each[:7] for each in y]
    logs = kgrad.minimize(
        model, x, y, sample_weight=weights, validation_data=held_out, batch_size=4, max_iterations=3
    ).history
    together = {"batch_size": 11, "return_dict": True, "verbose": 0}
    expected = model.evaluate(x, y, sample_weight=weights, **together)
    expected |= {f"val_{k}": v for k, v in model.evaluate(*held_out, **together).items()}
    assert len(expected) == 18
    close({name: values[-1] for name, values in logs.items()}, expected)


def test_penalties_are_logged_for_all_rows():
    model = compiled(kgrad.Regularized(mlp(), [kgrad.GradientPenalty(0.5, target="sum")]))
    logs = kgrad.minimize(model, X, Y, batch_size=4, max_iterations=2, verbose=0).history
    expected = model.evaluate(X, Y, return_dict=True, verbose=0)
    close({name: values[-1] for name, values in logs.items()}, expected)


class Cap(keras.Layer):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def call(self, y):
        self.add_loss(ops.sum(ops.square(ops.relu(y - self.limit))))
        return y


def test_a_summed_term_that_is_zero_at_the_start():
    model = compiled(keras.Sequential([keras.Input((3,)), layers.Dense(1), Cap(10.0)]))
    kgrad.minimize(model, np.zeros((40, 3)), np.full(40, 12.0), batch_size=10, verbose=0)
    # This is the minimum of (b - 12)^2 + 40 (b - 10)^2.
    close(model.get_weights()[1] - 10, [2 / 41], rtol=2e-3)


def test_a_term_that_no_probe_reaches_is_refused_once_it_counts():
    model = compiled(keras.Sequential([keras.Input((3,)), layers.Dense(1), Cap(1e5)]))
    with pytest.raises(ValueError, match="Leave `batch_size` out"):
        kgrad.minimize(model, np.zeros((8, 3)), np.full(8, 2e5), batch_size=4, verbose=0)


def test_a_step_of_ones_own_must_log_the_loss_that_is_minimised():
    class Doubled(keras.Sequential):
        def test_step(self, *arguments):
            result = super().test_step(*arguments)
            logs = result[0] if isinstance(result, tuple) else result
            logs["loss"] = 2 * logs["loss"]
            return result

    model = compiled(Doubled([keras.Input((3,)), layers.Dense(2)]))
    with pytest.raises(ValueError, match="Compute the loss there"):
        kgrad.minimize(model, X, Y)
    with pytest.raises(ValueError, match="own `test_step`.*`batch_size`"):
        kgrad.minimize(model, X, Y, batch_size=4)


def test_every_stock_callback_has_a_test_here():
    stock = {name for name in dir(callbacks) if isinstance(getattr(callbacks, name), type)}
    assert stock <= {
        *("Callback", "CallbackList", "LambdaCallback", "History", "ProgbarLogger", "CSVLogger"),
        *("TensorBoard", "TerminateOnNaN", "RemoteMonitor", "ModelCheckpoint", "EarlyStopping"),
        *("BackupAndRestore", "LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights"),
        "OrbaxCheckpoint",
    }


def test_callbacks_that_only_watch_leave_the_run_as_it_was(tmp_path, monkeypatch, capsys):
    posts, events, model = [], [], compiled()
    monkeypatch.setattr("requests.post", lambda *_, **keywords: posts.append(keywords))
    start, run = model.get_weights(), {"validation_data": (X, -Y), "max_iterations": 3}
    plain = kgrad.minimize(model, X, Y, verbose=0, **run).history
    model.set_weights(start)
    watchers = [
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.TensorBoard(tmp_path / "board", histogram_freq=1),
        callbacks.TerminateOnNaN(),
        callbacks.ProgbarLogger(),
        callbacks.RemoteMonitor(send_as_json=True),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True),
        callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: events.append(model.evaluate(X, Y, verbose=0))
        ),
        history := callbacks.History(),
    ]
    assert kgrad.minimize(model, X, Y, callbacks=watchers, verbose=2, **run) is history
    close(history.history, plain, rtol=1e-6)
    close(events[1:], plain["loss"][:2])  # An epoch begins before its step.
    with open(tmp_path / "log.csv") as file:
        close([float(row["val_loss"]) for row in csv.DictReader(file)], plain["val_loss"])
    close([post["json"]["loss"] for post in posts], plain["loss"])
    assert list((tmp_path / "board" / "validation").iterdir())
    assert "Epoch 3/3" in capsys.readouterr().out
    model.load_weights(tmp_path / "2.weights.h5")
    close(model.evaluate(X, Y, verbose=0), plain["loss"][1])


@ignoring("Sharding info not provided")
def test_orbax_checkpoints(tmp_path):
    pytest.importorskip("orbax.checkpoint", reason="The `dev` group brings it, with Flax")
    model = compiled()
    saving = callbacks.OrbaxCheckpoint(tmp_path / "saved", save_on_background=False)
    history = kgrad.minimize(model, X, Y, callbacks=[saving], max_iterations=2, verbose=0)
    model.set_weights([0 * weight for weight in model.get_weights()])
    model.load_weights(tmp_path / "saved")
    close(model.evaluate(X, Y, verbose=0), history.history["loss"][-1])


def test_callbacks_of_the_optimizer():
    model = compiled(line())
    before = state_of(model)
    with pytest.raises(ValueError, match="no averages to swap"):
        kgrad.minimize(model, X, Y, callbacks=[callbacks.SwapEMAWeights()])
    assert_state(model, before)
    for each in (
        callbacks.LearningRateScheduler(lambda _: 0.1),
        callbacks.ReduceLROnPlateau("loss"),
    ):
        with pytest.warns(UserWarning, match="no learning rate"):
            kgrad.minimize(model, X, Y, callbacks=[each], verbose=0)
    close(model.get_weights(), [ridge(0)], atol=2e-3)


@methods
def test_a_backup_is_resumed(method, tmp_path):
    losses = []

    def run(model, *more, limit):
        both = [callbacks.BackupAndRestore(str(tmp_path / "backup")), *more]
        return kgrad.minimize(model, X, Y, method=method, callbacks=both, max_iterations=limit)

    def crash(epoch, logs):
        losses.append(logs["loss"])
        if epoch == 5:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        run(compiled(), callbacks.LambdaCallback(on_epoch_end=crash), limit=100)
    model, seen = compiled(), []
    look = callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append(model.evaluate(X, Y, verbose=0))
    )
    resumed = run(model, look, limit=8)
    close(seen[0], losses[-1])
    assert resumed.epoch == [6, 7] and resumed.history["loss"][0] < losses[-1]
    assert model.fit(X, Y, epochs=2, verbose=0).epoch == [0, 1]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_kgrads_own_callbacks(batch_size):
    model = compiled(line())
    own = [kgrad.InputGradient(), kgrad.GradientMonitor(), kgrad.SelfInfluence(X, Y)]
    logs = kgrad.minimize(
        model, X, Y, callbacks=own, batch_size=batch_size, max_iterations=1, verbose=0
    ).history
    (kernel,) = model.get_weights()
    errors = X @ kernel - Y
    close(own[0].inputs, X)
    close(own[0].gradients, np.tile(kernel.sum(1), (11, 1)))
    close(logs["gradient_norm"], [np.linalg.norm(X.T @ errors / 11)])
    close(own[2].scores, 0.01 * (X**2).sum(1) * (errors**2).sum(1))
    assert model.fit(X, Y, verbose=0).epoch == [0]


@methods
def test_a_penalty_that_warms_up_is_followed(method):
    penalty, net = kgrad.JacobianNorm(0.0), line()
    model = compiled(kgrad.Regularized(net, [penalty]))
    warm_up = callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: setattr(penalty, "factor", min(1.0, epoch / 6))
    )
    history = kgrad.minimize(model, X, Y, method=method, callbacks=[warm_up], verbose=0)
    close(history.history["loss"][-1], model.evaluate(X, Y, verbose=0, return_dict=True)["loss"])
    close(net.get_weights(), [ridge(0.5)], atol=2e-3)


@pytest.mark.parametrize("kind", ["number", "variable"])
def test_a_change_to_what_the_loss_closes_over_is_followed(kind):
    held = {"number": 0.0, "variable": keras.Variable(0.0, trainable=False)}
    model = compiled(line(), lambda y, p: ops.square(p - y * (1 + held[kind])), metrics=["mae"])

    def change(epoch, _):
        if epoch == 1:
            held["number"] = 2.0 * (kind == "number")
            held["variable"].assign(2.0)

    changing = [callbacks.LambdaCallback(on_epoch_end=change)]
    logs = kgrad.minimize(model, X, Y, validation_data=(X, Y), callbacks=changing).history
    close(model.get_weights(), [3 * ridge(0)], atol=5e-3)
    close([logs["loss"][-1], logs["val_loss"][-1]], [9 * np.mean((X @ ridge(0) - Y) ** 2)] * 2)


@methods
def test_a_change_to_the_weights_between_iterations_is_refused(method):
    model = compiled()
    start, run = model.get_weights(), {"method": method, "max_iterations": 4, "verbose": 0}
    kgrad.minimize(model, X, Y, **run)
    expected = model.get_weights()
    model.set_weights(start)
    clip = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.set_weights([w.clip(-0.1, 0.1) for w in model.get_weights()])
    )
    with pytest.warns(RuntimeWarning, match="refuses that change"):
        kgrad.minimize(model, X, Y, callbacks=[clip], **run)
    close(model.get_weights(), expected)
