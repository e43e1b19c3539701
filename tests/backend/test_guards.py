"""The guards for accelerators are engaged and restored. None of this needs one."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._backend import native
from kgrad._core.passes import running
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Applied, Subclassed
from tests.helpers.runtime import BACKEND, run_python

X = normal(2, 3, 2)


def spied_on(read):
    """A model with recurrent and attention layers, and what `read(model)` gave while it ran."""
    seen, inputs = [], keras.Input((3, 2))
    hidden = layers.LSTM(2, return_sequences=True, name="lstm")(inputs)
    hidden = layers.MultiHeadAttention(1, 2, name="attention")(hidden, hidden)
    model = keras.Model(inputs, Applied(lambda x: x * 1, name="spy")(hidden))

    def spy(x):
        if not running.probing:
            seen.append(read(model))
        return x * 1

    model.get_layer("spy").function = spy
    return model, seen


def fused(model):
    return model.get_layer("lstm").use_cudnn, model.get_layer("attention")._flash_attention


def step_of(wrap):
    def step(model, x):
        trainer = wrap(model)
        trainer.compile("sgd", "mse", run_eagerly=True)
        trainer.train_on_batch(x, x)

    return step


def inside_a_query(model, x):
    outer = Subclassed(layers.Identity(), lambda v: kgrad.ops.gradient(lambda u: model(u), v))
    outer.inner = model
    kgrad.gradient(outer, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ask",
    [
        kgrad.jacobian,
        lambda model, x: kgrad.hvp(model, x, x),
        kgrad.ops.gradient,
        kgrad.GradientPenalty(1.0),
        lambda model, x: kgrad.Derivatives(model)(x),
        inside_a_query,
        step_of(kgrad.MultiTask),
        step_of(lambda net: kgrad.SharpnessAware(kgrad.Regularized(net, kgrad.GradientPenalty(1)))),
    ],
)
def test_fused_kernels_are_off_in_a_pass_that_they_cannot_serve(ask):
    model, seen = spied_on(fused)
    before = fused(model)
    ask(model, X)
    assert seen[-1] == (False, False) != before == fused(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ask",
    [
        kgrad.gradient,
        lambda model, x: kgrad.loss_gradient(model, x, x, loss="mse"),
        lambda model, x: kgrad.smoothgrad(model, x, target=0),
        step_of(kgrad.ModelTrainer),
        step_of(kgrad.SharpnessAware),
    ],
)
def test_a_first_derivative_keeps_the_fused_kernels(ask):
    model, seen = spied_on(fused)
    ask(model, X)
    assert seen[-1] == fused(model) == ("auto", None)


def allows_tf32():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.config.experimental.tensor_float_32_execution_enabled()
    if BACKEND == "jax":
        import jax

        return jax.config.jax_default_matmul_precision != "highest"
    import torch

    kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    return any(kind.fp32_precision != "ieee" for kind in kinds)


def test_the_checker_runs_at_full_precision():
    seen = []
    kgrad.check_gradients(lambda x: seen.append(allows_tf32()) or x * x, X)
    assert seen and not any(seen) and allows_tf32()


def test_a_probe_runs_at_full_precision_and_the_query_does_not():
    seen = []

    def spy(x):
        seen.append((any(trace.checking for trace in running.traces), allows_tf32()))
        return x * x

    kgrad.gradient(keras.Sequential([keras.Input((3, 2)), Applied(spy)]), X)
    assert set(seen) == {(True, False), (False, True)}


@pytest.mark.parametrize("method", ["lbfgs", "levenberg_marquardt"])
def test_minimize_runs_at_full_precision(method):
    seen, model = [], keras.Sequential([keras.Input((3, 2)), layers.Dense(1)])
    model.compile(loss="mse")
    spy = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(allows_tf32()))
    kgrad.minimize(model, X, X[..., :1], method=method, callbacks=[spy], verbose=0)
    assert seen and not any(seen) and allows_tf32()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="The files are written from TensorFlow")
def test_an_export_is_checked_at_full_precision(tmp_path, monkeypatch):
    from kgrad._export.agreement import Comparison

    seen = []
    monkeypatch.setattr(Comparison, "disagreement", lambda *_: seen.append(allows_tf32()))
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    kgrad.export(model, tmp_path / "m.onnx", format="onnx", verbose=False)
    assert seen == [False] and allows_tf32()


on_torch = pytest.mark.skipif(
    BACKEND != "torch", reason="The others have no generator of their own"
)


def fused_dropout(x):
    """A GPU's dropout is this op, which takes no generator."""
    import torch

    return torch.native_dropout(x, 0.5, True)[0]


@on_torch
def test_a_fused_draw_is_replayed():
    ones, replay = ops.ones(50), native.freeze_randomness()
    first, before = [fused_dropout(ones), keras.random.dropout(ones, 0.5)], native.random_state()
    with replay():
        close([fused_dropout(ones), keras.random.dropout(ones, 0.5)], first)
    assert native.random_state() == before


@on_torch
def test_a_query_never_sets_a_shared_generator(monkeypatch):
    """Another thread's `fit` may be drawing from it."""
    import torch

    monkeypatch.setattr(torch, "set_rng_state", None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", None)
    model, before = Subclassed(layers.Identity(), fused_dropout), native.random_state()
    assert set(kgrad.gradient(model, np.ones((4, 50))).ravel()) == {0, 2}
    assert native.random_state() == before


MOVED = """
import tensorflow as tf
from tensorflow.python.ops.parallel_for import control_flow_ops

del control_flow_ops._pfor_impl, tf.__internal__.get_enclosing_xla_context
import keras, kgrad

model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
print(kgrad.gradient(model, [[1.0, 2.0]]).tolist())
try:
    kgrad.jacobian(model, [[1.0, 2.0]])
except NotImplementedError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow's private names are used")
def test_a_moved_private_name_breaks_only_what_needs_it():
    printed = run_python(MOVED)
    assert "[[2.0, 4.0]]" in printed and "get_enclosing_xla_context" in printed


RENAMED = """
import keras

del keras.Layer._get_own_losses
import kgrad


def gradient(**options):
    dense = keras.layers.Dense(1, kernel_initializer="ones", **options)
    return kgrad.gradient(keras.Sequential([keras.Input((2,)), dense]), [[1.0, 2.0]]).tolist()


print(gradient())
try:
    gradient(activity_regularizer="l2")
except NotImplementedError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_rename_in_keras_breaks_only_what_needs_it():
    printed = run_python(RENAMED)
    assert "[[1.0, 1.0]]" in printed and "keras.Layer._get_own_losses" in printed
