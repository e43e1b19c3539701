"""Why does a deep sigmoid network not learn? The monitor names the layer where gradients vanish."""

import keras
import matplotlib.pyplot as plt
from common import accuracy, arguments, digits
from keras import layers

import kgrad

options = arguments(__doc__)
(x, y), (x_test, y_test) = digits()

figure, axes = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
for ax, activation in zip(axes, ("sigmoid", "tanh")):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(32, activation, name=f"hidden_{n}") for n in range(1, 11)]
    model = keras.Sequential(
        [keras.Input((64,)), *hidden, layers.Dense(10, "softmax", name="head")], name=activation
    )
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    monitor = kgrad.GradientMonitor()
    model.fit(x, y, epochs=1 if options.quick else 20, callbacks=[monitor], verbose=0)
    print(f"{activation}: accuracy {accuracy(model, x_test, y_test):.1%}.", *monitor.findings[0])
    monitor.plot(ax=ax).set_title(activation)
figure.savefig(options.output / "vanishing.png", dpi=90)
