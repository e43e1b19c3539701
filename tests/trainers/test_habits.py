"""The habits of a class in Keras's usual style. Under SGD(0.25), the loss w² halves w."""

import importlib.util

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import native_weight_gradients
from tests.helpers.models import mlp
from tests.helpers.runtime import BACKEND, MODES, run_python
from tests.helpers.trainers import QUIET, Plain, Stepping, X, Y, gan, twins

ONE = np.ones((1, 1), "float32")
modes = pytest.mark.parametrize("mode", MODES)


def line(w=1.0, **options):
    dense = layers.Dense(1, None, False, keras.initializers.Constant(w), **options)
    return keras.Sequential([keras.Input((1,)), dense])


def weight(net):
    return net.get_weights()[0].item()


def halve(self, x, part=None):
    return self.update(lambda: ops.mean(self.net(x) ** 2), part)


def fit(model, *data, optimizer=None, mode=None, epochs=1, **settings):
    model.compile(optimizer or SGD(0.25), **settings, **MODES.get(mode, {}))
    return model.fit(*(data or [ONE]), batch_size=1, epochs=epochs, **QUIET).history


@modes
def test_a_result_is_logged_as_it_is_and_a_plain_scalar_as_a_mean(mode):
    def step(self, x):
        loss = halve(self, x)
        self.mean.update_state(loss)
        return {"loss": self.mean.result(), "root": ops.sqrt(self.mean.result()), "plain": loss}

    model = Stepping(step, net=line(), mean=keras.metrics.Mean(name="total"))
    logs = fit(model, np.ones((2, 1)), mode=mode)
    close(logs, {"loss": [0.625], "root": [0.625**0.5], "plain": [0.625]})


def test_a_compiled_teacher_adds_no_log():
    teacher = line()
    teacher.compile("sgd", "mse", metrics=["mse"])
    teacher.evaluate(ONE, 0 * ONE, verbose=0)
    model = Stepping(lambda s, d: s.compute_metrics(*d, s.net(d[0])), net=line(), teacher=teacher)
    assert fit(model, ONE, 0 * ONE, metrics=["mae"]) == {"mae": [1.0]}


def test_a_compiled_metric_with_a_value_for_each_class():
    labels, logs = np.eye(2, dtype="float32")[np.arange(11) % 2], []
    for wrap, net in zip((lambda net: net, kgrad.ModelTrainer), twins()):
        logs.append(fit(wrap(net), X, labels, loss="mse", metrics=[keras.metrics.F1Score()]))
    close(*logs)


@modes
def test_a_part_that_is_frozen_outside_its_own_update(mode, tmp_path):
    def step(self, x):
        self.net.trainable = True
        loss = halve(self, x, "net")
        self.net.trainable = False
        return {"loss": loss}

    models = [Stepping(step, net=line()) for _ in range(2)]
    for model in models:
        model.net.trainable = False
    logs = fit(models[0], optimizer={"net": SGD(0.25, 0.5)}, mode=mode, epochs=2)
    assert logs == {"loss": [1.0, 0.25]} and weight(models[0]) == 0
    models[0].save_weights(tmp_path / "m.weights.h5")
    models[1].compile({"net": SGD(0.25, 0.5)})
    models[1].load_weights(tmp_path / "m.weights.h5")
    close(state_of(models[1].optimizer), state_of(models[0].optimizer))


@pytest.mark.parametrize("callbacks", [[], [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]])
def test_the_average_of_a_part_that_has_not_stepped_is_its_weights(callbacks):
    seen = []
    model = Stepping(lambda s, x: {"loss": halve(s, x, "net")}, net=line(), idle=line(3.0))
    model.compile({part: SGD(0.25, use_ema=True) for part in ("net", "idle")})
    spy = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weight(model.idle)))
    model.fit(ONE, callbacks=[*callbacks, spy], **QUIET)
    assert [weight(model.net), weight(model.idle), *seen] == [0.5, 3, 3]


@modes
@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        (lambda s, x: s.compute_loss(x, 0 * x, s.net(x) - s.net(2 * x)), 2 * (1 + 1 + 4)),
        (lambda s, x: sum(s.compute_loss(x, 0 * x, s.net(k * x)) for k in (1, 2)), 2 * (2 + 8)),
        (lambda s, x: sum(0 * ops.sum(s.net(k * x)) + sum(s.net.losses) for k in (1, 2)), 2 * 5),
    ],
    ids=["one loss", "two losses", "by hand"],
)
def test_each_call_of_a_network_adds_its_terms_once(loss, slope, mode):
    net = line(activity_regularizer=keras.regularizers.L2(1.0))
    model = Stepping(lambda s, x: {"loss": s.update(lambda: loss(s, x))}, net=net)
    fit(model, optimizer=SGD(0.01), mode=mode, loss="mse")
    close(weight(net), 1 - 0.01 * slope)


