"""The table of stock layers, ops and losses, against an experiment: a row alone gives the same."""

import functools
import inspect
import itertools
import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._analysis.graph import read_outputs
from kgrad._analysis.verdicts import Rows
from kgrad._structure import stock
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled_on_jax, native_gradient
from tests.helpers.data import normal

# Every axis has as many entries as there are rows, so that no mix-up of axes can raise an error.
N = 4
ARGUMENTS = {
    r"Conv.*|SeparableConv.*": (2, 2),
    r"DepthwiseConv.*|.*Pooling\dD|Dense|GRU|LSTM|SimpleRNN|RepeatVector": (2,),
    r"Global.*": (),
    r".*Dropout.*|GaussianNoise|Rescaling": (0.5,),
    "Activation": ("softmax",),
    "CenterCrop|Resizing|MultiHeadAttention": (2, 3),
    "Cropping1D|GroupNormalization|Dot": (1,),
    "EinsumDense": ("abc,cd->abd", (N, 2)),
    "Embedding": (5, 2),
    "GroupedQueryAttention": (2, 2, 1),
    "Permute": ((2, 1),),
    "Reshape": ((N * N,),),
}
MERGES = "Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|Attention|AdditiveAttention"


def through_layer(name, inputs):
    """`inputs[k]` has k + 2 axes."""
    x = inputs[int(name[-2]) if re.search(r"\dD$", name) else 1]
    x = inputs[int(digit[1])] if (digit := re.search(r"(\d)DTranspose", name)) else x
    x = inputs[int(name[-2]) + 1] if name.startswith("ConvLSTM") else x
    x = {"RepeatVector": inputs[0], "CenterCrop": inputs[2], "Resizing": inputs[2]}.get(name, x)
    return variant(name, {}, x)


def through_op(name, x, axis=-2):
    if name == "ReLU":
        return keras.activations.relu(x)
    spellings = {"Logsumexp": "logsumexp", "Log1p": "log1p"}
    op = getattr(ops, spellings.get(name) or re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower())
    special = {
        "Cast": lambda: op(x, "int32"),
        "Clip": lambda: op(x, 1.0, 2.0),
        "Where": lambda: op(x > 1, x, -x),
        "Concatenate": lambda: op([x, -x], axis=axis),
        "Stack": lambda: op([x, -x], axis=axis),
        "Repeat": lambda: op(x, 2, axis=axis),
        "Roll": lambda: op(x, 1, axis=axis),
        "Split": lambda: op(x, 2, axis=axis)[1],
        "Squeeze": lambda: op(ops.sum(x, axis, keepdims=True), axis=axis),
        "Unstack": lambda: op(x, axis=axis)[2],
    }
    if name in special:
        return special[name]()
    if name in stock.AXIS_OPS:
        return op(x, axis=axis)
    is_binary = re.search(
        "Add|Arctan2|Divide|Equal|Greater|Less|And|Or|imum|Multiply|Power|Subt", name
    )
    return op(x, ops.sin(x)) if is_binary else op(x)


def assert_read_and_independent(inputs, outputs):
    model = keras.Model(inputs, list(outputs.values()))
    model.set_weights([np.abs(normal(*weight.shape)) / 2 for weight in model.weights])
    read = {name: each.rows.value for name, each in zip(outputs, read_outputs(model))}
    assert [name for name, rows in read.items() if rows is not Rows.INDEPENDENT] == []
    x = [np.abs(normal(N, *each.shape[1:])) for each in inputs]
    run = compiled_on_jax(lambda x: model(x, training=False))
    whole, alone = to_numpy([run(x), run([each[2:3] for each in x])])
    for name, among_others, by_itself in zip(outputs, whole, alone):
        np.testing.assert_allclose(
            among_others[2:3] * 1.0, by_itself * 1.0, 1e-4, 1e-5, err_msg=name
        )


def test_every_layer_in_the_table():
    inputs = [keras.Input((N,) * rank) for rank in range(1, 6)]
    outputs = {name: through_layer(name, inputs) for name in sorted(stock.LAYERS)}
    assert_read_and_independent(inputs, outputs)


