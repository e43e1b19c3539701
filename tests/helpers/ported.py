"""Six classes in the usual style of keras.io. Each is a mixin with a step for each base.

`native` is the step for `keras.Model` on TensorFlow, and `ported` that for `kgrad.Trainer`. Noise
comes with the data, so that both must end alike. `python -m tests.helpers.ported FILE` stores the
native results.
"""

import pickle
import sys

import keras
import numpy as np
from keras import layers, ops
from keras.metrics import Mean

import kgrad

BCE = keras.losses.BinaryCrossentropy(from_logits=True)


def network(inputs, outputs, *middle):
    hidden = [layers.Dense(5, use_bias=not middle), *middle, layers.Activation("tanh")]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)])


def tape(**options):
    import tensorflow as tf

    return tf.GradientTape(**options)


def descend(recorded, loss, optimizer, weights):
    optimizer.apply_gradients(zip(recorded.gradient(loss, weights), weights))


class VAE:
    """A tracker that is returned under another name, and a weight that a callback warms up."""

    columns, parts = (3, 2), None

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.beta = network(3, 4), network(2, 3), 0.0
        self.total_tracker, self.kl_tracker = Mean(name="total_loss"), Mean(name="kl_loss")

    @property
    def metrics(self):
        return [self.total_tracker, self.kl_tracker]

    def losses_of(self, x, noise):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
        error = ops.mean(ops.square(x - self.decoder(mean + ops.exp(log_variance / 2) * noise)))
        kl = ops.mean(ops.square(mean) + ops.exp(log_variance) - 1 - log_variance) / 2
        return error + self.beta * kl, kl

    def logs(self, total, kl):
        self.total_tracker.update_state(total)
        self.kl_tracker.update_state(kl)
        return {"loss": self.total_tracker.result(), "kl_loss": self.kl_tracker.result()}

    def evaluated(self, data):
        return self.logs(*self.losses_of(*data))

    def native(self, data):
        with tape() as recorded:
            total, kl = self.losses_of(*data)
        descend(recorded, total, self.optimizer, self.trainable_weights)
        return self.logs(total, kl)

    def ported(self, data):
        return self.logs(*self.update(lambda: self.losses_of(*data), has_aux=True))


class ConditionalGAN:
    """Two optimizers in turn, and a discriminator that is frozen for the second."""

    columns, parts = (3, 2, 4), ("discriminator", "generator")

    def __init__(self):
        super().__init__()
        self.discriminator, self.generator = network(5, 1), network(6, 3)
        self.d_tracker, self.g_tracker = Mean(name="critic"), Mean(name="generator")

    def score(self, x, labels, is_real):
        scores = self.discriminator(ops.concatenate([x, labels], 1))
        return BCE(ops.zeros_like(scores) + is_real, scores)

    def d_loss(self, real, labels, noise):
        fake = self.generator(ops.concatenate([noise, labels], 1))
        return self.score(real, labels, 1) + self.score(fake, labels, 0)

    def g_loss(self, _, labels, noise):
        return self.score(self.generator(ops.concatenate([noise, labels], 1)), labels, 1)

    def logs(self, d_loss, g_loss):
        self.d_tracker.update_state(d_loss)
        self.g_tracker.update_state(g_loss)
        return {"d_loss": self.d_tracker.result(), "g_loss": self.g_tracker.result()}

    def evaluated(self, data):
        return self.logs(self.d_loss(*data), self.g_loss(*data))

    def native(self, data):
        losses = []
        for part, loss in zip(self.parts, (self.d_loss, self.g_loss)):
            with tape() as recorded:
                losses.append(loss(*data))
            descend(recorded, losses[-1], self.by_part[part], getattr(self, part).trainable_weights)
        return self.logs(*losses)

    def ported(self, data):
        self.discriminator.trainable = True
        d_loss = self.update(lambda: self.d_loss(*data), "discriminator")
        self.discriminator.trainable = False
        return self.logs(d_loss, self.update(lambda: self.g_loss(*data), "generator"))


