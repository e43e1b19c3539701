"""Export a digit classifier with its Grad-CAM map, and serve it without Keras or kgrad.

The data is scikit-learn's digits (Alpaydin and Kaynak).
"""

import subprocess
import sys

import keras
import numpy as np
from common import arguments
from keras import layers
from sklearn.datasets import load_digits

import kgrad

SERVER = """
import sys
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("digits.onnx")
value, maps = session.run(["value", "grad_cam"], {"image": np.load("images.npy")})
np.save("maps.npy", maps)
print("served classes:", value.argmax(1))
print("imported:", [name for name in ("keras", "kgrad", "tensorflow") if name in sys.modules])
"""

if keras.config.backend() != "tensorflow":
    sys.exit("ONNX files are written from TensorFlow: set KERAS_BACKEND=tensorflow.")
options = arguments(__doc__)
digits = load_digits()
x, y = digits.images[..., None].astype("float32") / 16, digits.target

model = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(10, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
model.fit(x[10:], y[10:], epochs=3 if options.quick else 30, verbose=0)

folder = options.output
kgrad.export(model, folder / "digits.onnx", format="onnx", derivatives=["grad_cam"], logits=True)
np.save(folder / "images.npy", x[:10])
print(subprocess.check_output([sys.executable, "-c", SERVER], cwd=folder, text=True), end="")

live = kgrad.grad_cam(model, x[:10], logits=True).values
error = np.linalg.norm(np.load(folder / "maps.npy") - live) / np.linalg.norm(live)
print(f"true classes:   {y[:10]}\nthe served maps differ from the live ones by {error:.0e}")