AXES = [{"axis": axis} for axis in (0, 1, -1, -2, (0, 1), (1, 2), None)]
#: By the names of layers, the options that change their mathematics.
OPTIONS = {
    ".*Normalization|Softmax|Concatenate": AXES,
    "Dot": [{"axes": axes, "normalize": True} for axes in (0, -1, -2, (0, 1), (2, 1))],
    "Attention": [{"score_mode": "concat", "use_scale": True}],
    "MultiHeadAttention": [{"attention_axes": axes} for axes in ((0,), (1,), (-2,), (-3,), (1, 2))],
    "Dense|Conv1D|SimpleRNN": [{"activation": name} for name in ("softmax", "glu", "sparsemax")],
    "Activation": [{"activation": name} for name in ("log_softmax", "glu", "sparsemax")],
    r"(Conv|Cropping|.*Pooling|UpSampling|ZeroPadding)[12]D|CenterCrop|Resizing|Flatten": [
        {"data_format": "channels_first"}
    ],
    "Global.*1D": [{"keepdims": True}],
    "GRU|LSTM|SimpleRNN": [{"go_backwards": True, "return_sequences": True, "unroll": True}],
    "PReLU": [{"shared_axes": [1]}],
    "Rescaling": [{"scale": normal(N, *[1] * more)} for more in range(3)],
    "Normalization": [
        {"axis": axis, "mean": normal(N), "variance": 1 + normal(N) ** 2} for axis in (0, -1, -2)
    ],
    "Reshape": [{"target_shape": (-1,)}],
    "EinsumDense": [
        {"equation": each, "output_shape": (N,)}
        for each in ("ab,bc->ac", "ab,bc->ca", "ab,ac->ac", "...b,bc->...c", "a...,ac->c...")
    ],
}


def variant(name, options, x):
    given = [value for pattern, value in ARGUMENTS.items() if re.fullmatch(pattern, name)]
    kind = layers.GroupQueryAttention if name == "GroupedQueryAttention" else getattr(layers, name)
    if name in ("Bidirectional", "TimeDistributed"):
        given = [(layers.SimpleRNN(2) if name == "Bidirectional" else layers.Softmax(),)]
    defaults = (
        dict(zip(inspect.signature(kind.__init__).parameters, (None, *given[-1]))) if given else {}
    )
    layer = kind(**{k: v for k, v in (defaults | options).items() if k != "self"})
    if re.fullmatch(MERGES, name):
        return layer([x, ops.sin(x)])
    return layer(x, x) if "Attention" in name else layer(x)


def first_row_twice(make, rank):
    """The first row's result beside two sets of other rows, if the table lists it as its own."""
    inputs, x = keras.Input((N,) * (rank - 1)), np.abs(normal(2, *(N,) * rank))
    x[1, 0] = x[0, 0]
    try:
        model = keras.Model(inputs, make(inputs))
    except Exception:  # Keras does not accept this rank.
        return None
    if read_outputs(model)[0].rows.value is not Rows.INDEPENDENT:
        return None
    model.set_weights([np.abs(normal(*weight.shape)) / 2 for weight in model.weights])
    # In another batch the row stands elsewhere, so a result that goes by position shows too.
    run = compiled_on_jax(lambda a, b: (model(a)[0] * 1.0, model(b)[-1] * 1.0))
    try:
        return to_numpy(run(x[0], x[1, ::-1].copy()))
    except Exception:  # Nor does it, though it says so only now.
        return None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_every_rank_and_option_of_a_layer():
    found = {}
    for name, rank in itertools.product(sorted(stock.LAYERS), range(1, 6)):
        own = [each for key, some in OPTIONS.items() if re.fullmatch(key, name) for each in some]
        # Above four axes, only the layers that need so many are tried.
        for options in [{}, *own] if rank < 5 else [{}] * bool(re.search("3D|LSTM2D", name)):
            pair = first_row_twice(functools.partial(variant, name, options), rank)
            found[f"{name} {rank} {options}"] = pair
    ran = {label: pair for label, pair in found.items() if pair is not None}
    assert len(ran) > 200
    assert [k for k, pair in ran.items() if not np.allclose(*pair, 1e-4, 1e-5, True)] == []


@pytest.mark.slow
def test_every_rank_and_axis_of_an_op():
    found = {}
    for name, rank, options in itertools.product(sorted(stock.AXIS_OPS), (1, 2, 3), AXES):
        make = functools.partial(through_op, name, **options)
        found[f"{name} {rank} {options}"] = first_row_twice(make, rank)
    ran = {label: pair for label, pair in found.items() if pair is not None}
    assert len(ran) > 100
    assert [k for k, pair in ran.items() if not np.allclose(*pair, 1e-4, 1e-5, True)] == []


@pytest.mark.slow
@pytest.mark.usefixtures("compiled_at_once")
def test_every_layer_in_a_compiled_gradient_after_its_weights_and_data_have_changed():
    inputs = [keras.Input((N,) * rank) for rank in range(1, 6)]
    # A model with a loop has no tiers of compiling, and ids have no gradient.
    left_out = r"Embedding|GRU|.*LSTM.*|SimpleRNN|Bidirectional|TimeDistributed"
    names = [name for name in sorted(stock.LAYERS) if not re.fullmatch(left_out, name)]
    outputs = [ops.sin(through_layer(name, inputs)) for name in names]
    used = inputs[:4]
    model = keras.Model(used, sum(ops.sum(y, axis=list(range(1, y.ndim))) for y in outputs))
    for seed in range(2):
        model.set_weights([np.abs(normal(*w.shape, seed=seed)) / 2 for w in model.weights])
        x = [normal(2, *each.shape[1:], seed=seed) for each in used]
        result = kgrad.gradient(model, x)
    close(result, compiled_on_jax(lambda x: native_gradient(model, x))(x), atol=1e-4)


