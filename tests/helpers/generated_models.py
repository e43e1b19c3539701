"""Random models: graphs of stock layers, ops and rules, in every form that Keras has."""

import functools

import keras
import numpy as np
from keras import layers, ops, tree

import kgrad

register = keras.saving.register_keras_serializable(package="generated")


@register
class WrongSine(keras.Layer):
    """A rule that is not the true gradient, so that dropping it shows."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape):
        self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

    @kgrad.custom_gradient
    def call(self, x):
        def grad(upstream):
            return 2 * upstream * ops.cos(x) * self.gain, {
                "gain": 3 * ops.sum(upstream * ops.sin(x))
            }

        return ops.sin(x) * self.gain, grad

    def compute_output_shape(self, input_shape):
        return input_shape


def _nested(width):
    return keras.Sequential([layers.Dense(width, "tanh"), layers.LayerNormalization(epsilon=0.1)])


def _frozen(layer):
    layer.trainable = False
    return layer


ANY_RANK = [
    lambda n: layers.Dense(n, "tanh", bias_initializer="random_normal"),
    lambda n: layers.Dense(n, "relu", bias_initializer="random_normal"),
    lambda n: _frozen(layers.Dense(n, "gelu", use_bias=False)),
    lambda n: kgrad.Linear(n, "softplus"),
    lambda n: layers.Activation("silu"),
    lambda n: layers.LayerNormalization(epsilon=0.1),
    lambda n: _frozen(layers.BatchNormalization(moving_mean_initializer="random_normal")),
    lambda n: layers.Dropout(0.5),
    lambda n: kgrad.GradientScale(-0.5),
    lambda n: WrongSine(),
    _nested,
]
BY_RANK = {
    2: [lambda n: layers.RepeatVector(2), lambda n: layers.PReLU("random_normal")],
    3: [
        lambda n: layers.Conv1D(n, 2, padding="causal", activation="tanh"),
        lambda n: layers.SimpleRNN(n, return_sequences=True),
        lambda n: layers.GRU(2, go_backwards=True),
        lambda n: layers.LSTM(2),
        lambda n: layers.TimeDistributed(layers.Dense(n)),
        lambda n: layers.GlobalAveragePooling1D(),
    ],
    4: [
        lambda n: layers.Conv2D(n, 2, strides=n % 2 + 1, padding="same", activation="tanh"),
        lambda n: layers.Conv2D(n, (1, 2), padding="same", dilation_rate=n % 2 + 1),
        lambda n: layers.DepthwiseConv2D(2, padding="same"),
        lambda n: layers.AveragePooling2D(2, padding="same"),
        lambda n: layers.MaxPooling2D(2, padding="same"),
        lambda n: layers.GroupNormalization(1, epsilon=0.1),
        lambda n: layers.GlobalAveragePooling2D(),
    ],
}
OPS = [
    ops.sin,
    lambda x: x * ops.sigmoid(x),
    lambda x: x + ops.stop_gradient(x * x),
    lambda x: ops.flip(x, -1),
]
INPUTS = {"vector": (3,), "pair": (2,), "steps": (3, 2), "image": (3, 4, 2), "tokens": (4,)}
#: How to make each head, and whether it gives a distribution.
HEADS = [
    (lambda k: [layers.Dense(k)], False),
    (lambda k: [layers.Dense(k, "sigmoid")], False),
    (lambda k: [layers.Dense(k), ops.tanh], False),
    (lambda k: [layers.Dense(k + 1, "softmax")], True),
    (lambda k: [layers.Dense(k + 1), ops.softmax], True),
    (lambda k: [layers.Dense(k + 1), layers.Softmax(), layers.Rescaling(10.0)], True),
]


def _centred(x):
    return x - ops.mean(x, axis=0, keepdims=True)


class Recipe:
    """Steps `(function, positions of its arguments)` on a growing list of tensors."""

    def __init__(self, seed):
        keras.utils.set_random_seed(seed)
        self.random = np.random.default_rng(seed)
        self.form = self.pick(["sequential", "functional", "functional", "subclassed"])
        chain = self.form == "sequential"
        self.kinds = [
            self.pick([*INPUTS, *["vector"] * 2 * chain])
            for _ in range(1 if chain else self.pick([1, 1, 2, 3]))
        ]
        self.inputs = [
            keras.Input(
                INPUTS[kind], dtype="int32" if kind == "tokens" else "float32", name=f"in_{9 - at}"
            )
            for at, kind in enumerate(self.kinds)
        ]
        self.by_name = len(self.inputs) > 1 and self.chance(0.5)
        self.tensors, self.steps, self.coupled = list(self.inputs), [], False
        ends = [self._entry(at, kind) for at, kind in enumerate(self.kinds)]
        for _ in range(self.random.integers(1, 5)):
            branch = self.random.integers(len(ends))
            ends[branch] = self._grow(ends[branch], chain)
        ends = [self._as_vector(end) for end in ends]
        end = ends[0] if len(ends) == 1 else self.add(layers.Concatenate(), *ends)
        if not chain and self.chance(0.04):
            end, self.coupled = self.add(_centred, end), True
        self.outputs, self.distributions = [], []
        for _ in range(1 if chain else self.pick([1, 1, 2])):
            make, distribution = self.pick(HEADS[:2] + HEADS[3::2] if chain else HEADS)
            self.outputs.append(
                functools.reduce(lambda at, f: self.add(f, at), make(self.pick([1, 2])), end)
            )
            self.distributions.append(distribution)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, function, *arguments):
        if isinstance(function, keras.Layer) and function not in dict(self.steps):
            function.name = f"step_{len(self.steps)}"
        self.steps.append((function, arguments))
        self.tensors.append(_call(function, [self.tensors[at] for at in arguments]))
        return len(self.tensors) - 1

    def run(self, leaves, shift=None):
        """The list of outputs. `shift` is `(position, offset)`, and adds to that tensor."""
        tensors = list(leaves)
        for function, arguments in self.steps:
            tensors.append(_call(function, [tensors[at] for at in arguments]))
            if shift and shift[0] == len(tensors) - 1:
                tensors[-1] = _Shift()(tensors[-1], offset=shift[1])
        return [tensors[at] for at in self.outputs]

    def pack(self, leaves):
        if self.by_name:
            return {spec.name: leaf for spec, leaf in zip(self.inputs, leaves)}
        return leaves[0] if len(leaves) == 1 else list(leaves)

    def unpack(self, x):
        return [x[spec.name] for spec in self.inputs] if self.by_name else tree.flatten(x)

    def data(self, rows):
        leaves = []
        for kind in self.kinds:
            shape = (rows, *INPUTS[kind])
            leaf = self.random.standard_normal(shape).astype("float32")
            leaf = self.random.integers(1, 4, shape, "int32") if kind == "tokens" else leaf
            if kind in ("tokens", "steps"):
                leaf[0, -1] = 0
            leaves.append(leaf)
        return leaves

    def layers_run_once(self):
        """`{name: position of its output}`."""
        functions = [function for function, _ in self.steps]
        return {
            f.name: at
            for at, f in enumerate(functions, len(self.inputs))
            if isinstance(f, keras.Layer) and functions.count(f) == 1
        }

    def _entry(self, at, kind):
        if kind == "tokens":
            return self.add(layers.Embedding(4, 2, "he_normal", mask_zero=self.chance(0.7)), at)
        return self.add(layers.Masking(), at) if kind == "steps" and self.chance(0.5) else at

    def _grow(self, at, chain):
        shape = self.tensors[at].shape
        move = (
            "layer"
            if chain
            else self.pick(["layer", "layer", "layer", "op", "branch", "twice", "attend"])
        )
        if move == "op":
            return self.add(self.pick(OPS), at)
        if move == "branch":
            merge = self.pick([layers.Add, layers.Multiply, layers.Concatenate])()
            return self.add(merge, at, self.add(self.pick(ANY_RANK)(shape[-1]), at))
        if move == "twice":
            layer = self.pick(ANY_RANK[:4])(shape[-1])
            return self.add(layer, self.add(layer, at))
        if move == "attend" and len(shape) == 3:
            return self.add(layers.MultiHeadAttention(2, 2), at, at)
        return self.add(
            self.pick(
                self.pick([ANY_RANK, BY_RANK[len(shape)], ANY_RANK[:4]][: 2 + (len(shape) == 2)])
            )(self.pick([2, 3])),
            at,
        )

    def _as_vector(self, at):
        rank = len(self.tensors[at].shape)
        if rank == 3 and self.chance(0.6):
            return self.add(layers.GlobalAveragePooling1D(), at)
        return at if rank == 2 else self.add(layers.Flatten(), at)


def _call(function, arguments):
    if isinstance(function, layers.MultiHeadAttention):
        return function(*arguments)
    return function(arguments if len(arguments) > 1 else arguments[0])


class _Shift(keras.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x, offset):
        return x + offset


@register
class Replayed(keras.Model):
    def __init__(self, seed, **kwargs):
        super().__init__(**kwargs)
        self.seed, vars(self)["recipe"] = seed, Recipe(seed)
        self.parts = list(
            dict.fromkeys(f for f, _ in self.recipe.steps if isinstance(f, keras.Layer))
        )
        self.built = True

    def call(self, inputs):
        outputs = self.recipe.run(self.recipe.unpack(inputs))
        return outputs if len(outputs) > 1 else outputs[0]

    def get_config(self):
        return {"seed": self.seed}


def generate(seed):
    """A model, and the recipe that computes the same with the same layers."""
    recipe = Recipe(seed)
    if recipe.form == "subclassed":
        model = Replayed(seed)
        return model, model.recipe
    if recipe.form == "sequential":
        return keras.Sequential([*recipe.inputs, *(layer for layer, _ in recipe.steps)]), recipe
    outputs = [recipe.tensors[at] for at in recipe.outputs]
    return keras.Model(
        recipe.pack(recipe.inputs), outputs if len(outputs) > 1 else outputs[0]
    ), recipe
