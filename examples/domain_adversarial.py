"""Domain-adversarial training (Ganin and Lempitsky): labelled digits, unlabelled faded ones."""

import keras
import numpy as np
from common import accuracy, arguments, digits, summary
from keras import layers

import kgrad

options = arguments(__doc__)
SEEDS, EPOCHS = (1, 2) if options.quick else (3, 80)
(x, y), (x_test, y_test) = digits()


def faded(images):
    """The other domain: half the contrast, over a fixed uneven background."""
    return (0.5 * images + 0.5 * np.random.default_rng(1).uniform(size=64)).astype("float32")


# The second half is faded, and its labels get no weight.
is_target = (np.arange(len(x)) >= len(x) // 2).astype("float32")
mixed = np.where(is_target[:, None] > 0, faded(x), x)
weights = {"digit": 2 * (1 - is_target), "domain": np.ones(len(x), "float32")}


def train(strength):
    inputs = keras.Input((64,))
    features = layers.Dense(32, "tanh")(layers.Dense(128, "relu")(inputs))
    digit = layers.Dense(10, "softmax")(features)
    reversal = kgrad.GradientReversal(0.0)
    domain = layers.Dense(1, "sigmoid")(layers.Dense(64, "relu")(reversal(features)))
    model = keras.Model(inputs, {"digit": digit, "domain": domain})
    losses = {"digit": "sparse_categorical_crossentropy", "domain": "binary_crossentropy"}
    model.compile(keras.optimizers.Adam(1e-3, beta_1=0.5), losses)

    def ramp_up(epoch, logs):
        reversal.factor = strength * np.tanh(5 * epoch / EPOCHS)

    schedule = keras.callbacks.LambdaCallback(on_epoch_begin=ramp_up)
    labels = {"digit": y, "domain": is_target}
    model.fit(
        mixed,
        labels,
        sample_weight=weights,
        batch_size=64,
        epochs=EPOCHS,
        callbacks=[schedule],
        verbose=0,
    )
    return keras.Model(inputs, digit)


for name, strength in (("no reversal", 0.0), ("reversal", 0.3)):
    runs = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        classifier = train(strength)
        runs.append([accuracy(classifier, images, y_test) for images in (x_test, faded(x_test))])
    source, target = map(summary, np.transpose(runs))
    print(f"{name}: {source} % on plain digits, {target} % on faded ones")
