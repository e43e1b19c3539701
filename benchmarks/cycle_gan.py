"""A CycleGAN's step as a `Trainer`, beside the same in the back end's own autodiff.

Run it as `python -m benchmarks.cycle_gan`, with `KERAS_BACKEND` set. Each timing is a whole `fit`.
"""

import keras
import numpy as np
from keras import layers, ops

import kgrad
from benchmarks import timing
from benchmarks.training import fitting

PARTS, SIDE, BATCH, STEPS = ("to_y", "to_x", "judge_x", "judge_y"), 32, 8, 10


def network(outputs):
    stack = [layers.Conv2D(16, 3, padding="same", activation="tanh") for _ in range(2)]
    return keras.Sequential([keras.Input((SIDE, SIDE, 3)), *stack, layers.Conv2D(outputs, 1)])


class Networks:
    def __init__(self):
        super().__init__()
        for part, outputs in zip(PARTS, (3, 3, 1, 1)):
            setattr(self, part, network(outputs))

    def four_losses(self, x, y):
        fake_y, fake_x = self.to_y(x), self.to_x(y)
        of_x, of_y = self.judge_x(fake_x), self.judge_y(fake_y)
        return [
            ops.mean((of_y - 1) ** 2) + 10 * ops.mean((y - self.to_y(fake_x)) ** 2),
            ops.mean((of_x - 1) ** 2) + 10 * ops.mean((x - self.to_x(fake_y)) ** 2),
            ops.mean((self.judge_x(x) - 1) ** 2 + of_x**2),
            ops.mean((self.judge_y(y) - 1) ** 2 + of_y**2),
        ]


class Ours(Networks, kgrad.Trainer):
    def training_step(self, data):
        return {"loss": sum(self.update(lambda: self.four_losses(*data), PARTS))}


class Native(Networks, keras.Model):
    """Plain descent has no state, so one optimizer serves all four networks."""

    def call(self, inputs):
        return inputs

    def train_step(self, *arguments):
        groups = [getattr(self, part).trainable_weights for part in PARTS]
        return getattr(self, f"{timing.BACKEND}_step")(groups, *arguments)

    def tensorflow_step(self, groups, data):
        import tensorflow as tf

        with tf.GradientTape(persistent=True) as tape:
            losses = self.four_losses(*data)
        self.optimizer.apply(sum(map(tape.gradient, losses, groups), []), sum(groups, []))
        return {"loss": sum(losses)}

    def torch_step(self, groups, data):
        import torch

        losses, values = self.four_losses(*data), ([w.value for w in each] for each in groups)
        found = [torch.autograd.grad(*pair, retain_graph=True) for pair in zip(losses, values)]
        with torch.no_grad():
            self.optimizer.apply(list(sum(found, ())), sum(groups, []))
        return {"loss": sum(losses).detach()}

    def jax_step(self, groups, state, data):
        import jax

        def loss(own, at):
            pairs = [*zip(self.trainable_variables, state[0]), *zip(groups[at], own)]
            with keras.StatelessScope(pairs):
                return self.four_losses(*data)[at]

        # XLA computes only once what the four forward passes have in common.
        values = iter(state[0])
        losses, gradients = zip(
            *(
                jax.value_and_grad(loss)([next(values) for _ in g], at)
                for at, g in enumerate(groups)
            )
        )
        weights, of_optimizer = self.optimizer.stateless_apply(
            state[2], sum(gradients, []), state[0]
        )
        return {"loss": sum(losses)}, (weights, state[1], of_optimizer, state[3])


if __name__ == "__main__":
    ours, theirs = Ours(), Native()
    ours.compile({part: keras.optimizers.SGD(0.01) for part in PARTS})
    theirs.compile(keras.optimizers.SGD(0.01))
    theirs.built, start = True, ours.get_weights()
    theirs.optimizer.build(theirs.trainable_variables)

    def draw(random):
        return start, list(random.random((2, STEPS * BATCH, SIDE, SIDE, 3), np.float32))

    field = [
        fitting(name, model, model, BATCH) for name, model in (("kgrad", ours), ("native", theirs))
    ]
    timing.start_races()
    timing.race(f"{STEPS} CycleGAN steps", field, draw, 9)
