"""A WGAN-GP critic that tells real digits from noise, with the penalty called directly.

Overriding `compute_loss` keeps the step the same on every back end.
"""

import keras
import numpy as np
from common import arguments, digits
from keras import layers, ops

import kgrad

options = arguments(__doc__)


class Critic(keras.Model):
    def __init__(self, factor):
        super().__init__()
        self.net = keras.Sequential(
            [keras.Input((64,)), layers.Dense(128, "leaky_relu"), layers.Dense(1)]
        )
        self.penalty = kgrad.GradientPenalty(factor)
        self.seed = keras.random.SeedGenerator(0)

    def call(self, batch):
        return self.net(batch["fake"]) - self.net(batch["real"])

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        share = keras.random.uniform((ops.shape(y_pred)[0], 1), seed=self.seed)
        between = share * x["real"] + (1 - share) * x["fake"]
        return ops.mean(y_pred) + self.penalty(self.net, between)


(real, _), _ = digits()
# An untrained generator's output: the real pixels, each shuffled among the images.
fake = np.random.default_rng(0).permuted(real, axis=0)
for factor in (0.0, 10.0):
    keras.utils.set_random_seed(0)
    critic = Critic(factor)
    critic.compile(keras.optimizers.Adam(2e-3, beta_1=0.5))
    critic.fit({"real": real, "fake": fake}, epochs=5 if options.quick else 40, verbose=0)
    norms = np.linalg.norm(kgrad.gradient(critic.net, (real + fake) / 2), axis=1)
    print(f"factor {factor:g}: gradient norm {norms.mean():.2f} ± {norms.std():.2f}")
