"""Random models that look innocent at their first weights and rows, each with a twin in NumPy.

They have gates at zero, tied weights, losses that mix rows, saturated first rows and inputs far
from zero. Each is asked one question, given other weights, and asked again. The reference is finite
differences of the twin in float64.

For a long run: `python -m tests.helpers.generated_checks FIRST_SEED LAST_SEED traps`.
"""

import collections
import warnings

import keras
import numpy as np
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled_on_jax
from tests.helpers.models import Applied, Gated, Tied

ROWS, WIDTH = 6, 3
#: Each takes the module to compute with, `keras.ops` or NumPy.
MIXERS = [
    lambda m, x: m.mean(x, 0, keepdims=True) + 0 * x,
    lambda m, x: m.cumsum(m.tanh(x), 0),
    lambda m, x: m.roll(x, -1, 0),
    lambda m, x: m.mean(m.tanh(x), 0, keepdims=True) * m.tanh(x),
]
LOSSES = {
    "stock": lambda m, y, p: m.mean(m.square(y - p), -1),
    "own": lambda m, y, p: m.sum((1 + y) * m.square(y - p), -1),
    "balanced": lambda m, y, p: m.mean(m.square(y - p) / (m.mean(y) + 0.1), -1),
    "contrastive": lambda m, y, p: m.log(m.sum(m.exp(m.matmul(p, m.transpose(y)) / 9), 1)),
}
QUESTIONS = (
    *("gradient", "jacobian", "target", "layer"),
    *("weights", "norms", "loss_gradient", "curvature"),
)


def softmax(m, z):
    return m.exp(z) / m.sum(m.exp(z), -1, keepdims=True)


def slopes(function, point, step=1e-5):
    """`(*output, *point)`, by central differences."""
    units = step * np.eye(point.size).reshape(-1, *point.shape)
    found = np.stack([(function(point + e) - function(point - e)) / (2 * step) for e in units], -1)
    return found.reshape(*found.shape[:-1], *point.shape)


