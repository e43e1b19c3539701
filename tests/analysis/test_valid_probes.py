"""A probe gives labels and ids only values of the data, and copies no large frozen weight."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._analysis.draws import draws
from kgrad._backend import native
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, mlp
from tests.helpers.runtime import BACKEND

on_torch = pytest.mark.skipif(BACKEND != "torch", reason="Only there can code read each value")


@on_torch
@pytest.mark.parametrize("labels", [(0.0, 1.0), (0.1, 0.9), (1.0, 1.0)])
def test_a_loss_of_one_s_own_gets_the_labels_of_the_data(labels):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, "sigmoid")])
    y, seen = np.resize(np.float32(labels), (8, 1)), set()

    def loss(y_true, y_pred):
        if not y_true.is_meta:
            seen.update(native.values_of(y_true).ravel())
        return 2 * keras.losses.binary_crossentropy(y_true, y_pred)

    kgrad.curvature(model, normal(8, 3), y, loss=loss)
    assert seen == ({0, 1} if labels[0] == 1 else set(y.ravel()))


class Table(keras.Layer):
    """The first column is looked up after `to_id`, and scales the second."""

    def __init__(self, to_id):
        super().__init__()
        self.table, self.to_id = layers.Embedding(3, 1), to_id

    def call(self, x):
        return self.table(ops.cast(self.to_id(x[:, 0]), "int32")) * x[:, 1:]


@pytest.mark.parametrize(
    ("column", "to_id"),
    [([2020, 2021, 2022, 2022], lambda year: year - 2020), ([0.1, 0.4, 0.7, 0.8], lambda u: 3 * u)],
    ids=["years", "buckets"],
)
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.filterwarnings("ignore:.*hold whole numbers")
def test_a_column_of_floats_that_is_looked_up(column, to_id, rows):
    """On torch, `conftest.py` also fails this if a kernel rejects an id."""
    model = keras.Sequential([keras.Input((2,)), Table(to_id)])
    x = np.float32([column, [0.5, 2.5, -1.5, 0.3]]).T[:rows]
    close(
        kgrad.gradient(model, x)[:, 1], model.get_weights()[0][:rows, 0].take([0, 1, 2, 2][:rows])
    )


def test_ids_keep_to_their_own_columns():
    ids = np.array([[100, 1], [101, 0], [102, 1], [100, 0]])
    for x in (ids, ids.astype("float32")):
        for draw in draws([], x):
            assert {*map(tuple, draw.x), *map(tuple, draw.changed)} <= set(map(tuple, x))
            assert (draw.x != draw.changed).any()


@on_torch
def test_the_suite_sees_a_kernel_that_rejects_a_value():
    from tests.helpers.kernels import RejectedValues

    table, found = ops.ones((3, 1)), []
    if table.device.type != "cpu":
        pytest.skip("This would end the use of the device.")
    with pytest.raises(IndexError), RejectedValues(found):
        ops.take(table, ops.array([5]), axis=0)
    assert len(found) == 1
    with pytest.raises(IndexError, match="out of range"), RejectedValues(found), native.screening():
        ops.take(table, ops.array([5]), axis=0)
    assert len(found) == 1


def test_a_large_frozen_weight_keeps_its_values_unless_it_hides_what_is_behind_it():
    net = mlp(3, 2)
    wide, shut = (layers.Dense(300, None, False, kind) for kind in ("he_normal", "zeros"))
    for layer in (wide, shut):
        layer.build((None, 300))
        layer.trainable = False
    drawn = next(draws([*net.weights, wide.kernel, shut.kernel], normal(4, 3))).weights
    assert [id(variable) for variable, _ in drawn] == list(map(id, [*net.weights, shut.kernel]))
    with pytest.raises(ValueError, match="affect each other"):
        model = Subclassed(shut, lambda y: ops.mean(y, 0) + y)
        model(normal(4, 300))
        kgrad.weight_gradients(model, normal(4, 300), weights=[shut.kernel])
