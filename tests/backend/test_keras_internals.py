"""Pins the undocumented Keras behaviour in `keras_internals.py` and `keras_scopes.py`.

The wrapping of `train_function` is pinned by `test_input_gradient.py`, and shared objects in saved
files by `test_derivatives_layer.py`.
"""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kgrad._backend import keras_internals as internals
from kgrad._backend import keras_scopes as scopes
from kgrad._backend.keras_scopes import Scope
from kgrad._core.masks import get_mask, with_mask
from tests.helpers.assertions import close


def test_scopes_nest_record_and_replay():
    outer, inner = keras.Variable(1.0), keras.Variable(2.0)
    with keras.StatelessScope([(outer, 10.0)]) as enclosing:
        with scopes.Scope([(inner, ops.cast(20.0, "float16"))]) as scope:
            assert keras.backend.standardize_dtype(inner.value.dtype) == "float16"
            outer.assign(outer + 1)
        assert list(scope.reads) == [id(inner), id(outer)]
        close(outer.value, 10)
        scope.replay()
        assert scopes.scoped_value(inner) == (True, None)
    close([enclosing.get_current_value(outer), outer.numpy()], [11, 1])
    assert scopes.scoped_value(inner) == (False, None)
    close(scopes.stored_value(inner), 2)


def test_a_replayed_loss_returns_to_its_layer():
    layer = layers.ActivityRegularization(l1=1.0)
    with scopes.Scope() as scope:
        layer(np.ones((1, 3)))
    assert not layer.losses
    scope.replay()
    close(layer.losses, [3])


def test_weights_sublayers_and_metrics():
    class Holder(keras.Layer):
        def __init__(self):
            super().__init__()
            self.parts = {
                "norm": layers.BatchNormalization(),
                "net": keras.Sequential([layers.ReLU()]),
            }

    holder = Holder()
    norm = holder.parts["norm"]
    norm.build((None, 2))
    norm.trainable = False
    assert internals.direct_sublayers(holder) == list(holder.parts.values())
    names = [[weight.name for weight in kind] for kind in internals.own_weights(norm)]
    assert names == [["gamma", "beta"], ["moving_mean", "moving_variance"]]

    model = holder.parts["net"]
    model.mine = keras.metrics.Mean()
    model.compile("sgd", "mse", metrics=["mae"])
    assert internals.own_metrics(model) == [model.mine]


@pytest.mark.parametrize("used", [False, True])
def test_the_terms_of_a_compiled_loss_add_up_to_what_keras_reports(used):
    x = keras.Input((1,))
    model = keras.Model(x, [layers.Rescaling(1, name="z")(x), layers.Rescaling(3, name="a")(x)])
    model.compile("sgd", ["mse", "mae"], loss_weights={"z": 0.5, "a": 2.0})
    ones, y = ops.ones((2, 1)), [ops.zeros((2, 1))] * 2
    if used:
        model.evaluate(ones, y, verbose=0)
    terms = internals.compiled_loss_terms(internals.compiled_loss(model), y, model(ones), None)
    total = sum(term.weight * term.loss(term.y_true, term.y_pred) for term in terms)
    close(total, model.evaluate(ones, y, verbose=0, return_dict=True)["loss"])


def test_a_new_thread_is_outside_every_scope():
    variable = keras.Variable(1.0)
    with keras.StatelessScope([(variable, 5.0)]):
        close(internals.outside_any_trace(lambda: variable.value), 1)


def test_masks_are_read_and_written():
    tensor, mask = ops.ones((1, 2, 1)), ops.convert_to_tensor([[True, False]])
    assert get_mask(tensor) is None
    assert get_mask(with_mask(tensor, mask)) is mask


def test_the_steps_of_a_graph():
    inputs, twice = keras.Input((2,)), keras.layers.Dense(2)
    middle = twice(inputs)
    model = keras.Model(inputs, twice(middle))
    steps = [step for step in internals.graph_steps(model) if step[0] is twice]
    found = {(id(reads), id(gives)) for _, (reads,), (gives,), *_ in steps}
    assert found == {(id(inputs), id(middle)), (id(middle), id(model.output))}


def test_the_graph_of_a_model_and_its_order():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dropout(0.5)])
    steps = internals.graph_steps(internals.graph_of(model))
    assert [step.operation for step in steps] == model.layers
    assert internals.graph_of(keras.Sequential([layers.Dense(2)])) is None


def test_a_scope_has_losses_of_its_own_until_it_is_replayed():
    layer = layers.ActivityRegularization(l1=1.0)
    layer(np.ones((1, 3)))
    with Scope() as scope:
        layer(np.ones((1, 1)))
        layer(np.ones((1, 2)))
        assert list(map(float, layer.losses)) == [2]
    assert list(map(float, layer.losses)) == [3]
    scope.replay()
    assert list(map(float, layer.losses)) == [2]


def test_the_regularizers_reach_the_losses_through_one_method():
    dense = layers.Dense(1, kernel_regularizer="l2")
    dense.build((None, 1))
    vars(dense)[internals.REGULARIZATION_LOSSES] = list
    assert dense.losses == []


def test_an_op_looks_up_its_implementation_at_each_call(monkeypatch):
    monkeypatch.setattr(internals.backend_ops("nn"), "celu", lambda x, *_, **__: "replaced")
    assert ops.celu(ops.ones(1)) == "replaced"
