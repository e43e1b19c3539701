"""Flip a tenth of the digits' labels, and find them again by their self-influence."""

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import roc_auc_score

import kgrad

options = common.arguments(__doc__)
keras.utils.set_random_seed(0)
(x, true), _ = common.digits()
random = np.random.default_rng(0)
flipped = random.permutation(len(x)) < len(x) // 10
y = np.where(flipped, (true + random.integers(1, 10, len(x))) % 10, true)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
influence = kgrad.SelfInfluence(x, y)
model.fit(x, y, batch_size=64, epochs=8 if options.quick else 20, callbacks=[influence], verbose=0)
print(f"AUC of the scores for the flipped labels: {roc_auc_score(flipped, influence.scores):.3f}")

figure, axes = plt.subplots(2, 8, figsize=(10, 3.2), layout="constrained")
for ax, row in zip(axes.flat, np.argsort(-influence.scores)):
    ax.imshow(x[row].reshape(8, 8), cmap="gray_r")
    ax.set(title=f"given {y[row]}, is {true[row]}", xticks=[], yticks=[])
    ax.title.set_fontsize(9)
figure.savefig(options.output / "wrong_labels.png", dpi=80)