class CycleGAN:
    """Four networks with batch statistics, whose losses come from one forward pass."""

    columns, parts = (3, 2), ("to_y", "to_x", "judge_x", "judge_y")

    def __init__(self):
        super().__init__()
        for part, sizes in zip(self.parts, [(3, 2), (2, 3), (3, 1), (2, 1)]):
            setattr(self, part, network(*sizes, layers.BatchNormalization(momentum=0.7)))
        self.trackers = [Mean(name=f"{part}_loss") for part in self.parts]

    def losses_of(self, x, y, training):
        fake_y, fake_x = self.to_y(x, training=training), self.to_x(y, training=training)
        scores = [
            [judge(each, training=training) for each in pair]
            for judge, pair in ((self.judge_x, (x, fake_x)), (self.judge_y, (y, fake_y)))
        ]
        cycle_y = ops.mean(ops.abs(y - self.to_y(fake_x, training=training)))
        cycle_x = ops.mean(ops.abs(x - self.to_x(fake_y, training=training)))
        fooled = [ops.mean(ops.square(fake - 1)) for _, fake in scores]
        judged = [ops.mean(ops.square(real - 1) + ops.square(fake)) for real, fake in scores]
        return [fooled[1] + 10 * cycle_y, fooled[0] + 10 * cycle_x, *judged]

    def logs(self, losses):
        for tracker, loss in zip(self.trackers, losses):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def evaluated(self, data):
        return self.logs(self.losses_of(*data, False))

    def native(self, data):
        with tape(persistent=True) as recorded:
            losses = self.losses_of(*data, True)
        weights = [getattr(self, part).trainable_weights for part in self.parts]
        gradients = list(map(recorded.gradient, losses, weights))
        for part, *pair in zip(self.parts, gradients, weights):
            self.by_part[part].apply_gradients(zip(*pair))
        return self.logs(losses)

    def ported(self, data):
        return self.logs(self.update(lambda: self.losses_of(*data, True), self.parts))


class Distiller:
    """A compiled teacher, compiled metrics, and a loop over `self.metrics`."""

    columns, parts = (3, 4), ("student",)
    settings = {"loss": "mse", "metrics": ["mae", "cosine_similarity"]}

    def __init__(self):
        super().__init__()
        self.teacher, self.student = network(3, 4), network(3, 4)
        self.teacher.compile("sgd", "mse", metrics=["mse"])
        self.teacher.evaluate(np.ones((2, 3)), np.ones((2, 4)), verbose=0)

    def loss_of(self, x, y):
        guess = self.student(x)
        soft = keras.losses.KLDivergence()(ops.softmax(self.teacher(x) / 3), ops.softmax(guess / 3))
        return 0.1 * self.compute_loss(x, y, guess) + 9 * soft, guess

    def logs(self, y, loss, guess):
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, guess]))
        return {metric.name: metric.result() for metric in self.metrics}

    def evaluated(self, data):
        return self.logs(data[1], *self.loss_of(*data))

    def native(self, data):
        with tape() as recorded:
            loss, guess = self.loss_of(*data)
        descend(recorded, loss, self.by_part["student"], self.student.trainable_weights)
        return self.logs(data[1], loss, guess)

    def ported(self, data):
        loss, guess = self.update(lambda: self.loss_of(*data), "student", has_aux=True)
        return self.logs(data[1], loss, guess)


class MomentumContrast:
    """An encoder that follows another by `assign`, a queue, and a log that is derived."""

    columns, parts = (3, 3), ("encoder",)

    def __init__(self):
        super().__init__()
        self.encoder, self.slow = network(3, 2), network(3, 2)
        self.queue = self.add_weight((12, 2), "zeros", trainable=False)
        self.tracker, self.accuracy = Mean(name="c_loss"), keras.metrics.Mean(name="c_accuracy")

    def loss_of(self, first, keys):
        queries = self.encoder(first)
        positive = ops.sum(queries * keys, 1, keepdims=True)
        scores = ops.concatenate([positive, ops.matmul(queries, ops.transpose(self.queue))], 1)
        return -ops.mean(ops.log_softmax(scores / 0.5)[:, 0]), scores

    def logs(self, loss, scores):
        self.tracker.update_state(loss)
        self.accuracy.update_state(ops.softmax(scores)[:, 0])
        logs = {metric.name: metric.result() for metric in (self.tracker, self.accuracy)}
        return {**logs, "perplexity": ops.exp(logs["c_loss"])}

    def follow(self, keys):
        for slow, fast in zip(self.slow.weights, self.encoder.weights):
            slow.assign(0.9 * slow + 0.1 * fast)
        self.queue.assign(ops.concatenate([keys, self.queue])[:12])

    def evaluated(self, data):
        return self.logs(*self.loss_of(data[0], self.slow(data[1])))

    def native(self, data):
        keys = self.slow(data[1])
        with tape() as recorded:
            loss, scores = self.loss_of(data[0], keys)
        descend(recorded, loss, self.by_part["encoder"], self.encoder.trainable_weights)
        self.follow(keys)
        return self.logs(loss, scores)

    def ported(self, data):
        keys = self.slow(data[1])
        loss, scores = self.update(lambda: self.loss_of(data[0], keys), "encoder", has_aux=True)
        self.follow(keys)
        return self.logs(loss, scores)


