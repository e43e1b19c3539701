"""`ChunkedHead` gives the weights and logs of the bare model's own `fit`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.devices import two_devices
from tests.helpers.runtime import BACKEND, MODES
from tests.helpers.trainers import QUIET, twins

CLASSES, RANDOM = 11, np.random.default_rng(0)
X, Y = RANDOM.integers(0, CLASSES, (2, 10, 5))
WEIGHTS = RANDOM.uniform(0, 2, (10, 5)).astype("float32") * (Y != 3)
Loss = keras.losses.SparseCategoricalCrossentropy


def network(head=lambda: layers.Dense(CLASSES), mask_zero=False):
    embedding = layers.Embedding(CLASSES, 4, "normal", mask_zero=mask_zero)
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l2")
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding, hidden, head()])


def with_lora():
    net = network()
    net.layers[-1].enable_lora(2)
    return net


def frozen_head():
    net = network()
    net.layers[-1].trainable = False
    return net


def reversible(**options):
    ids, table = keras.Input((5,), dtype="int32"), layers.ReversibleEmbedding(CLASSES, 4, **options)
    table.build(None)
    table.set_weights([np.sin(np.arange(44)).reshape(w.shape) for w in table.weights])
    return keras.Model(ids, table(layers.Dense(4, "tanh")(table(ids)), reverse=True))


@keras.saving.register_keras_serializable("tests")
class Own(keras.Model):
    def __init__(self, after=None, **kwargs):
        super().__init__(**kwargs)
        self.embedding, self.head = layers.Embedding(CLASSES, 4), layers.Dense(CLASSES)
        self.dropout, self.after = layers.Dropout(0.3, seed=1), after

    def build(self, input_shape):
        self.embedding.build(input_shape)
        self.head.build((*input_shape, 4))

    def call(self, ids, training=None):
        hidden = self.dropout(self.embedding(ids), training=training)
        self.add_loss(ops.mean(hidden**2))
        return self.after(self, self.head(hidden)) if self.after else self.head(hidden)


def own(after=None):
    model = Own(after)
    model.build((None, 5))
    return model


def outcome(model, data=(X, Y, WEIGHTS), loss=None, rows=3, **options):
    metrics = {"metrics": ["accuracy"], "weighted_metrics": ["sparse_categorical_accuracy"]}
    model.compile(keras.optimizers.SGD(0.3, 0.9), loss or Loss(True), **(metrics | options))
    x, y, weights = data
    history = model.fit(x, y, 4, 2, sample_weight=weights, validation_data=data, **QUIET).history
    logs = model.evaluate(x, y, rows, 0, weights, return_dict=True)
    return history, logs, model.get_weights()


def assert_as_bare(make, tolerance=1e-5, **options):
    bare, net = twins(make)
    found = outcome(kgrad.ChunkedHead(net, chunk_size=3), **options)
    expected = outcome(bare, **options)
    if BACKEND == "jax" and getattr(bare.layers[0], "mask_zero", False):
        # There Keras's own training step drops the mask before its metrics. Validation keeps it.
        for history in (found[0], expected[0]):
            for name in ("accuracy", "sparse_categorical_accuracy"):
                history.pop(name, None)
    close(found, expected, 10 * tolerance, tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(mode):
    assert_as_bare(lambda: network(mask_zero=True), **MODES[mode])


needs_reversible = pytest.mark.skipif(
    not hasattr(layers, "ReversibleEmbedding"), reason="This Keras lacks the layer"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: network(lambda: kgrad.Linear(CLASSES, use_bias=False)), id="Linear"),
        pytest.param(lambda: reversible(logit_soft_cap=0.7), id="tied", marks=needs_reversible),
        pytest.param(lambda: reversible(tie_weights=False), id="untied", marks=needs_reversible),
        *(with_lora, frozen_head, own),
    ],
)
def test_each_head(make):
    assert_as_bare(make)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"loss": Loss(True, ignore_class=-100), "data": (X, np.where(Y < 3, -100, Y), None)},
        {"loss": Loss(True, ignore_class=0, reduction="mean_with_sample_weight")},
        {"loss": Loss(True, ignore_class=1, reduction="sum"), "loss_weights": 0.05},
        {"data": (X, Y[..., None] * 1.0, WEIGHTS[:, :1]), "weighted_metrics": None},
    ],
    ids=["ignored", "by weight", "summed", "float labels"],
)
def test_each_loss(options):
    assert_as_bare(lambda: network(mask_zero=True), **options)


@pytest.mark.slow
def test_a_softmax_for_each_row_that_is_not_built():
    def make():
        head = layers.Dense(CLASSES, "softmax", kernel_initializer=keras.initializers.HeNormal(0))
        return keras.Sequential([head])

    data = X / 5.0, Y[:, 0], WEIGHTS[:, 0]
    assert_as_bare(make, data=data, loss="sparse_categorical_crossentropy")


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "error"), [("mixed_float16", 2e-3), ("mixed_bfloat16", 1e-2)])
def test_mixed_precision(policy, error):
    keras.config.set_dtype_policy(policy)

    def make():
        return keras.Sequential(
            [layers.Input((5,)), layers.Embedding(CLASSES, 4), layers.Dense(11)]
        )

    assert_as_bare(make, error, metrics=None, weighted_metrics=None)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="Keras shares its batches only among processes")
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_two_devices_take_the_step_of_one(reduction):
    def make():
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [layers.Input((5,)), layers.Embedding(CLASSES, 4), kgrad.Linear(11)]
        )

    data = X[:6], Y[:6], WEIGHTS[:6]
    options = {"loss": Loss(True, reduction=reduction), "loss_weights": 0.2, "rows": 2}
    expected = outcome(make(), data, **options)
    with two_devices():
        found = outcome(kgrad.ChunkedHead(make(), chunk_size=3), data, **options)
    close(found, expected)


def test_no_tensor_has_all_the_logits(monkeypatch):
    sizes, matmul = [], ops.matmul

    def watched(left, right):
        product = matmul(left, right)
        sizes.extend([np.prod(product.shape[:-1])] * (product.shape[-1] == CLASSES))
        return product

    model = kgrad.ChunkedHead(network(), chunk_size=5)
    model.compile("sgd", Loss(True), metrics=["accuracy"], run_eagerly=True)
    monkeypatch.setattr(ops, "matmul", watched)
    monkeypatch.setattr("keras.src.ops.matmul", watched)
    model.fit(X, Y, validation_data=(X, Y), callbacks=[kgrad.GradientMonitor()], **QUIET)
    assert max(sizes) == 5


@pytest.mark.slow
@pytest.mark.parametrize("make", [network, own])
def test_it_resumes_and_leaves_the_model_as_it_was(make, tmp_path):
    model = kgrad.ChunkedHead(net := make(), chunk_size=3)
    if make is own:
        net.dropout.rate = 0.0
    model.compile("adam", Loss(True, ignore_class=2), metrics=["accuracy"])
    model.fit(X, Y, **QUIET)
    model.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    if make is own:
        loaded.model.dropout.rate = 0.0
    assert loaded.chunk_size == 3
    close(*([each.fit(X, Y, **QUIET).history, each.get_weights()] for each in (loaded, model)))
    close(model.predict(X, verbose=0), net(X))
    assert net(X).shape == (10, 5, CLASSES)


def test_a_model_that_has_changed_is_read_again():
    bare, net = twins(network)
    model = kgrad.ChunkedHead(net)
    for trainer, inner in ((model, net), (bare, bare)):
        trainer.compile("sgd", Loss(True))
        trainer.fit(X, Y, **QUIET)
        inner.add(layers.Dense(CLASSES, kernel_initializer=keras.initializers.HeNormal(0)))
        trainer.compile("sgd", Loss(True))
        trainer.fit(X, Y, **QUIET)
    close(net.get_weights(), bare.get_weights())


def quantised():
    net = network()
    net.layers[-1].quantize("int8")
    return net


def with_z_loss(model, logits):
    model.add_loss(ops.mean(ops.logsumexp(logits, -1) ** 2))
    return logits


MISTAKES = {
    "a top-k metric": (network, {"metrics": ["sparse_top_k_categorical_accuracy"]}, "top_k"),
    "one's own metric": (network, {"weighted_metrics": [lambda y, p: p]}, "your own"),
    "another loss": (network, {"loss": "mse"}, "loss='mse'"),
    "no loss": (network, {"loss": None}, "loss=None"),
    "probabilities": (network, {"loss": Loss()}, "must be 'softmax'"),
    "an activation": (lambda: network(lambda: layers.Dense(CLASSES, "tanh")), {}, "be 'linear'"),
    "another head": (lambda: network(lambda: layers.Conv1D(CLASSES, 1)), {}, "a Conv1D"),
    "a temperature": (lambda: own(lambda _, logits: logits / 2), {}, "ends in 'own.*a Own"),
    "a loss of the logits": (lambda: own(with_z_loss), {}, "adds a loss after"),
    "a regularizer": (
        lambda: network(lambda: layers.Dense(CLASSES, activity_regularizer="l2")),
        {},
        "adds a loss after",
    ),
    "quantisation": (quantised, {}, "quantised head"),
    "a penalty": (lambda: kgrad.Regularized(network(), [kgrad.JacobianNorm(1.0)]), {}, "penalty"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_needs_all_the_logits_is_refused(name):
    make, options, message = MISTAKES[name]
    before = (net := make()).get_weights()
    with pytest.raises(ValueError, match=message):
        model = kgrad.ChunkedHead(net)
        model.compile("sgd", **{"loss": Loss(True), **options})
        model.fit(X, Y, **QUIET)
    close(net.get_weights(), before, 0, 0)


def test_a_label_out_of_range_spoils_no_weight():
    model, labels = kgrad.ChunkedHead(network()), np.where(Y == 3, CLASSES, Y)
    model.compile("sgd", Loss(True), run_eagerly=True)
    before = model.get_weights()
    with pytest.raises(ValueError, match="from 0 to 10"):
        model.fit(X, labels, **QUIET)
    close(model.get_weights(), before, 0, 0)
    assert np.isfinite(model.fit(X, labels, sample_weight=WEIGHTS, **QUIET).history["loss"][0])
    if BACKEND != "torch":
        model.compile("sgd", Loss(True))
        assert np.isnan(model.fit(X, labels, **QUIET).history["loss"][0])
        assert all(np.isfinite(weight).all() for weight in model.get_weights())