class Chain(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Trap:
    def __init__(self, seed):
        keras.utils.set_random_seed(seed)
        self.random = random = np.random.default_rng(seed)
        self.steps, self.mixers, self.is_distribution = [], [], False
        self.x = random.standard_normal((ROWS, WIDTH))
        if random.random() < 0.3:
            self.x[:4] *= 50
            self.steps.append((layers.Activation("tanh"), np.tanh))
        if random.random() < 0.3:
            self.x = 120 + 15 * self.x
            scaling = layers.Normalization(mean=120.0, variance=225.0)
            self.steps.insert(0, (scaling, lambda x: (x - 120) / 15))
        for _ in range(random.integers(1, 3)):
            self.steps.append(
                self.pick([self.dense, self.dense, self.gate, self.tied, self.mixer])()
            )
        self.steps += self.head()
        self.x = self.x.astype("float32").astype("float64")
        self.y = np.zeros((ROWS, 2))
        self.y[-2:] = np.eye(2)
        self.loss = self.pick(["stock", *LOSSES])
        parts = [layer for layer, _ in self.steps]
        is_graph = random.random() < 0.6
        self.model = keras.Sequential([keras.Input((WIDTH,)), *parts]) if is_graph else Chain(parts)
        if not is_graph:
            keras.Sequential([keras.Input((WIDTH,)), *parts])  # This builds the layers.
            self.model.built = True
        formula = LOSSES[self.loss]
        self.model.compile(loss="mse" if self.loss == "stock" else lambda y, p: formula(ops, y, p))
        self.weights = self.model.trainable_weights

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def dense(self):
        layer = self.pick([layers.Dense, kgrad.Linear])(WIDTH, "tanh")
        return layer, lambda x, kernel, bias: np.tanh(x @ kernel + bias)

    def gate(self):
        return Gated(ops.sin), lambda x, gate: x + gate * np.sin(x)

    def tied(self):
        def twin(x, gate, kernel):
            return x @ kernel + gate * np.tanh(x @ kernel.T)

        return Tied(WIDTH), twin

    def mixer(self):
        mix = self.pick(MIXERS)
        self.mixers.append(Gated(lambda x: mix(ops, x)))
        return self.mixers[-1], lambda x, gate: x + gate * mix(np, x)

    def head(self):
        """Its first weights make the outputs sum to a constant."""
        kernel = self.random.standard_normal((WIDTH, 1)) * [0.3, -0.3]
        start = keras.initializers.Constant(kernel), keras.initializers.Constant(0.5)
        last, twin, self.is_distribution = self.pick(
            [
                (layers.Rescaling(2.0), lambda z: 2 * z, False),
                (Applied(lambda z: 2 * z), lambda z: 2 * z, False),
                (Applied(ops.sigmoid), lambda z: 1 / (1 + np.exp(-z)), False),
                (layers.Softmax(), lambda z: softmax(np, z), True),
                (Applied(lambda z: 3 * softmax(ops, z)), lambda z: 3 * softmax(np, z), True),
            ]
        )
        return [(layers.Dense(2, None, True, *start), lambda x, k, b: x @ k + b), (last, twin)]

    def train(self):
        for weight in self.weights:
            size = self.random.uniform(0.3, 1, weight.shape)
            weight.assign(size * self.random.choice([-1, 1], weight.shape))

    def twin(self):
        """The model as a function of its input and its flat weights, and those weights."""
        flat = np.concatenate([weight.numpy().ravel() for weight in self.weights], dtype="float64")
        ends = np.cumsum([np.prod(weight.shape, dtype=int) for weight in self.weights])
        owned = [(function, layer.trainable_weights) for layer, function in self.steps]

        def run(x, flat):
            values = dict(zip(map(id, self.weights), np.split(flat, ends)))
            for function, weights in owned:
                x = function(x, *(values[id(w)].reshape(tuple(w.shape)) for w in weights))
            return x

        return run, flat

    def ask(self, question, batch_size):
        """A function for kgrad's answer, the reference, and whether it may and must be refused."""
        model, x, y, (run, flat) = self.model, self.x, self.y, self.twin()
        is_open = any(mixer.gate.numpy() for mixer in self.mixers)
        mixes, options = self.loss in ("balanced", "contrastive"), {"batch_size": batch_size}

        def losses(x, flat):
            return LOSSES[self.loss](np, y, run(x, flat))

        def own_rows(blocks):
            return np.stack([blocks[row, ..., row, :] for row in range(ROWS)])

        if question == "gradient":
            outputs = run(x, flat)
            chosen = outputs == outputs.max(1, keepdims=True) if self.is_distribution else 1
            expected = slopes(lambda x: np.sum(run(x, flat) * chosen), x)
            size = ROWS if is_open else batch_size
            return lambda: kgrad.gradient(model, x, batch_size=size), expected, False, False
        if question == "target":
            mix = MIXERS[0] if mixes else lambda m, y: m.sin(y)
            expected = slopes(lambda x: np.sum(np.square(run(x, flat) + mix(np, run(x, flat)))), x)
            options = {"batch_size": ROWS if is_open else batch_size}
            options["target"] = lambda y: ops.square(y + mix(ops, y))
            refused = mixes and options["batch_size"] == 4
            return lambda: kgrad.gradient(model, x, **options), expected, refused, refused
        if question in ("jacobian", "layer"):
            expected = own_rows(slopes(lambda x: run(x, flat), x))
            if question == "jacobian":
                return lambda: kgrad.jacobian(model, x, **options), expected, is_open, is_open

            def in_layer():
                layer = compiled_on_jax(kgrad.Derivatives(model, "jacobian"))
                return to_numpy(layer(x.astype("float32"))["jacobian"])

            return in_layer, expected, bool(self.mixers), is_open
        refused = bool(self.mixers) or mixes
        if question == "loss_gradient":
            expected, refused = own_rows(slopes(lambda x: losses(x, flat), x)), is_open or mixes
            return lambda: kgrad.loss_gradient(model, x, y, **options), expected, refused, refused
        if question == "curvature":
            vector = self.random.standard_normal(len(flat))

            def slope(flat):
                return slopes(lambda t: losses(x, flat + t * vector).mean(), np.zeros(1), 1e-4)[0]

            refused = bool(self.mixers) or (mixes and batch_size == 4)
            expected = slopes(slope, flat, 1e-4)
            return (
                lambda: kgrad.curvature(model, x, y, **options) @ vector,
                expected,
                refused,
                refused,
            )
        expected = slopes(lambda flat: losses(x, flat), flat)
        if question == "norms":
            norms = np.linalg.norm(expected, axis=1)
            return (
                lambda: kgrad.weight_gradient_norms(model, x, y, **options),
                norms,
                refused,
                refused,
            )

        def joined():
            found = kgrad.weight_gradients(model, x, y, **options).values()
            return np.concatenate([each.reshape(ROWS, -1) for each in found], axis=1)

        return joined, expected, refused, refused


def check_trap(seed):
    """Count what agreed and what was rightly refused. A needless refusal is a failure too."""
    trap, outcomes = Trap(seed), collections.Counter()
    question, batch_size = QUESTIONS[seed % len(QUESTIONS)], trap.pick([None, 4])
    for _ in range(2):
        answer, expected, may_refuse, must_refuse = trap.ask(question, batch_size)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                actual = answer()
        except ValueError as error:
            if not may_refuse or "affect each other" not in str(error):
                raise
            outcomes["refused"] += 1
        else:
            assert not must_refuse, f"{question} was not refused"
            close(actual, expected, rtol=1e-3, atol=1e-5 + 1e-4 * np.abs(expected).max())
            outcomes["agreed"] += 1
        trap.train()
    return outcomes
