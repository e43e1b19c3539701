"""Saliency, integrated gradients and Grad-CAM side by side, for a small convolutional network."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from common import FASHION, accuracy, arguments, digits, fashion_mnist
from keras import layers

import kgrad

options = arguments(__doc__, fashion_mnist=FASHION)
keras.utils.set_random_seed(0)
(x, y), (x_test, y_test) = (
    fashion_mnist(options.fashion_mnist) if options.fashion_mnist else digits()
)
side = int(np.sqrt(x.shape[1]))
x, x_test = (images.reshape(-1, side, side, 1) for images in (x, x_test))

model = keras.Sequential(
    [
        keras.Input((side, side, 1)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 3, padding="same", activation="relu", name="features"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(10, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
model.fit(
    x,
    y,
    batch_size=64,
    epochs=1 if options.quick else 4 if options.fashion_mnist else 40,
    verbose=0,
)
print(f"test accuracy: {accuracy(model, x_test, y_test):.1%}")

images = x_test[[np.argmax(y_test == label) for label in (9, 1, 8)]]
methods = {
    "saliency": kgrad.smoothgrad(model, images, samples=1, noise=0, logits=True),
    "integrated gradients": kgrad.integrated_gradients(model, images, logits=True),
    "Grad-CAM": kgrad.grad_cam(model, images, logits=True),
}
figure, axes = plt.subplots(3, 4, figsize=(12, 7.2), layout="constrained")
for row, (first, *others) in enumerate(axes):
    first.imshow(images[row, ..., 0], cmap="gray_r")
    first.set(title="input", xticks=[], yticks=[])
    for ax, (title, attribution) in zip(others, methods.items()):
        attribution.plot(row, ax=ax).set_title(title)
figure.savefig(options.output / "attributions.png", dpi=80)
