"""Solve Poisson's equation on the unit square, with u = sin(pi x) sin(pi y) as its solution."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from common import arguments
from keras import layers

import kgrad

options = arguments(__doc__, seed={"type": int, "default": 0})
keras.utils.set_random_seed(options.seed)
random = np.random.default_rng(options.seed)


def exact(points):
    return np.sin(np.pi * points).prod(axis=1)


interior, boundary = random.random((1000, 2)), random.random((400, 2))
boundary[range(400), random.integers(2, size=400)] = random.integers(2, size=400)

net = keras.Sequential([keras.Input((2,)), layers.Dense(32, "tanh"), layers.Dense(1)])
inside, edge = keras.Input((2,)), keras.Input((2,))
laplacian = kgrad.Derivatives(net, "laplacian")(inside)["laplacian"]
model = keras.Model([inside, edge], [laplacian, net(edge)])
model.compile(loss=["mse", "mse"], loss_weights=[1.0, 100.0])
targets = [-2 * np.pi**2 * exact(interior), np.zeros(400)]
kgrad.minimize(
    model, [interior, boundary], targets, method="levenberg_marquardt", max_iterations=60
)

grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), axis=-1).reshape(-1, 2)
error = net.predict(grid, batch_size=len(grid), verbose=0)[:, 0] - exact(grid)
print(f"relative L2 error: {np.linalg.norm(error) / np.linalg.norm(exact(grid)):.1e}")

figure, axes = plt.subplots(figsize=(4.4, 3.4), layout="constrained")
limit = np.abs(error).max()
image = axes.imshow(
    error.reshape(101, 101), "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, 0, 1)
)
figure.colorbar(image)
axes.set(xlabel="x", ylabel="y", title="Network minus exact solution")
figure.savefig(options.output / "poisson.png", dpi=100)
