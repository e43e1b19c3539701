"""A reversible stack (Gomez and others, 2017), whose training memory does not grow with depth.

Each block's input can be computed from its output. So the rule keeps only the last output, and
`order=1` stops autodiff from keeping the rest.
"""

import keras
import numpy as np
from keras import layers

import kgrad


class Reversible(keras.Layer):
    """Takes two halves. Each block adds a function of one half to the other, and swaps them."""

    def __init__(self, blocks, **kwargs):
        super().__init__(**kwargs)
        self.blocks = blocks

    def build(self, a_shape, b_shape):
        for block in self.blocks:
            block.build(a_shape)

    def run(self, a, b):
        for block in self.blocks:
            a, b = b, a + block(b)
        return a, b

    @kgrad.custom_gradient(order=1)
    def call(self, a, b):
        def grad(of_a, of_b, outputs):
            (a, b), of_weights = outputs, []
            for block in reversed(self.blocks):
                point = a, block.trainable_weights
                change, pullback = kgrad.ops.vjp(lambda at, block=block: block(at[0]), point)
                through_block, of_block = pullback(of_b)
                a, b, of_a, of_b = b - change, a, of_b, of_a + through_block
                of_weights = of_block + of_weights
            return (of_a, of_b), of_weights

        return self.run(a, b), grad


def network(depth, width, inputs, kind=Reversible):
    x = keras.Input((inputs,))
    blocks = [layers.Dense(width, "tanh") for _ in range(depth)]
    a, b = kind(blocks)(layers.Dense(width)(x), layers.Dense(width)(x))
    return keras.Model(x, layers.Dense(10)(a + b))


if __name__ == "__main__":
    from common import accuracy, arguments, digits

    options = arguments(__doc__)
    keras.utils.set_random_seed(0)
    (x, y), test = digits()
    stack = Reversible([layers.Dense(4, "tanh") for _ in range(3)])
    halves = list(np.random.default_rng(0).normal(size=(2, 5, 4)))
    print("the rule is right:", kgrad.check_gradients(stack, halves).passed)

    model = network(3 if options.quick else 24, 32, 64)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, epochs=3 if options.quick else 30, verbose=0)
    print(f"test accuracy: {accuracy(model, *test):.1%}")
