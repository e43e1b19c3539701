"""For each unit of an inner layer, the image that excites it most (Erhan and others, 2009).

The images are a variable, and an optimizer trains them in a loop with `kgrad.jit`.
"""

import keras
import matplotlib.pyplot as plt
from common import arguments, digits
from keras import layers, ops

import kgrad

options = arguments(__doc__)
UNITS = 12
keras.utils.set_random_seed(0)
(x, y), _ = digits()
stack = [layers.Conv2D(16, 3, padding="same", activation="relu"), layers.Flatten()]
stack += [layers.Dense(UNITS, name="inner"), layers.Activation("tanh"), layers.Dense(10)]
model = keras.Sequential([keras.Input((8, 8, 1)), *stack])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x.reshape(-1, 8, 8, 1), y, epochs=1 if options.quick else 30, verbose=0)

inner = keras.Model(model.inputs[0], model.get_layer("inner").output)
mean_digit = x.mean(0).reshape(1, 8, 8, 1)
images = keras.Variable(mean_digit.repeat(UNITS, axis=0))
optimizer = keras.optimizers.Adam(0.02)


@kgrad.jit
def step():
    def loss():
        excitement = ops.diagonal(inner(images.value))
        # Without this pull to the mean digit, each pixel would end black or white.
        distance = ops.sum(ops.square(ops.subtract(images, mean_digit)))
        return 0.5 * distance - ops.sum(excitement), excitement

    (_, excitement), gradients = kgrad.ops.value_and_weight_gradient(loss, [images], has_aux=True)
    optimizer.apply(gradients, [images])
    images.assign(ops.clip(images, 0, 1))
    return ops.mean(excitement)


means = [ops.convert_to_numpy(step()) for _ in range(20 if options.quick else 200)]
print(f"mean activation: {means[0]:.1f} at first, {means[-1]:.1f} at last")
figure, axes = plt.subplots(2, UNITS // 2, figsize=(6, 2.3), layout="constrained")
for unit, (ax, image) in enumerate(zip(axes.flat, images.numpy())):
    ax.imshow(image[..., 0], cmap="gray_r", vmin=0, vmax=1)
    ax.set_title(f"unit {unit}", fontsize=8)
    ax.set_axis_off()
figure.savefig(options.output / "preferred_images.png")