def test_every_op_in_the_table():
    x, constant = keras.Input((N, N)), normal(N, N)
    names = sorted(stock.ELEMENTWISE_OPS | stock.AXIS_OPS)
    outputs = {name: through_op(name, x) for name in names} | {
        "constant": x * constant,
        "kernel": ops.matmul(x, constant),
        "product": ops.matmul(x, x),
        "slice": x[:, 1:, None],
        "last": x[..., 0],
        "reshape": ops.reshape(x, (-1, N * N)),
        "transpose": ops.transpose(x, (0, 2, 1)),
    }
    assert_read_and_independent([x], outputs)


def test_every_loss_in_the_table():
    y, p = np.random.default_rng(0).uniform(0.1, 0.9, (2, N, N)).astype("float32")
    losses = {name: getattr(keras.losses, name)(reduction=None) for name in sorted(stock.LOSSES)}
    assert all(map(stock.loss_keeps_rows, [*losses.values(), "mse", "kld"]))

    @compiled_on_jax
    def run(y, p):
        return {n: loss(y[:, 0] > 0.5 if "Sparse" in n else y, p) for n, loss in losses.items()}

    close(run(y[2:3], p[2:3]), {name: each[2:3] for name, each in run(y, p).items()})


@pytest.mark.parametrize(
    "loss", [keras.losses.CosineSimilarity(axis=0), keras.losses.Circle(), "dice", lambda y, p: p]
)
def test_other_losses_are_not_assumed_to_keep_rows(loss):
    assert not stock.loss_keeps_rows(loss)


MIXING = {
    "mean": lambda x: x - ops.mean(x, axis=0),
    "everything": lambda x: x * ops.sum(x),
    "negative axis": lambda x: ops.cumsum(x, axis=-2),
    "softmax": lambda x: layers.Softmax(axis=0)(x),
    "normalisation": lambda x: layers.LayerNormalization(axis=0)(x),
    "held in training": lambda x: layers.BatchNormalization()(x, training=True),
}
UNREAD = {
    "stateful": lambda x: layers.SimpleRNN(2, stateful=True)(x[..., None]),
    "noise": lambda x: layers.Dropout(0.5)(x, training=True),
    "activation": lambda x: layers.Dense(2, lambda z: z - ops.mean(z))(x),
    "subclass": lambda x: type("Dense", (layers.Dense,), {})(2)(x),
    "rank one": lambda x: layers.Activation("softmax")(x[:, 0]),
    "lower rank": lambda x: x + x[:, 0],
    "constant with rows": lambda x: x * normal(N, N),
    "from the left": lambda x: ops.matmul(normal(N, N), x),
    "gram": lambda x: ops.matmul(x, ops.transpose(x)),
    "einsum": lambda x: layers.EinsumDense("ab,ac->bc", 2)(x),
    "reversed": lambda x: x[::-1, :],
    "flipped": lambda x: ops.flip(x),
    "folded": lambda x: ops.reshape(x, (-1, 2)),
    "own function": lambda x: kgrad.StraightThrough(ops.round)(x),
}


@pytest.mark.parametrize("name", MIXING | UNREAD)
def test_settings_that_cross_the_rows(name):
    x = keras.Input((N,), batch_size=N)
    (reading,) = read_outputs(keras.Model(x, (MIXING | UNREAD)[name](x)))
    assert reading.rows.value is (Rows.COUPLED if name in MIXING else Rows.UNKNOWN)


def test_a_stock_model_and_loss_are_never_probed(monkeypatch):
    monkeypatch.setattr("kgrad._analysis.probes.Probe.run", None)
    ids = keras.Input((3,), dtype="int32")
    x = layers.Embedding(5, 2, mask_zero=True, name="embed")(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(1, 2)(x, x))
    head = keras.Sequential([kgrad.Linear(2, "softmax"), layers.Rescaling(100.0)])
    model, data = keras.Model(ids, head(x[:, 0])), np.array([[1, 2, 0], [3, 4, 4]])
    gradient = kgrad.gradient(model, data, wrt="embed")
    predicted = model.predict(data, verbose=0).argmax(1)
    close(gradient, kgrad.gradient(model, data, wrt="embed", target=predicted))
    norms = kgrad.weight_gradient_norms(model, data, np.eye(2)[predicted], loss="mse")
    assert gradient.any() and norms.all()