def test_nadam_under_loss_scaling():
    nets = twins()
    fit(nets[0], X, Y, optimizer=keras.optimizers.Nadam(), loss="mse")
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam())
    fit(kgrad.ModelTrainer(nets[1]), X, Y, optimizer=scaled, loss="mse")
    close(*(net.get_weights() for net in nets))


def test_a_compute_loss_that_takes_no_training():
    class Own(kgrad.Trainer):
        def call(self, x):
            return self.net(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return ops.mean(y_pred**2)

    model = Own()
    model.net = line()
    fit(model, ONE, ONE)
    assert model.evaluate(ONE, ONE, verbose=0) == 0.25


@modes
@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_variable_that_no_optimizer_trains_is_named(is_attribute, mode):
    gain = keras.Variable(1.0, name="lost_gain")

    def step(self, x):
        return {"loss": self.update(lambda: ops.mean(gain * self.net(x) ** 2), "net")}

    model = Stepping(step, net=line(), **{"gain": gain} if is_attribute else {})
    with pytest.raises(ValueError, match="lost_gain.*no optimizer"):
        fit(model, optimizer={"net": SGD(0.25)}, mode=mode)
    gain.trainable = False
    fit(model, optimizer={"net": SGD(0.25)}, mode=mode)
    assert weight(model.net) == 0.5


def test_minimize_names_a_variable_outside_the_model():
    slope, x = keras.Variable(1.0, name="unknown_slope"), keras.Input((1,))
    model = keras.Model(x, line()(x) - slope)
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="unknown_slope.*add_weight"):
        kgrad.minimize(model, ONE, ONE, verbose=0)


@pytest.mark.parametrize("part", [None, "critic"])
def test_optimizers_as_attributes_get_the_lines_to_write(part):
    class Own(kgrad.Trainer):
        def compile(self, c_optimizer, generator_optimizer):
            super().compile()
            self.c_optimizer, self.generator_optimizer = c_optimizer, generator_optimizer

        def training_step(self, x):
            return {"loss": self.update(lambda: ops.mean(self.critic(x)), part)}

    model = Own()
    model.critic, model.generator = line(), line()
    model.compile(SGD(), SGD())
    lines = r'\{"critic": c_optimizer, "generator": generator_optimizer\}\)\n.*update\(.*"critic"'
    with pytest.raises(ValueError, match=lines):
        model.fit(ONE, **QUIET)
    assert weight(model.critic) == 1


@keras.saving.register_keras_serializable("tests")
class Halving(kgrad.Trainer):
    def training_step(self, x):
        return {"loss": self.update(lambda: ops.mean(self(x) ** 2))}


@pytest.mark.parametrize("by_name", [False, True])
def test_a_functional_trainer(by_name, tmp_path):
    x = keras.Input((1,))
    y = layers.Identity(name="last")(line()(x))
    model = Halving(inputs=x, outputs=y) if by_name else Halving(x, y)
    assert fit(model, epochs=2) == {"loss": [1.0, 0.25]}
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert isinstance(loaded, Halving) and loaded.output_names == ["last"]
    close([loaded.predict(ONE, verbose=0), kgrad.gradient(loaded, ONE)], [0.25, 0.25])
    assert loaded.fit(ONE, **QUIET).history == {"loss": [0.0625]}
    assert not isinstance(Plain(line()), keras.Function)


@modes
def test_several_parts_from_one_pass(mode):
    def losses(first, second):
        y = second(first(X, training=True))
        return [ops.mean(ops.square(y - 1)), ops.mean(ops.abs(y))]

    def make():
        return keras.Sequential([mlp(3, 3), layers.BatchNormalization(momentum=0.5)]), mlp(3, 2)

    (first, second), pair = twins(make)
    for net in (first, pair[0]):
        net(X)
    expected = [
        native_weight_gradients(net, lambda at=at: losses(*pair)[at], wrap=lambda f: f)
        for at, net in enumerate(pair)
    ]
    before, mean = [net.get_weights() for net in pair], ops.mean(pair[0].layers[0](X), 0)

    def step(self, _):
        values = self.update(lambda: losses(self.first, self.second), ["first", "second"])
        return dict(zip("ab", values))

    optimizers = {"first": SGD(0.5), "second": SGD(0.25)}
    fit(Stepping(step, first=first, second=second), optimizer=optimizers, mode=mode)
    for net, start, gradients, rate in zip((first, second), before, expected, (0.5, 0.25)):
        close(net.get_weights()[: len(gradients)], [w - rate * g for w, g in zip(start, gradients)])
    close(first.layers[1].moving_mean.numpy(), mean / 2)


