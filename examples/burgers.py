"""Solve Burgers' equation with a physics-informed network (Raissi, Perdikaris and Karniadakis).

u_t + u u_x = (0.01 / pi) u_xx, with u(0, x) = -sin(pi x) and u(t, -1) = u(t, 1) = 0.
Stock `fit` makes a start, and SciPy's L-BFGS finishes.
"""

import keras
import matplotlib.pyplot as plt
import numpy as np
import scipy
from common import arguments
from keras import layers, ops

import kgrad

options = arguments(__doc__, seed={"type": int, "default": 0})
VISCOSITY = 0.01 / np.pi
INTERIOR, EPOCHS, ROUNDS = (500, 5, (15, 15)) if options.quick else (10_000, 50, (500, 500, 4000))
# In float32 the line search of L-BFGS stalls early. Only TensorFlow has float64 with no set-up.
DTYPE = "float64" if keras.config.backend() == "tensorflow" else "float32"
keras.config.set_floatx(DTYPE)
keras.config.set_dtype_policy(DTYPE)
keras.utils.set_random_seed(options.seed)
random = np.random.default_rng(options.seed)


def cole_hopf(t, x):
    """The exact solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    shifted = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    density = weights * np.exp(-np.cos(shifted) / (2 * np.pi * VISCOSITY))
    return -(np.sin(shifted) * density).sum(-1) / density.sum(-1)


def anywhere(count):
    return random.uniform([0, -1], [1, 1], (count, 2)).astype(DTYPE)


# 200 points where u is known, and the interior, where only the equation is. Columns are (t, x).
# The solution is odd in x, so u(t, 0) = 0 as well. Without those points the shock drifts by a few
# ten-thousandths, and that drift is most of the error.
initial = np.c_[np.zeros(80), np.linspace(-1, 1, 80)]
walls = np.c_[np.tile(np.linspace(0, 1, 40), 3), np.repeat([-1, 0, 1], 40)]
points = np.concatenate([initial, walls, anywhere(INTERIOR)]).astype(DTYPE)
known = (np.arange(len(points)) < 200).astype(DTYPE)
targets = {"u": -np.sin(np.pi * points[:, 1:]) * known[:, None], "residual": 0 * points[:, :1]}
weights = {"u": 10 * known / known.mean(), "residual": np.ones_like(known)}

hidden = [layers.Dense(20, "tanh", kernel_initializer="glorot_normal") for _ in range(4)]
net = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])
inputs = keras.Input((2,))
found = kgrad.Derivatives(net, ("value", "gradient", "laplacian"), columns=[1])(inputs)
u, u_t, u_x = found["value"], found["gradient"][:, :1], found["gradient"][:, 1:]
model = keras.Model(inputs, {"u": u, "residual": u_t + u * u_x - VISCOSITY * found["laplacian"]})
model.compile(keras.optimizers.Adam(3e-3), {"u": "mse", "residual": "mse"})
model.fit(points, targets, sample_weight=weights, batch_size=512, epochs=EPOCHS, verbose=0)

# L-BFGS wants the loss and its gradient in one vector of weights. As a model's `predict_step`,
# Keras compiles that on any back end.
shapes = [tuple(weight.shape) for weight in model.trainable_weights]
cuts = np.cumsum([np.prod(shape) for shape in shapes])[:-1].tolist()


def loss(vector, points):
    values = [ops.reshape(part, s) for part, s in zip(ops.split(vector[0], cuts), shapes)]
    outputs, _ = model.stateless_call(values, [], points)
    errors = {name: ops.subtract(outputs[name], targets[name])[:, 0] for name in targets}
    # Scaled up, because SciPy's test for progress is absolute below 1.
    return 1e4 * sum(ops.mean(ops.multiply(errors[name] ** 2, weights[name])) for name in targets)


class Objective(keras.Model):
    def call(self, inputs):
        return kgrad.ops.value_and_gradient(lambda vector: loss(vector, inputs[1]), inputs[0])


compiled = Objective()
compiled.compile(jit_compile=keras.config.backend() != "torch")


def objective(vector):
    value, gradient = compiled.predict_on_batch([vector[None].astype(DTYPE), points])
    return float(value), gradient[0].astype("float64")


vector = np.concatenate([weight.ravel() for weight in model.get_weights()])
for iterations in ROUNDS:
    # Even points leave the shock, 0.01 wide, almost unseen. So they are drawn again for each round,
    # half of them in proportion to the residual.
    candidates = anywhere(10 * INTERIOR)
    residuals = np.abs(model.predict_on_batch(candidates)["residual"][:, 0]).astype("float64")
    odds = 1 + residuals / residuals.mean()
    points[200:] = random.choice(candidates, INTERIOR, replace=False, p=odds / odds.sum())
    settings = {"maxiter": iterations, "maxcor": 200, "ftol": 0, "gtol": 0}
    best = scipy.optimize.minimize(objective, vector, jac=True, method="L-BFGS-B", options=settings)
    vector = best.x
    print(f"loss {best.fun / 1e4:.2e} after {best.nit} more iterations", flush=True)
    model.set_weights([part.reshape(s) for part, s in zip(np.split(vector, cuts), shapes)])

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
