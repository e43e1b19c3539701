"""Which measurements does a model of diabetes progression depend on?"""

import keras
from common import arguments, diabetes
from keras import layers

import kgrad

options = arguments(__doc__)
keras.utils.set_random_seed(0)
x, y, names = diabetes()

model = keras.Sequential([keras.Input((10,)), layers.Dense(32, "tanh"), layers.Dense(1)])
model.compile(keras.optimizers.AdamW(5e-3, weight_decay=0.1), "mse")
model.fit(x, y, epochs=3 if options.quick else 60, verbose=0)

table = kgrad.sensitivity(model, x, feature_names=names)
print(table)
table.plot().figure.savefig(options.output / "sensitivity.png", dpi=100)
