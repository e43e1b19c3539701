"""Steps that stock `fit` cannot take, against native autodiff and updates by hand."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kgrad
from tests.helpers.assertions import close, state_of
from tests.helpers.autodiff import native_gradient, native_weight_gradients
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.runtime import BACKEND, MODES
from tests.helpers.trainers import QUIET, Stepping, X, Y, descend, gan, squared_error, twins

COMPILED = list(MODES)[-1]


def gan_by_hand(model, real):
    def critic_loss():
        fake = model.fakes(real)
        slopes = native_gradient(model.critic, (real + fake) / 2)
        penalty = 2 * ops.mean(ops.square(ops.norm(slopes, axis=1) - 1))
        return ops.mean(model.critic(fake)) - ops.mean(model.critic(real)) + penalty

    critic = [descend(model.critic, critic_loss, 0.1) for _ in range(2)][-1]
    generator = descend(model.generator, lambda: model.generator_loss(real), 0.05)
    return {"critic": [critic], "generator": [generator]}


@pytest.mark.parametrize("mode", MODES)
def test_wgan_gp(mode):
    model, twin = gan(built=mode != COMPILED), gan()
    if mode == "xla" and BACKEND == "tensorflow":  # XLA draws other numbers from a seed.
        for each in (model, twin):
            each.fakes = lambda _, net=each.generator: net(normal(11, 4), training=True)
    model.compile({"generator": SGD(0.05), "critic": SGD(0.1)}, **MODES[mode])
    logs = model.fit(X, **QUIET).history
    close(logs, gan_by_hand(twin, ops.convert_to_tensor(X)))
    close(state_of(model), state_of(twin))
    assert {part: int(each.iterations.numpy()) for part, each in model.optimizers.items()} == {
        "critic": 2,
        "generator": 1,
    }


@pytest.mark.parametrize("mode", MODES)
def test_an_optimizer_in_a_branch_and_a_target_network(mode):
    def step(self, data):
        loss = self.update(squared_error(self.critic, *data), "critic")

        def slow_step():
            self.actor_loss.update_state(self.update(squared_error(self.actor, *data), "actor"))
            for target, weight in zip(self.target.weights, self.critic.weights):
                target.assign(0.75 * target + 0.25 * weight)

        ops.cond(self.optimizers["critic"].iterations % 2 == 0, slow_step, lambda: None)
        return {"loss": loss}

    (critic, twin_critic), target = twins(), mlp()
    actor, twin_actor = twins(lambda: layers.Dense(2))
    for copy, weight in zip(target.weights, critic.weights):
        copy.assign(weight)  # On JAX, both now hold one array.
    tracker = keras.metrics.Mean(name="actor_loss")
    model = Stepping(step, critic=critic, actor=actor, target=target, actor_loss=tracker)
    model.compile({"critic": SGD(0.1), "actor": SGD(0.2)}, **MODES[mode])
    logs = model.fit(X, Y, epochs=4, **QUIET).history
    twin_actor.build((None, 3))
    followed, losses = twin_critic.get_weights(), []
    for _ in range(2):
        for _ in range(2):
            descend(twin_critic, squared_error(twin_critic), 0.1)
        losses += [0, descend(twin_actor, squared_error(twin_actor), 0.2)]
        followed = [0.75 * t + 0.25 * w for t, w in zip(followed, twin_critic.get_weights())]
    close(logs["actor_loss"], losses)
    close([actor.get_weights(), target.get_weights()], [twin_actor.get_weights(), followed])


LOOPS = {
    "fori_loop": lambda body: ops.fori_loop(0, 3, lambda *_: body(), 0.0),
    "while_loop": lambda body: ops.while_loop(
        lambda i, _: i < 3, lambda i, _: (i + 1, body()), (0, 0.0)
    )[1],
    "scan": lambda body: ops.scan(lambda *_: (body(),) * 2, 0.0, ops.zeros(3))[0],
    "switch": lambda body: [ops.switch(ops.ones((), "int32"), [lambda: 0.0, body]) for _ in "abc"][
        2
    ],
}


@pytest.mark.parametrize("name", LOOPS)
def test_an_optimizer_in_a_loop(name):
    def step(self, data):
        return {"loss": LOOPS[name](lambda: self.update(squared_error(self.net, *data)))}

    net, twin = twins()
    model = Stepping(step, net=net)
    model.compile(SGD(0.1))
    logs = model.fit(X, Y, **QUIET).history
    close(logs["loss"], [descend(twin, squared_error(twin), 0.1) for _ in range(3)][-1:])
    close(net.get_weights(), twin.get_weights())


def adapted_error(weights, x, y, gradient):
    """The error of an `mlp` on the last rows, after a step on the first."""

    def error(w, rows):
        hidden = ops.tanh(ops.matmul(x[rows], w[0]) + w[1])
        return ops.mean(ops.square(ops.matmul(hidden, w[2]) + w[3] - y[rows]))

    slopes = gradient(lambda w: error(w, slice(2)), weights)
    return error([w - 0.3 * g for w, g in zip(weights, slopes)], slice(2, None))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_second_order_maml_with_tasks_side_by_side(mode):
    def step(self, data):
        def task(pair):
            x, y = pair
            inner = squared_error(self.net, x[:2], y[:2])
            _, slopes = kgrad.ops.value_and_weight_gradient(inner, self.net)
            ahead = [w - 0.3 * g for w, g in zip(self.net.trainable_weights, slopes)]
            with kgrad.ops.using_weights(self.net, ahead):
                return squared_error(self.net, x[2:], y[2:])()

        return {"loss": self.update(lambda: ops.mean(ops.vectorized_map(task, data)))}

    net, x, y = mlp(), normal(2, 5, 3), normal(2, 5, 2)
    start, model = net.get_weights(), Stepping(step, net=net)
    model.compile(SGD(0.1), **MODES[mode])
    model.fit(x, y, **QUIET)
    tasks = [tuple(map(ops.convert_to_tensor, task)) for task in zip(x, y)]
    expected = native_gradient(
        lambda w: sum(adapted_error(w, *task, native_gradient) for task in tasks) / 2, start
    )
    close([(old - new) / 0.1 for old, new in zip(start, net.get_weights())], expected)


def test_parts_that_are_lists_or_variables_with_a_rule_and_a_loss_scale_each():
    def loss(self, x):
        hidden = self.reversal(self.pair[0](x))
        return ops.mean(ops.square(ops.cast(self.pair[1](hidden), "float32") * self.gain))

    def step(self, x):
        return {part: self.update(lambda: 1e-4 * loss(self, x), part) for part in ("pair", "gain")}

    keras.config.set_dtype_policy("mixed_float16")
    pair, gain = [layers.Dense(4, use_bias=False) for _ in range(2)], keras.Variable(0.1)
    model = Stepping(step, pair=pair, gain=gain, reversal=kgrad.GradientReversal(2.0))
    loss(model, X)
    a, b = (layer.kernel.numpy().astype("float64") for layer in pair)
    model.compile({"pair": SGD(1e5), "gain": SGD(1e3)})
    model.fit(X, **QUIET)
    upstream = 1e-4 * 0.02 * (X @ a @ b) / 44  # Unscaled, float16 would keep none of its digits.
    a, b = a + 1e5 * 2 * X.T @ upstream @ b.T, b - 1e5 * (X @ a).T @ upstream
    close([layer.kernel.numpy() for layer in pair], [a, b], rtol=2e-3, atol=5e-4)
    close(gain.numpy(), 0.1 - 1e3 * 1e-4 * 0.2 * np.mean((X @ a @ b) ** 2), rtol=2e-3)
    scaled = keras.optimizers.LossScaleOptimizer
    assert all(isinstance(each, scaled) for each in model.optimizers.values())


def test_spectral_normalisation_is_the_same_on_each_back_end():
    def make():
        return keras.Sequential([keras.Input((3,)), layers.SpectralNormalization(layers.Dense(2))])

    def twice(net):
        return lambda: squared_error(net, training=True)() + squared_error(net, training=True)()

    net, twin = twins(make)
    model = Stepping(lambda self, _: {"loss": self.update(twice(self.net))}, net=net)
    model.compile(SGD(0.1))
    model.fit(X, **QUIET)
    gradients = []
    for _ in range(2):
        twin(X, training=True)
        gradients.append(native_weight_gradients(twin, squared_error(twin)))
    expected = [w.numpy() - 0.1 * (a + b) for w, a, b in zip(twin.trainable_weights, *gradients)]
    close([weight.numpy() for weight in net.trainable_weights], expected)


def test_each_function_has_only_the_losses_that_it_added():
    def step(self, x):
        def added(net):
            net(x)
            return self.compute_loss()

        return {part: self.update(lambda p=part: added(getattr(self, p)), part) for part in "ab"}

    nets = {part: layers.Dense(2, activity_regularizer=keras.regularizers.L2(1.0)) for part in "ab"}
    for net in nets.values():
        net.build((None, 3))
    expected = {}
    for part, net in nets.items():
        net(X)
        expected[part] = [ops.convert_to_numpy(net.losses[0])]
    model = Stepping(step, **nets)
    model.compile({"a": "sgd", "b": "sgd"})
    close(model.fit(X, **QUIET).history, expected)


def test_the_step_works_in_a_loop_of_ones_own():
    def step(self, data):
        return {"loss": self.update(squared_error(self.net, *data))}

    net, twin = twins(lambda: layers.Dense(2))
    model = Stepping(step, net=net)
    model.compile(SGD(0.1))
    twin.build((None, 3))
    for run in (kgrad.jit(model.training_step), model.training_step):
        close(run((X, Y))["loss"], descend(twin, squared_error(twin), 0.1))
    close(net.get_weights(), twin.get_weights())


def test_a_trainer_builds_its_own_weights_from_the_data():
    class Centre(kgrad.Trainer):
        def build(self, shape):
            self.centre = self.add_weight(shape[1:], "zeros")

        def training_step(self, x):
            return {"loss": self.update(lambda: ops.sum(ops.mean(ops.square(x - self.centre), 0)))}

    model = Centre()
    model.compile(SGD(0.5))
    model.fit(X, **QUIET)
    close(model.centre.numpy(), X.mean(0))
