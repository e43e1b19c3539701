"""Push a direction from a hidden layer forward to the logits: a concept's effect on each class."""

import keras
import numpy as np
from common import arguments, digits
from keras import layers

import kgrad

options = arguments(__doc__)
keras.utils.set_random_seed(0)
(x, y), (x_test, y_test) = digits()

hidden = layers.Dense(32, "tanh", name="hidden")
model = keras.Sequential(
    [keras.Input((64,)), hidden, layers.Dense(32, "tanh"), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
model.fit(x, y, epochs=2 if options.quick else 20, verbose=0)

# The direction in which the hidden layer moves from a typical 3 to a typical 8.
activations = keras.ops.convert_to_numpy(hidden(x))
direction = activations[y == 8].mean(axis=0) - activations[y == 3].mean(axis=0)
effect = kgrad.jvp(model, x_test[y_test == 3], direction, wrt="hidden", logits=True).mean(axis=0)

for digit, change in enumerate(effect):
    print(f"logit {digit}: {change:+.2f}")
print(f"rises most: {np.argmax(effect)}; falls most: {np.argmin(effect)}")
