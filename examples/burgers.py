"""Solve Burgers' equation as Raissi, Perdikaris and Karniadakis (2019) set it.

u_t + u u_x = (0.01 / pi) u_xx, with u(0, x) = -sin(pi x) and u(t, -1) = u(t, 1) = 0. The network
is 4x20 tanh, with 200 points where u is known and 10,000 where only the equation is.
"""

import time

import keras
import matplotlib.pyplot as plt
import numpy as np
from common import arguments
from keras import layers
from scipy.stats import qmc

import kgrad

options = arguments(__doc__, seed={"type": int, "default": 0})
VISCOSITY = 0.01 / np.pi
INTERIOR, ITERATIONS = (80, 3) if options.quick else (10_000, 100)
keras.utils.set_random_seed(options.seed)


def cole_hopf(t, x):
    """The exact solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    shifted = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    density = weights * np.exp(-np.cos(shifted) / (2 * np.pi * VISCOSITY))
    return -(np.sin(shifted) * density).sum(-1) / density.sum(-1)


# Columns are (t, x).
interior = qmc.scale(qmc.LatinHypercube(2, seed=options.seed).random(INTERIOR), [0, -1], [1, 1])
initial = np.c_[np.zeros(100), np.linspace(-1, 1, 100)]
walls = np.c_[np.tile(np.linspace(0, 1, 50), 2), np.repeat([-1, 1], 50)]
known = np.concatenate([initial, walls])

hidden = [layers.Dense(20, "tanh", kernel_initializer="glorot_normal") for _ in range(4)]
net = keras.Sequential(
    [keras.Input((2,)), layers.Rescaling([2, 1], [-1, 0]), *hidden, layers.Dense(1)]
)
inside, edge = keras.Input((2,)), keras.Input((2,))
u = kgrad.Derivatives(net, "value", partials={"t": (0,), "x": (1,), "xx": (1, 1)})(inside)
model = keras.Model([inside, edge], [u["t"] + u["value"] * u["x"] - VISCOSITY * u["xx"], net(edge)])
model.compile(loss=["mse", "mse"])

started = time.monotonic()
targets = [np.zeros(INTERIOR), -np.sin(np.pi * known[:, 1])]
kgrad.minimize(
    model, [interior, known], targets, method="levenberg_marquardt", max_iterations=ITERATIONS
)
print(f"solved in {time.monotonic() - started:.0f} s")

t, x = np.meshgrid(np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256))
exact = cole_hopf(t, x)
solved = net.predict(np.c_[t.ravel(), x.ravel()], batch_size=t.size, verbose=0).reshape(t.shape)
print(f"relative L2 error: {np.linalg.norm(solved - exact) / np.linalg.norm(exact):.2e}")

figure, (field, cut) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
figure.colorbar(field.pcolormesh(t, x, solved, cmap="RdBu_r", vmin=-1, vmax=1), label="u")
field.set(xlabel="t", ylabel="x", title="The network's solution")
for column in (0, 25, 75):
    cut.plot(x[:, 0], solved[:, column], lw=2.5, label=f"t = {t[0, column]:.2f}")
    cut.plot(x[:, 0], exact[:, column], "k:", label="Cole-Hopf" if column == 75 else None)
cut.set(xlabel="x", ylabel="u", title="Against the exact solution")
cut.legend()
figure.savefig(options.output / "burgers.png", dpi=100)
