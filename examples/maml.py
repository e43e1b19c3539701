"""MAML on sine waves, as Finn, Abbeel and Levine (2017) set it, with the second derivatives.

The network learns a start from which one step on five points fits a new wave.
"""

import keras
import numpy as np
from common import arguments
from keras import layers, ops

import kgrad

options = arguments(__doc__, seeds={"type": int, "nargs": "+", "default": [0, 1, 2]})
TASKS, SHOTS, INNER_RATE = 25, 5, 0.01


class MAML(kgrad.Trainer):
    def __init__(self):
        super().__init__()
        hidden = [layers.Dense(40, "relu") for _ in range(2)]
        self.net = keras.Sequential([keras.Input((1,)), *hidden, layers.Dense(1)])

    def error(self, x, y):
        return ops.mean(ops.square(self.net(x) - y))

    def error_after_one_step(self, task):
        x, y = task
        _, gradients = kgrad.ops.value_and_weight_gradient(
            lambda: self.error(x[:SHOTS], y[:SHOTS]), self.net
        )
        adapted = [w - INNER_RATE * g for w, g in zip(self.net.trainable_weights, gradients)]
        with kgrad.ops.using_weights(self.net, adapted):
            return self.error(x[SHOTS:], y[SHOTS:])

    def evaluation_step(self, tasks):
        return {"error": ops.mean(ops.vectorized_map(self.error_after_one_step, tasks))}

    def training_step(self, tasks):
        return {"error": self.update(lambda: self.evaluation_step(tasks)["error"])}


def waves(random, count, points):
    """Each row is a task: a wave of its own amplitude and phase, at random points."""
    amplitude, phase = (random.uniform(*ends, (count, 1, 1)) for ends in [(0.1, 5), (0, np.pi)])
    x = random.uniform(-5, 5, (count, points, 1))
    return x.astype("float32"), (amplitude * np.sin(x - phase)).astype("float32")


steps = 50 if options.quick else 70_000
held_out = waves(np.random.default_rng(99), 100 if options.quick else 2000, SHOTS + 100)
for seed in options.seeds[: 1 if options.quick else None]:
    keras.utils.set_random_seed(seed)
    model = MAML()
    model.compile(keras.optimizers.Adam(1e-3), steps_per_execution=1 if options.quick else 100)
    tasks = waves(np.random.default_rng(seed), steps * TASKS, 2 * SHOTS)
    before = model.evaluate(*held_out, batch_size=100, verbose=0)
    model.fit(*tasks, batch_size=TASKS, shuffle=False, verbose=0)
    after = model.evaluate(*held_out, batch_size=100, verbose=0)
    print(f"seed {seed}: mean squared error after one step {after:.3f}; untrained {before:.3f}")
