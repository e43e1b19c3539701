"""In a TensorFlow graph, no weight is updated before all of its reads have happened.

Such a race goes wrong in only a few steps of a hundred, so these tests read the optimised graph.
"""

import graphlib

import keras
import pytest
from keras import layers, ops, tree

import kgrad
from tests.helpers.data import normal
from tests.helpers.layer_cases import CASES, X, built
from tests.helpers.models import mlp
from tests.helpers.noise import last_bias_untrained
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import Stepping, gan

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="no other graph has assignments")


def unordered_reads(step, *arguments):
    """Run `step` as a TensorFlow graph; return the reads that could race with an assignment."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    with context.collect_graphs(optimized=True) as graphs:
        tf.function(step)(*tree.map_structure(tf.constant, arguments))
    nodes = {node.name: node for node in graphs[-1].node}
    graph = {
        name: {edge.lstrip("^").split(":")[0] for edge in node.input}
        for name, node in nodes.items()
    }
    graph |= {name: set() for name, node in nodes.items() if node.op == "NextIteration"}
    earlier = {}
    for name in graphlib.TopologicalSorter(graph).static_order():
        earlier[name] = graph[name].union(*(earlier[parent] for parent in graph[name]))
    writes = [node for node in nodes.values() if node.op.startswith("Assign")]
    used = {edge.split(":")[0] for node in nodes.values() for edge in node.input}
    assert writes
    return [
        read.name
        for write in writes
        for read in nodes.values()
        if read.op == "ReadVariableOp" and read.name in used and read.input[0] == write.input[0]
        if read.name not in earlier[write.name] and write.name not in earlier[read.name]
    ]


def mean_output(y_true, y_pred):
    """A critic's loss. Its gradient does not wait for the forward pass."""
    return ops.mean(y_pred, axis=-1)


def assert_ordered(model, x):
    y = model(x).numpy()
    for loss in ("mse", mean_output):
        model.compile("sgd", loss, jit_compile=False)
        assert unordered_reads(model.train_step, (x, y)) == []


class RawRule(layers.Dense):
    def call(self, inputs):
        import tensorflow as tf

        kernel = self.kernel.value

        @tf.custom_gradient
        def project(x):
            def grad(upstream, variables):
                return upstream @ tf.transpose(kernel), [tf.transpose(x) @ upstream]

            return x @ kernel, grad

        return project(inputs)


def test_the_race_is_there_without_kgrad():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4), RawRule(2, use_bias=False)])
    model.compile("sgd", "mse", jit_compile=False)
    reads = unordered_reads(model.train_step, (normal(5, 3), normal(5, 2)))
    assert reads, "TensorFlow now keeps the order itself, so `_once_computed` can go."


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_layer(name):
    assert_ordered(built(CASES[name])[0], X)


@last_bias_untrained
@pytest.mark.parametrize("dense", [layers.Dense, kgrad.Linear])
@pytest.mark.parametrize("name", ["gradient", "laplacian"])
def test_derivatives(dense, name):
    x = keras.Input((3,))
    model = keras.Model(x, kgrad.Derivatives(mlp(dense=dense), name)(x)[name])
    assert_ordered(model, normal(4, 3))


class Slope(kgrad.GradientRegularizer):
    def per_example(self, context):
        return ops.sum(context.gradient(), axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("dense", [layers.Dense, kgrad.Linear])
@pytest.mark.parametrize("penalty", [kgrad.CrossLipschitz, Slope])
def test_penalties_on_a_second_pass(dense, penalty):
    stack = [dense(2, "relu"), layers.BatchNormalization(), dense(4, "relu"), dense(2)]
    net = keras.Sequential([keras.Input((3,)), *stack])
    assert_ordered(kgrad.Regularized(net, penalty(0.1)), normal(4, 3))


@pytest.mark.parametrize(
    "name", ["several updates", "several parts", "SharpnessAware", "MultiTask"]
)
def test_trainers(name):
    x, y = normal(4, 3), normal(4, 2)
    if name == "several updates":
        model, data = gan(), x
        model.compile({"critic": "adam", "generator": "sgd"}, jit_compile=False)
    elif name == "several parts":

        def step(self, x):
            losses = self.update(lambda: [ops.mean(self.b(self.a(x)))] * 2, ["a", "b"])
            return {"loss": losses[0]}

        model, data = Stepping(step, a=mlp(3, 3), b=mlp()), x
        model.compile({"a": "sgd", "b": "sgd"}, jit_compile=False)
    else:
        model, data = getattr(kgrad, name)(mlp()), (x, y)
        model.compile("sgd", mean_output, jit_compile=False)
    model.train_on_batch(*tree.flatten(data))
    assert unordered_reads(model.train_step, data) == []