@pytest.mark.parametrize(
    ("parts", "losses", "message"),
    [
        (["net", "net"], 2, "each one once"),
        (["net", "other"], 1, "one for each of the 2 parts"),
        (["net", "other"], 2, "depends on none"),
    ],
)
def test_mistakes_with_several_parts(parts, losses, message):
    model = Stepping(None, net=line(), other=line())
    model.compile({"net": SGD(), "other": SGD()})
    with pytest.raises(ValueError, match=message):
        model.update(lambda: [ops.mean(model.net(ONE))] * losses, parts)
    assert weight(model.net) == 1


def test_the_monitor_reports_what_each_optimizer_would_get():
    """The generator's gradient is that after the critic's step, and the critic's is its first."""

    def step(self, x):
        for _ in range(2):
            halve(self, x, "net")
        return {"loss": self.update(lambda: ops.mean(self.net(self.other(x))), "other")}

    monitor, model = kgrad.GradientMonitor(), Stepping(step, net=line(), other=line(3.0))
    model.compile({"net": SGD(0.25), "other": SGD(1.0)})
    logs = model.fit(ONE, callbacks=[monitor], **QUIET).history
    assert [weight(model.net), weight(model.other)] == [0.25, 2.75]
    close([row["norm"] for row in monitor.history[0].values()], [2 * 0.25, 0.25 / 4])
    close(logs["gradient_norm"], [np.hypot(0.5, 0.0625)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Epoch")
def test_the_monitor_changes_nothing_in_a_gan():
    models = gan(), gan()
    for model, callbacks in zip(models, ([kgrad.GradientMonitor()], [])):
        model.compile({"critic": "adam", "generator": "adam"})
        model.fit(X, batch_size=4, epochs=2, callbacks=callbacks, **QUIET)
    assert_state(models[0], state_of(models[1]))
    assert_state(models[0].optimizer, state_of(models[1].optimizer))


def test_rho_is_set_by_a_callback_without_a_new_trace(tmp_path, recwarn):
    model, w = kgrad.SharpnessAware(line(), rho=0.0), 1.0
    model.compile(SGD(0.1), "mse")
    schedule = keras.callbacks.LambdaCallback(lambda at, _: setattr(model, "rho", at / 10))
    model.fit(ONE, 0 * ONE, epochs=7, callbacks=[schedule], **QUIET)
    for epoch in range(7):
        w -= 0.2 * (w + np.sign(w) * epoch / 10)
    close(weight(model), w)
    assert not [each for each in recwarn if "traced again" in str(each.message)]
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras").get_config()["rho"] == 0.6


def test_a_task_of_weight_zero_takes_no_part():
    x, net = keras.Input((1,)), line()
    model = kgrad.MultiTask(keras.Model(x, [net(x), net(2 * x)]), method="norm")
    ones = np.ones((5, 1))
    fit(model, ones, [-9 * ones] * 2, optimizer=SGD(0.01), loss=["mae"] * 2, loss_weights=[1.0, 0])
    close(weight(net), 1 - 5 * 0.01)


def test_multi_task_does_not_add_up_float8_statistics():
    def make():
        x, shared = keras.Input((3,)), layers.Dense(4, "tanh")
        hidden = shared(x)
        net = keras.Model(x, [layers.Dense(2)(hidden) for _ in range(2)])
        net.quantize("float8")
        return net

    net = make()
    fit(kgrad.MultiTask(net), X[:1], [Y[:1]] * 2, loss=["mse"] * 2)
    close(net.layers[1].inputs_amax_history.numpy().max(), np.abs(X[0]).max())


UNBUILT = """
import os
os.environ["KERAS_NNX_ENABLED"] = "true"
import keras, numpy as np, kgrad

class Own(kgrad.Trainer):
    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([keras.layers.Dense(1, None, False, "ones")])

    def training_step(self, x):
        return {"loss": self.update(lambda: keras.ops.mean(self.net(x) ** 2))}

for eager in (False, True):
    model = Own()
    model.compile(keras.optimizers.SGD(0.25), run_eagerly=eager)
    print(model.fit(np.ones((1, 1), "float32"), epochs=2, verbose=0).history["loss"])
"""


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "jax" or not importlib.util.find_spec("flax"), reason="needs Flax")
def test_unbuilt_layers_in_nnx_mode():
    assert run_python(UNBUILT).split("\n")[:2] == ["[1.0, 0.25]"] * 2
