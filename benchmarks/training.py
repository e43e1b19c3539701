"""A `Trainer`'s step beside that of stock `fit`, and beside WGAN-GP written natively.

Run it as `python -m benchmarks.training`, with `KERAS_BACKEND` set. Each timing is a whole `fit`.
"""

import sys

import keras
import numpy as np
from keras import layers, ops

import kgrad
from benchmarks import networks, timing
from benchmarks.native_gans import CRITIC_STEPS, NOISE, NativeGAN, Shared, adam
from benchmarks.speed import CROSS_ENTROPY, classes, drawer

BATCH = 128


class Plain(kgrad.Trainer):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, data):
        x, y = data
        return {"loss": self.update(lambda: self.compute_loss(x, y, self.net(x, training=True)))}


class GAN(Shared, kgrad.Trainer):
    def __init__(self, generator, critic):
        super().__init__()
        self.assemble(generator, critic)
        self.penalty = kgrad.GradientPenalty(10.0)

    def training_step(self, real):
        def critic_loss():
            gap = self.gap(real, fake)
            return self.penalty(self.critic, between) - gap, gap

        for _ in range(CRITIC_STEPS):
            fake, between = self.fakes_and_between(real)
            _, gap = self.update(critic_loss, "critic", has_aux=True)
        self.update(lambda: -ops.mean(self.critic(self.generate(real))), "generator")
        return {"gap": gap}


def fitting(name, model, net, batch_size=BATCH, tolerance=2e-3):
    """A contender that fits `model` from given weights of `net`, and gives their change."""

    def prepare(weights, data):
        for variable, value in zip(net.weights, weights):
            variable.assign(value)

        def run():
            model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0)
            after = [weight.numpy() for weight in net.weights]
            return lambda: np.concatenate([np.ravel(a - b) for a, b in zip(after, weights)])

        return run

    return timing.Contender(name, prepare, tolerance)


def classifier(name, make, wrap=lambda net: net, **options):
    model = wrap(net := make())
    model.compile(keras.optimizers.SGD(0.01), CROSS_ENTROPY)
    return fitting(name, model, net, **options)


def gan_networks(kind):
    generator = [keras.Input((NOISE,)), layers.Dense(256, "tanh"), layers.Dense(784, "sigmoid")]
    generator.append(layers.Reshape((28, 28, 1)))
    critic = [layers.Flatten(), layers.Dense(256, "tanh"), layers.Dense(256, "tanh")]
    if kind == "CNN":
        critic = [*(layers.Conv2D(n, 3, 2, activation="tanh") for n in (16, 32)), layers.Flatten()]
    critic = [keras.Input((28, 28, 1)), *critic, layers.Dense(1)]
    return keras.Sequential(generator), keras.Sequential(critic)


def gan(name, kind):
    model = (GAN if name == "kgrad" else NativeGAN)(*gan_networks(kind))
    model.compile({"critic": adam(), "generator": adam()} if name == "kgrad" else "sgd")
    return model


def gan_memory(name, kind):
    """The rise of the memory over building, compiling and three steps of 2,048 rows."""
    real = np.random.default_rng(0).random((3 * 2048, 28, 28, 1), "float32")
    gan(name, kind).fit(real[:8], verbose=0)  # This loads the framework's own parts.
    with timing.PeakMemory() as peak:
        gan(name, kind).fit(real, batch_size=2048, verbose=0)
    return peak.megabytes


def main():
    timing.start_races()
    for title, make, steps in (("MLP", networks.mlp, 100), ("CNN", networks.cnn, 10)):
        field = [classifier("kgrad", make, Plain), classifier("stock", make)]
        draw = drawer(make(), steps * BATCH, classes(10))
        timing.race(f"{steps} plain steps, {title}", field, draw, 15)
    for kind in ("MLP", "CNN"):
        models = {name: gan(name, kind) for name in ("kgrad", "native")}
        start = models["kgrad"].critic.get_weights()

        def draw(random, start=start):
            return start, [random.random((10 * BATCH, 28, 28, 1), "float32")]

        models["native"].generator.set_weights(models["kgrad"].generator.get_weights())
        field = [fitting(name, model, model.critic) for name, model in models.items()]
        timing.race(f"10 WGAN-GP steps, {kind}", field, draw, 11)
    timing.header("WGAN-GP, 2,048 rows", "kgrad, MB", "native, MB")
    for kind in ("MLP", "CNN"):
        ours, theirs = (
            timing.in_fresh_process("benchmarks.training", name, kind)
            for name in ("kgrad", "native")
        )
        timing.row(kind, round(ours), round(theirs))


if __name__ == "__main__":
    print(gan_memory(*sys.argv[1:])) if sys.argv[1:] else main()
