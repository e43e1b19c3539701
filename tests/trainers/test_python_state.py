"""Compiled code follows the Python state that it reads, and refuses what it cannot follow."""

import gc
import queue
import random
import threading
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import Stepping

ONES = np.ones((4, 1), "float32")
QUIET = {"verbose": 0, "shuffle": False}
COMPILES = BACKEND != "torch"


def line(slope=1.0):
    start = keras.initializers.Constant(slope)
    dense = layers.Dense(1, use_bias=False, kernel_initializer=start)
    return keras.Sequential([keras.Input((1,)), dense])


def slope(net):
    return net.get_weights()[0].item()


def each_epoch(action):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: action(epoch))]


def each_batch(action):
    class Acting(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            action(batch)

    return [Acting()]


def weighted(self, x):
    """Under SGD, this lowers the slope by the rate times `beta`."""
    return {"loss": self.update(lambda: self.beta * ops.mean(self.net(x)))}


def trainer(step, run_eagerly=False, **attributes):
    model = Stepping(step, **{"net": line(), **attributes})
    model.compile(SGD(0.1), run_eagerly=run_eagerly)
    return model


def test_an_attribute_that_a_callback_sets():
    model = trainer(weighted, beta=0.0)
    model.fit(ONES, epochs=3, callbacks=each_epoch(lambda e: setattr(model, "beta", e)), **QUIET)
    close(slope(model.net), 1 - 0.1 * (0 + 1 + 2))
    model.beta = 5.0
    model.train_on_batch(ONES)
    close(slope(model.net), 0.2)


def test_a_variable_that_a_callback_assigns_without_asking_for_the_model():
    model = trainer(weighted, beta=keras.Variable(0.0, trainable=False))
    model.fit(ONES, batch_size=1, callbacks=each_batch(model.beta.assign), **QUIET)
    close(slope(model.net), 1 - 0.1 * (0 + 1 + 2 + 3))


def test_a_closure_and_a_setting_of_the_optimizer():
    settings = {"beta": 1.0}

    def step(self, x):
        return {"loss": self.update(lambda: settings["beta"] * ops.mean(self.net(x)))}

    model = trainer(step)
    model.train_on_batch(ONES)
    settings["beta"] = 2.0
    model.train_on_batch(ONES)
    model.optimizer.clipvalue = 0.5
    model.train_on_batch(ONES)
    close(slope(model.net), 1 - 0.1 * (1 + 2 + 0.5))


def test_a_penalty_s_setting():
    attack = kgrad.Adversarial(1.0, epsilon=0.0)
    model = kgrad.Regularized(line(), attack)
    model.compile(SGD(0.0), "mse")
    ramp = each_epoch(lambda epoch: setattr(attack, "epsilon", float(epoch)))
    logs = model.fit(ONES, 0 * ONES, epochs=3, callbacks=ramp, **QUIET).history
    close(logs["adversarial"], [1, 4, 9])


@pytest.mark.parametrize("wrap", [kgrad.ModelTrainer, lambda net: kgrad.Regularized(net, [])])
def test_freezing_and_thawing_between_batches(wrap):
    net = keras.Sequential([keras.Input((1,)), first := line(2.0), second := line(3.0)])
    model = wrap(net)
    model.compile(SGD(0.1), lambda _, y_pred: y_pred)
    freeze = each_batch(lambda batch: setattr(first, "trainable", batch != 1))
    model.fit(ONES[:3], ONES[:3], batch_size=1, callbacks=freeze, **QUIET)
    a, b = 2.0, 3.0
    for batch in range(3):
        a, b = a - 0.1 * b * (batch != 1), b - 0.1 * a
    close([slope(first), slope(second)], [a, b])


def test_jit_follows_freezing_and_the_self_of_a_method():
    class Agent:
        gamma = 1.0

        def __init__(self):
            self.net = keras.Sequential([keras.Input((1,)), line(), line()])
            self.optimizer = SGD(0.1)

        @kgrad.jit
        def learn(self, x):
            _, gradients = kgrad.ops.value_and_weight_gradient(
                lambda: self.gamma * ops.mean(self.net(x)), self.net
            )
            self.optimizer.apply(gradients, self.net.trainable_weights)

    agent = Agent()
    agent.learn(ONES)
    agent.net.layers[0].trainable, agent.gamma = False, 2.0
    agent.learn(ONES)
    close(list(map(slope, agent.net.layers)), [0.9, 0.9 - 0.1 * 2 * 0.9])


def test_jit_keeps_the_mask_of_an_argument():
    table = keras.initializers.Constant([[7.0], [2.0]])
    embed = layers.Embedding(2, 1, mask_zero=True, embeddings_initializer=table)
    pool = kgrad.jit(layers.GlobalAveragePooling1D())
    close(pool(embed(np.array([[1, 0, 0, 0]]))), [[2]])
    close(pool(np.ones((1, 4, 1))), [[1]])


def test_what_only_other_code_reads_forces_no_trace(capsys):
    class Agent:
        def __init__(self):
            self.gamma, self.memory = 0.5, []

        def remember(self, x):
            self.memory.append(x)

        @kgrad.jit
        def discounted(self, x):
            print("traced")
            return self.gamma * x

    agent = Agent()
    agent.discounted(ONES)
    capsys.readouterr()
    for count in range(3):
        agent.remember(count)
        close(agent.discounted(ONES), 0.5 * ONES)
    assert capsys.readouterr().out.count("traced") == (0 if COMPILES else 3)


def test_a_value_that_keeps_forcing_traces_is_named_once_and_old_programs_go():
    class Rate(float):
        pass

    scaled, first = kgrad.jit(lambda x, rate: x * float(rate)), Rate(0.5)
    model = trainer(weighted, beta=0.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scaled(ONES, first)
        first = weakref.ref(first)
        for rate in range(36):
            close(scaled(ONES, rate=Rate(rate)), rate * ONES)
        for model.beta in range(8):
            model.train_on_batch(ONES)
    told = [str(each.message) for each in caught if "keras.Variable" in str(each.message)]
    assert [message.split("`")[-6] for message in told] == ["rate", "self.beta"] * COMPILES
    gc.collect()
    assert first() is None


def counting(self, x):
    self.count += 1
    return weighted(self, x) if self.count % 2 else {"loss": 0.0}


def syncing(self, x):
    if not self.count:
        self.net.weights[0].assign([[3.0]])
        self.count = 1
    return weighted(self, x)


def skipping(self, x):
    loss, gradients = self.compute_gradients(lambda: ops.mean(self.net(x)))
    if self.count:
        self.apply_gradients(gradients)
    self.count = 1
    return {"loss": loss}


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize(("step", "expected"), [(counting, 0.8), (syncing, 2.6), (skipping, 0.7)])
def test_a_step_that_changes_its_own_state_is_right_or_refused(step, expected, run_eagerly):
    net = keras.Sequential([layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model = trainer(step, run_eagerly, net=net, beta=1.0, count=0)
    if step is syncing:
        net.build((None, 1))
    if COMPILES and not run_eagerly:
        with pytest.raises(ValueError, match=r"changes `self.count`.*keras.Variable"):
            model.fit(ONES, batch_size=1, **QUIET)
        assert (slope(net), model.count) == (1, 0)
    else:
        model.fit(ONES, batch_size=1, **QUIET)
        close(slope(net), expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda self: np.random.normal(),
        lambda self: random.gauss(0, 1),
        lambda self: self.generator.normal(),
        lambda self: np.random.default_rng().normal(),
    ],
)
def test_noise_from_python_is_fresh_or_refused(draw):
    def step(self, x):
        noise = ops.convert_to_tensor(draw(self), "float32")
        return {"noise": noise, "loss": self.update(lambda: noise * ops.mean(self.net(x)))}

    model = trainer(step, generator=np.random.default_rng(0))
    if COMPILES:
        with pytest.raises(ValueError, match=r"keras\.random"):
            model.fit(ONES, **QUIET)
        assert slope(model.net) == 1
    else:
        assert len(set(model.fit(ONES, epochs=3, **QUIET).history["noise"])) == 3


def test_another_thread_s_draws_are_not_taken_for_the_step_s():
    def step(self, x):
        loader = threading.Thread(target=self.load.get_nowait())
        loader.start()
        loader.join()
        return {"loss": self.update(lambda: self.time * ops.mean(self.net(x)))}

    load = queue.SimpleQueue()
    for _ in range(10):
        load.put(np.random.normal)
    model = trainer(step, time=2.0, load=load)
    model.fit(ONES, **QUIET)
    close(slope(model.net), 0.8)


def test_a_cache_and_a_tensor_that_is_kept_for_later_are_no_changes():
    class Stashing(keras.Layer):
        scale, last = None, 0.0

        def call(self, x):
            if self.scale is None:
                self.scale = 2.0 * x.shape[-1]
            self.last = self.scale * x
            return x

    def step(self, x):
        def loss():
            self.stash(self.net(x))
            return ops.mean(self.stash.last)

        return {"loss": self.update(loss)}

    model = trainer(step, stash=Stashing())
    model.fit(np.ones((8, 1)), batch_size=1, **QUIET)
    close(slope(model.net), 1 - 0.1 * 2 * 8)


def test_an_eager_step_runs_once_for_each_batch(capsys):
    def step(self, x):
        print("ran")
        return weighted(self, x)

    trainer(step, run_eagerly=True, beta=1.0).fit(ONES, batch_size=2, **QUIET)
    assert capsys.readouterr().out.count("ran") == 2


def test_an_eager_step_can_predict_with_fresh_draws():
    class Sampler(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seed = keras.random.SeedGenerator(1)

        def call(self, x):
            return keras.random.normal((1, 1), seed=self.seed)

    def step(self, x):
        return {"draw": self.actor.predict_on_batch(x).item(), **weighted(self, x)}

    actor, twin = keras.Sequential([keras.Input((1,)), Sampler()]), Sampler()
    model = trainer(step, run_eagerly=True, actor=actor, beta=1.0)
    draws = model.fit(ONES[:1], epochs=3, **QUIET).history["draw"]
    close(draws, [to_numpy(twin(ONES)).item() for _ in range(3)])
    close(slope(model.net), 0.7)


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.parametrize("read", [lambda w: w.value, ops.convert_to_tensor, ops.ravel])
def test_a_value_that_was_read_outlasts_the_update(read, run_eagerly):
    def step(self, x):
        (weight,) = self.net.weights
        start = read(weight)
        logs = weighted(self, x)
        weight.assign((start + weight) / 2)
        return logs

    model = trainer(step, run_eagerly, beta=1.0)
    model.fit(ONES, epochs=2, **QUIET)
    close(slope(model.net), 0.9)


def test_minimize_follows_a_loss_weight():
    x, net, factor = keras.Input((1,)), line(0.0), keras.Variable(1.0, trainable=False)
    model = keras.Model(x, [layers.Identity(name=name)(net(x)) for name in "ab"])
    model.compile(loss=["mse", "mse"], loss_weights=[1.0, factor])
    change = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(3.0))
    kgrad.minimize(model, ONES, [0 * ONES, ONES], callbacks=[change], max_iterations=30, verbose=0)
    close(slope(net), 0.75, atol=1e-3)
