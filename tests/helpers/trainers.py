"""Trainers as a user would write them, and the same steps by native autodiff."""

import keras
import numpy as np
from keras import layers, ops

import kgrad
from tests.helpers.assertions import to_numpy
from tests.helpers.autodiff import native_weight_gradients
from tests.helpers.data import normal
from tests.helpers.models import mlp

X, Y = normal(11, 3), normal(11, 2)
QUIET = {"verbose": 0, "shuffle": False}


@keras.saving.register_keras_serializable("tests")
class Plain(kgrad.Trainer):
    def __init__(self, net, **kwargs):
        super().__init__(**kwargs)
        self.net = net

    def call(self, inputs, training=None):
        return self.net(inputs, training=training)

    def training_step(self, data):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def loss():
            y_pred = self(x, training=True)
            return self.compute_loss(x, y, y_pred, sample_weight), y_pred

        (value, y_pred), gradients = self.compute_gradients(loss, has_aux=True)
        self.apply_gradients(gradients)
        self.compute_metrics(x, y, y_pred, sample_weight)
        return {"loss": value}


class Stepping(kgrad.Trainer):
    """Runs `step(self, data)`, with the keywords as its attributes."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, data):
        return self.step(self, data)


@keras.saving.register_keras_serializable("tests")
class GAN(kgrad.Trainer):
    """Two steps of the critic, with a gradient penalty, and then one of the generator."""

    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.penalty, self.seed = kgrad.GradientPenalty(2.0), keras.random.SeedGenerator(0)

    def fakes(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 4), seed=self.seed)
        return self.generator(noise, training=True)

    def critic_loss(self, real):
        fake = self.fakes(real)
        gap = ops.mean(self.critic(fake)) - ops.mean(self.critic(real))
        return gap + self.penalty(self.critic, (real + fake) / 2)

    def generator_loss(self, real):
        return -ops.mean(self.critic(self.fakes(real)))

    def training_step(self, real):
        for _ in range(2):
            critic = self.update(lambda: self.critic_loss(real), "critic")
        generator = self.update(lambda: self.generator_loss(real), "generator")
        return {"critic": critic, "generator": generator}


def gan(built=True):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(5, "tanh"), layers.BatchNormalization(momentum=0.5), layers.Dense(3)]
    critic = [layers.Dense(4, "tanh", bias_initializer="random_normal"), layers.Dense(1)]
    return GAN(
        keras.Sequential([keras.Input((4,))] * built + stack),
        keras.Sequential([keras.Input((3,))] * built + critic),
    )


def squared_error(net, x=X, y=Y, **call):
    return lambda: ops.mean(ops.square(net(x, **call) - ops.convert_to_tensor(y)))


def descend(net, loss, rate):
    """One step of gradient descent by hand. Returns the loss, whose effects on state are kept."""
    gradients = native_weight_gradients(net, loss, wrap=lambda function: function)
    value = to_numpy(loss())
    for weight, gradient in zip(net.trainable_weights, gradients):
        weight.assign(weight.numpy() - np.float32(rate) * gradient)
    return value


def twins(make=mlp):
    """Two models that start the same, seeds too."""
    return [(keras.utils.set_random_seed(0), make())[1] for _ in range(2)]


def averaging():
    """A compiled trainer with each thing that replicas can get wrong: three kinds of mean, a
    clipped step, gradients from the op, and a variable that follows the data.
    """

    def step(self, data):
        x, y = data

        def loss():
            y_pred = self.net(x)
            means = keras.losses.Huber()(y, y_pred) + ops.mean(ops.abs(y_pred))
            return self.compute_loss(x, y, y_pred) + means + self.penalty(self.net, x)

        value = self.update(loss, "net")
        error = squared_error(self.other, x, y)
        self.apply_gradients(kgrad.ops.value_and_weight_gradient(error, self.other)[1], "other")
        self.centre.assign(0.5 * self.centre + 0.5 * ops.mean(x))
        return {"loss": value, "x": ops.mean(x)}

    stack = [layers.Dense(4, "tanh", kernel_regularizer="l2"), layers.Dense(2)]
    model = Stepping(
        step,
        net=keras.Sequential(stack),
        other=mlp(),
        penalty=kgrad.GradientPenalty(0.5),
        centre=keras.Variable(0.0, trainable=False),
    )
    optimizers = {"net": keras.optimizers.SGD(0.1, clipnorm=0.5), "other": "adam"}
    model.compile(optimizers, "mse")
    return model


def chunked(wrap):
    """A compiled classifier of `X`, and its labels."""
    model = wrap(mlp(outputs=5))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.3, 0.9), loss, metrics=["accuracy"])
    return model, np.arange(len(X)) % 5
