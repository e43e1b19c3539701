"""Hand-written TensorFlow. Functions take a list of weights first."""

import itertools

import tensorflow as tf

from benchmarks.networks import FACTOR, RATE

COMPILERS = {
    "graph": lambda f: tf.function(f, autograph=False),
    "XLA": lambda f: tf.function(f, autograph=False, jit_compile=True),
}
tensor = tf.convert_to_tensor


def dense(weights, x, activation):
    for kernel, bias in zip(weights[:-2:2], weights[1::2]):
        x = activation(tf.nn.bias_add(x @ kernel, bias))
    return tf.nn.bias_add(x @ weights[-2], weights[-1])


def forward(weights, x):
    if len(x.shape) == 2:
        return dense(weights, x, tf.nn.relu)
    for kernel, bias in (weights[:2], weights[2:4]):
        x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "VALID"), bias))
        x = tf.nn.max_pool2d(x, 2, 2, "VALID")
    return dense(weights[4:], tf.reshape(x, (x.shape[0], -1)), None)


def gradient(weights, x):
    return tf.gradients(forward(weights, x)[:, 0], x)[0]


def integrated(weights, x, alphas, shares):
    path = tf.reshape(tf.tensordot(alphas, x, 0), (-1, *x.shape[1:]))
    return x * tf.tensordot(shares, tf.reshape(gradient(weights, path), (-1, *x.shape)), 1)


def descend(weights, loss):
    gradients = tf.gradients(loss, weights, unconnected_gradients="zero")
    return [weight - RATE * gradient for weight, gradient in zip(weights, gradients)]


def cross_lipschitz_step(weights, x, y):
    """The loop over pairs of classes, with each class's gradient taken once."""
    logits = forward(weights, x)
    rows = [tf.gradients(column, x)[0] for column in tf.unstack(logits, axis=1)]
    pairs = tf.add_n([tf.reduce_sum(tf.square(a - b)) for a, b in itertools.combinations(rows, 2)])
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    return descend(weights, loss + FACTOR * 2 * pairs / (x.shape[0] * len(rows) ** 2))


def of_keras(model, compiler):
    """The model, and the gradient of its first output, as compiled functions."""

    def slope(x):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            y = model(x)[:, 0]
        return tape.gradient(y, x)

    return compiler(lambda x: model(x)), compiler(slope)
