"""Random sequences of actions on one model, beside a twin in plain Python and native autodiff.

Run many with `python -m tests.helpers.action_sequences 500`.
"""

import contextlib
import random
import sys
import tempfile
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_gradient, native_weight_gradients

RATE = 0.1


@keras.saving.register_keras_serializable("tests")
class Gain(keras.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain

    def call(self, x):
        return ops.tanh(self.gain * x)

    def get_config(self):
        return {**super().get_config(), "gain": self.gain}


def error(net, x, y, beta):
    return beta * ops.mean(ops.square(net(x, training=True) - y))


@keras.saving.register_keras_serializable("tests")
class Scaled(kgrad.Trainer):
    beta, fails = 1.0, False

    def __init__(self, net, **kwargs):
        super().__init__(**kwargs)
        self.net = net

    def call(self, x):
        return self.net(x)

    def training_step(self, data):
        if self.fails:
            raise KeyError("on purpose")
        return {"loss": self.update(lambda: error(self.net, *data, self.beta))}


def network(seed):
    keras.utils.set_random_seed(seed)
    middle = [layers.BatchNormalization(momentum=0.5), Gain()]
    return keras.Sequential([keras.Input((3,)), layers.Dense(4), *middle, layers.Dense(2)])


class Pair:
    """Each public method is an action, which it takes on both sides."""

    def __init__(self, seed):
        self._choices, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._twin, self._beta, self._steps = network(seed), 1.0, 0
        self._adopt(Scaled(network(seed)))
        self._model.compile(keras.optimizers.SGD(RATE))
        self._model.optimizer.build(self._model.trainable_weights)

    def _adopt(self, model):
        self._model = model

        @kgrad.jit
        def descend(x, y):
            loss, gradients = kgrad.ops.value_and_weight_gradient(
                lambda: error(model.net, x, y, model.beta), model.net
            )
            for weight, gradient in zip(model.net.trainable_weights, gradients):
                weight.assign_sub(RATE * gradient)
            return loss

        self._descend = descend

    def _batch(self):
        return [self._numbers.normal(size=(5, width)).astype("float32") for width in (3, 2)]

    def _twin_step(self, x, y):
        def loss():
            return error(self._twin, x, ops.convert_to_tensor(y), self._beta)

        gradients = native_weight_gradients(self._twin, loss, wrap=lambda function: function)
        value = to_numpy(loss())
        for weight, gradient in zip(self._twin.trainable_weights, gradients):
            weight.assign(weight.numpy() - np.float32(RATE) * gradient)
        return value

    def query(self):
        x, upstream = self._batch()
        jit_compile = self._choices.choice(["auto", False])
        found = kgrad.gradient(self._model.net, x, upstream=upstream, jit_compile=jit_compile)
        close(found, native_gradient(self._twin, x, upstream))

    def step(self):
        x, y = self._batch()
        if self._choices.random() < 0.5:
            loss = self._model.train_on_batch(x, y)
        else:
            (loss,) = self._model.fit(x, y, shuffle=False, verbose=0).history["loss"]
        self._steps += 1
        close(loss, self._twin_step(x, y))

    def jit(self):
        x, y = self._batch()
        close(self._descend(x, y), self._twin_step(x, y))

    def change(self):
        value = self._choices.choice([0.5, 1.0, 1.5])
        if self._choices.random() < 0.5:
            self._model.beta = self._beta = value
        else:
            self._model.net.layers[2].gain = self._twin.layers[2].gain = value

    def freeze(self):
        at = self._choices.choice([0, 1])
        for net in (self._model.net, self._twin):
            net.layers[at].trainable = not net.layers[at].trainable

    def scope(self):
        weights = self._twin.trainable_weights
        before = [weight.numpy() for weight in weights]
        others = [1.5 * value + 0.1 for value in before]
        action = self._choices.choice([self.query, self.predict])
        x, upstream = self._batch()
        for weight, value in zip(weights, others):
            weight.assign(value)
        outputs, gradient = to_numpy(self._twin(x)), native_gradient(self._twin, x, upstream)
        for weight, value in zip(weights, before):
            weight.assign(value)
        with kgrad.ops.using_weights(self._model.net, others):
            if action == self.query:
                close(
                    kgrad.gradient(self._model.net, x, upstream=upstream, jit_compile=False),
                    gradient,
                )
            else:
                close(self._model.predict(x, verbose=0), outputs)

    def predict(self):
        x, _ = self._batch()
        close(self._model.predict(x, verbose=0), self._twin(x))

    def reload(self):
        # A file's optimizer is built for the weights that are trainable, as in stock Keras.
        for net in (self._model.net, self._twin):
            net.trainable = True
        with tempfile.TemporaryDirectory() as folder:
            self._model.save(f"{folder}/model.keras")
            self._adopt(keras.saving.load_model(f"{folder}/model.keras"))
        self._model.beta = self._beta

    def fail(self):
        self._model.fails = True
        with pytest.raises(KeyError, match="on purpose"):
            self._model.fit(*self._batch(), verbose=0)
        self._model.fails = False

    def _compare(self):
        close(self._model.net.get_weights(), self._twin.get_weights())
        assert int(self._model.optimizer.iterations.numpy()) == self._steps


ACTIONS = [name for name in vars(Pair) if not name.startswith("_")]


def run_sequence(seed, length=8):
    pair, taken = Pair(seed), []
    with warnings.catch_warnings(), contextlib.ExitStack() as on_failure:
        warnings.filterwarnings("ignore", ".*was traced again")
        on_failure.callback(print, "Seed", seed, "failed after", taken)
        for name in random.Random(seed).choices([*ACTIONS, "step", "change"], k=length):
            taken.append(name)
            getattr(pair, name)()
            pair._compare()
        on_failure.pop_all()


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        run_sequence(seed)
        print(seed + 1, "sequences agree.", end="\r", flush=True)
