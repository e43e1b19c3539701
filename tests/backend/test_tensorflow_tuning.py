"""What kgrad does for speed on TensorFlow is chosen where it should be, and changes no result."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="The others have no such choice")


@pytest.fixture
def choices(monkeypatch, compiled_at_once):
    """Whether XLA was chosen for each program, with no program too small for it."""
    from kgrad._backend.tensorflow import xla

    made, choose = [], xla.suits_xla
    monkeypatch.setattr(xla, "MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(xla, "MULTIPLICATIONS_PER_OP", 0)
    monkeypatch.setattr(xla, "suits_xla", lambda graph: made.append(choose(graph)) or made[-1])
    return made


def transformer():
    ids = keras.Input((3,), dtype="int32")
    x = layers.Embedding(5, 4, "he_normal", mask_zero=True, name="embed")(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(ids, layers.Dense(2, "softmax")(layers.Dense(3, "gelu")(x[:, 0])))


IDS = np.array([[1, 2, 0], [4, 4, 3]], "int32")


def test_attention_goes_to_xla_but_not_its_hessian(choices):
    model = transformer()
    found = kgrad.gradient(model, IDS, wrt="embed")
    close(found, kgrad.gradient(model, IDS, wrt="embed", jit_compile=False))
    kgrad.hessian(model, IDS, wrt="embed", target=0)
    assert choices == [True, False]


def test_an_id_or_a_label_out_of_range_is_not_clamped(choices):
    import tensorflow as tf

    model, options = transformer(), {"wrt": "embed", "loss": "sparse_categorical_crossentropy"}
    kgrad.loss_gradient(model, IDS, [0, 1], **options)
    assert choices == [True]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        kgrad.loss_gradient(model, IDS + 1, [0, 1], **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="label"):
        kgrad.loss_gradient(model, IDS, [0, 2], **options)


@ignoring("The rows of a batch affect each other")
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(3, 2),
        lambda: layers.GRU(3),
        lambda: layers.Dense(3, dtype="mixed_float16"),
        lambda: layers.Lambda(
            lambda x: x + ops.sum(ops.arange(ops.ceil(ops.max(x)))), output_shape=(4, 2)
        ),
    ],
)
def test_what_xla_does_worse_stays_a_graph(choices, make):
    model = keras.Sequential(
        [keras.Input((4, 2)), make(), layers.Flatten(), layers.Dense(1, "tanh")]
    )
    kgrad.gradient(model, normal(2, 4, 2))
    assert not any(choices)


@pytest.mark.parametrize("inner", [lambda z: ops.sum(z * z, -1), lambda z: ops.relu(z[..., 0])])
def test_the_route_does_not_change_a_root_of_zero(choices, inner):
    lengths = layers.Lambda(lambda z: ops.relu(ops.sqrt(inner(z)) - 0.1))
    model = keras.Sequential([keras.Input((2, 3)), lengths, layers.Dense(1)])
    x = np.array([[[1, 2, 2], [0, 0, 0]]], "float32")
    close(kgrad.gradient(model, x), native_gradient(model, x))
    assert choices == [True]


def test_xla_waits_until_the_runs_have_repaid_it(choices, monkeypatch):
    import tensorflow as tf

    from kgrad._backend.tensorflow import xla

    compilers, function = [], tf.function
    monkeypatch.setattr(xla, "_products", lambda operations: len(operations))
    monkeypatch.setattr(xla, "MULTIPLICATIONS_PER_OP", 2)
    monkeypatch.setattr(
        tf, "function", lambda f, **o: compilers.append(o.get("jit_compile")) or function(f, **o)
    )
    model, x, counts = (
        keras.Sequential([keras.Input((3,)), layers.Dense(2, "tanh")]),
        normal(2, 3),
        [],
    )
    for _ in range(4):
        close(kgrad.gradient(model, x), native_gradient(model, x))
        counts.append(compilers.count(True))
    assert counts == [0, 0, 1, 1]


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_a_query_multiplies_all_sequences_by_a_kernel_at_once(monkeypatch, jit_compile):
    from tensorflow.python.ops import gen_math_ops

    x = keras.Input((4, 6))
    model = keras.Model(x, layers.EinsumDense("abc,cde->abde", (4, 2, 5), "tanh")(x))
    data, upstream = normal(3, 4, 6), normal(3, 4, 2, 5)
    expected = native_gradient(model, data, upstream)
    kgrad.gradient(model, data[:2], upstream=upstream[:2])  # This examines the model as it is.
    monkeypatch.setattr(gen_math_ops, "batch_mat_mul_v2", None)
    close(kgrad.gradient(model, data, upstream=upstream, jit_compile=jit_compile), expected)
