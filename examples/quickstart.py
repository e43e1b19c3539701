"""Train on the diabetes data, read dy/dx for each feature, and serve it from a SavedModel."""

import keras
import tensorflow as tf
from common import arguments, diabetes

import kgrad

options = arguments(__doc__)
keras.utils.set_random_seed(0)
x, y, names = diabetes()

model = keras.Sequential()
model.add(kgrad.Linear(1))
model.compile("sgd", "mse")
dydx = kgrad.InputGradient()
model.fit(x, y, epochs=3 if options.quick else 50, callbacks=[dydx], verbose=0)
columns = {"dy/dx": dydx.gradients.mean(axis=0)}

if keras.config.backend() == "torch":
    print("Keras writes SavedModels from TensorFlow and JAX only, so this run serves nothing.")
else:
    kgrad.export(model, options.output / "saved")
    served = tf.saved_model.load(options.output / "saved")
    columns["served"] = served.gradient(x).numpy().mean(axis=0)

print(f"{'feature':8}", *(f"{title:>8}" for title in columns))
for name, *slopes in zip(names, *columns.values()):
    print(f"{name:8}", *(f"{slope:8.3f}" for slope in slopes))