class Agent:
    """A target network that is copied at every third step, and a metric for each action."""

    columns, parts = (3, 3, 2), ("online",)

    def __init__(self):
        super().__init__()
        self.online, self.target = network(3, 2), network(3, 2)
        self.steps = self.add_weight((), "zeros", "int32", trainable=False)
        self.tracker, self.agreement = Mean(name="td_error"), keras.metrics.F1Score()
        self.agreement.update_state(np.zeros((1, 2)), np.zeros((1, 2)))

    def loss_of(self, state, following, rewards):
        goal = rewards + 0.9 * ops.max(self.target(following), 1, keepdims=True)
        values = self.online(state)
        return keras.losses.Huber()(ops.stop_gradient(goal), values), values

    def logs(self, rewards, loss, values):
        self.tracker.update_state(loss)
        self.agreement.update_state(ops.one_hot(ops.argmax(rewards, 1), 2), ops.softmax(values))
        return {"loss": self.tracker.result(), "by_action": self.agreement.result()}

    def follow(self):
        self.steps.assign_add(1)
        for slow, fast in zip(self.target.weights, self.online.weights):
            slow.assign(ops.where(ops.mod(self.steps, 3) == 0, fast.value, slow.value))

    def evaluated(self, data):
        return self.logs(data[2], *self.loss_of(*data))

    def native(self, data):
        with tape() as recorded:
            loss, values = self.loss_of(*data)
        descend(recorded, loss, self.by_part["online"], self.online.trainable_weights)
        self.follow()
        return self.logs(data[2], loss, values)

    def ported(self, data):
        loss, values = self.update(lambda: self.loss_of(*data), "online", has_aux=True)
        self.follow()
        return self.logs(data[2], loss, values)


CLASSES = {
    kind.__name__: kind
    for kind in (VAE, ConditionalGAN, CycleGAN, Distiller, MomentumContrast, Agent)
}


def outcome(kind, is_native, **mode):
    """The logs, the weights and the optimizers' state after two epochs with validation."""
    names = ("train_step", "test_step") if is_native else ("training_step", "evaluation_step")
    step = kind.native if is_native else kind.ported
    methods = {
        name: lambda self, data, method=method: method(self, data[0])
        for name, method in zip(names, (step, kind.evaluated))
    }
    model = type(kind.__name__, (kind, keras.Model if is_native else kgrad.Trainer), methods)()
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.trainable:
            weight.assign(random.normal(0, 0.5, weight.shape))
    optimizers = {part: keras.optimizers.Adam(0.02, epsilon=1e-3) for part in kind.parts or [None]}
    if is_native:
        vars(model)["by_part"], model.built = optimizers, True
    given = optimizers.get(None) or ("sgd" if is_native else optimizers)
    model.compile(given, **getattr(kind, "settings", {}), **mode)
    x, held_out = (
        tuple(random.normal(size=(rows, width)).astype("float32") for width in kind.columns)
        for rows in (22, 10)
    )
    warm_up = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda at, _: setattr(model, "beta", at)
    )
    if is_native:  # Keras's own step does not follow a Python value.
        model.run_eagerly = True
    history = model.fit(
        x, np.zeros(22), 8, 2, 0, [warm_up], validation_data=(held_out, np.zeros(10)), shuffle=False
    ).history
    state = [variable.numpy() for each in optimizers.values() for variable in each.variables]
    logs = {name: [ops.convert_to_numpy(x) for x in values] for name, values in history.items()}
    return logs, model.get_weights(), state


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump({name: outcome(kind, True) for name, kind in CLASSES.items()}, file)
