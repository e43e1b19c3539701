"""WGAN-GP (Gulrajani and others, 2017) on the digits: two optimizers and a penalty in one step."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from common import arguments, digits
from keras import layers, ops

import kgrad

options = arguments(__doc__)
NOISE = 16


class WGAN(kgrad.Trainer):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.penalty, self.seed = kgrad.GradientPenalty(10.0), keras.random.SeedGenerator(0)

    def training_step(self, real):
        rows = ops.shape(real)[0]

        def generate():
            return self.generator(keras.random.normal((rows, NOISE), seed=self.seed))

        def critic_loss():
            fake, share = generate(), keras.random.uniform((rows, 1), seed=self.seed)
            gap = ops.mean(self.critic(real)) - ops.mean(self.critic(fake))
            return self.penalty(self.critic, share * real + (1 - share) * fake) - gap, gap

        for _ in range(3):
            _, gap = self.update(critic_loss, "critic", has_aux=True)
        self.update(lambda: -ops.mean(self.critic(generate())), "generator")
        return {"gap": gap}


def network(inputs, outputs, head):
    hidden = [layers.Dense(128, "leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs, head)])


def distance_to_nearest(images, others):
    return np.median(np.linalg.norm(images[:, None] - others, axis=2).min(1))


keras.utils.set_random_seed(0)
(real, _), (held_out, _) = digits()
gan = WGAN(network(NOISE, 64, "sigmoid"), network(64, 1, None))
gan.compile({part: keras.optimizers.Adam(5e-4, 0.5, 0.9) for part in ("critic", "generator")})
noise = np.random.default_rng(0).standard_normal((200, NOISE))
untrained = gan.generator.predict(noise, verbose=0)
gan.fit(real[:1344], batch_size=64, epochs=3 if options.quick else 400, verbose=0)
samples = gan.generator.predict(noise, verbose=0)

print("distance to the nearest training digit:")
for name, images in {"untrained": untrained, "trained": samples, "held out": held_out}.items():
    print(f"  {name}: {distance_to_nearest(images, real):.2f}")
figure, axes = plt.subplots(4, 12, figsize=(7.2, 2.5), layout="constrained")
for ax, image in zip(axes.flat, samples):
    ax.imshow(image.reshape(8, 8), cmap="gray_r", vmin=0, vmax=1)
    ax.set_axis_off()
figure.savefig(options.output / "wgan_gp.png")
