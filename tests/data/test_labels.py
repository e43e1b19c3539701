"""Labelled data is matched by label."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import square, two_inputs

FRAME = pd.DataFrame({"age": [50.0, 60.0], "dose": [3.0, 4.0]}, index=["ann", "bo"])
SHARES = np.array([[10, 2], [20, 3]])


@pytest.mark.parametrize(
    "baseline",
    [
        pd.Series({"dose": 1, "age": 40}),
        {"dose": 1, "age": 40},
        pd.DataFrame({"note": ["x"], "dose": [1], "age": [40]}),
        pd.Series([40, 1]),
    ],
)
def test_a_baseline_by_column(baseline):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, None, False, "ones")])
    close(kgrad.integrated_gradients(model, FRAME, baseline=baseline).values, SHARES)


@pytest.mark.parametrize(
    "baseline", [pd.Series({"dose": 1, "age": 40}), (FRAME - SHARES).iloc[::-1, ::-1]]
)
def test_a_baseline_for_named_inputs(baseline):
    inputs = {name: keras.Input((1,), name=name) for name in FRAME}
    model = keras.Model(inputs, inputs["age"] + inputs["dose"])
    values = kgrad.integrated_gradients(model, FRAME, baseline=baseline).values
    close(values, {"age": SHARES[:, :1], "dose": SHARES[:, 1:]})


def test_rows_targets_and_later_batches():
    model = square(2)
    close(kgrad.jvp(model, FRAME, FRAME.iloc[::-1, ::-1]), 2 * FRAME.to_numpy() ** 2)
    target = pd.Series({"bo": 1, "ann": 0})
    close(kgrad.gradient(model, FRAME, target=target), np.diag([100, 8]))
    close(
        kgrad.gradient(model, iter([FRAME[:1], FRAME[1:][["dose", "age"]]])), 2 * FRAME.to_numpy()
    )
    with pytest.raises(ValueError, match=r"lacks \['dose'\]"):
        kgrad.jvp(model, FRAME, pd.Series({"age": 1, "mg": 2}))


def test_columns_by_name():
    model = keras.Sequential(
        [keras.Input((2,)), layers.Lambda(lambda x: x[:, :1] ** 2 - 3 * x[:, 1:] ** 2)]
    )
    x, names = FRAME.to_numpy(), {"feature_names": ["age", "dose"]}
    close(kgrad.laplacian(model, FRAME, columns=["dose"]), -6)
    close(kgrad.laplacian(model, x, columns=["age"], **names), 2)
    close(kgrad.ops.laplacian(model, FRAME, columns=["dose"]), -6)
    close(kgrad.Derivatives(model, "laplacian", columns=["dose"], **names)(x)["laplacian"], -6)
    violation = np.mean(np.square(6 * x[:, 1]))
    close(kgrad.Monotonic(1.0, increasing=["dose"], **names)(model, x), violation)
    regularized = kgrad.Regularized(model, kgrad.Monotonic(1.0, increasing=["dose"]))
    regularized.compile(loss="mse")
    close(regularized.evaluate(FRAME, x[:, 0], verbose=0, return_dict=True)["monotonic"], violation)
    with pytest.raises(ValueError, match=r"'mg'.*\['age', 'dose'\]"):
        kgrad.laplacian(model, FRAME, columns=["mg"])


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_one_value_for_each_channel(data_format):
    x, channels = normal(2, 3, 3, 3), np.array([1.0, 2, 3])
    pool = layers.GlobalAveragePooling2D(data_format=data_format)
    model = keras.Sequential([keras.Input((3, 3, 3)), pool])
    spread = channels if data_format == "channels_last" else channels[:, None, None]
    close(kgrad.jvp(model, x, channels), np.tile(channels, (2, 1)))
    result = kgrad.integrated_gradients(model, x, baseline=channels, target="sum")
    close(result.values, (x - spread) / 9)
    close(result.scores, result.values.sum(-1 if data_format == "channels_last" else 1))
    close(kgrad.ops.gradient(lambda v: v * 1, x, channels), np.broadcast_to(channels, x.shape))


def test_a_column_of_text_that_the_model_does_not_read_may_come_first():
    frame = pd.DataFrame({"name": ["ann", "bo"], "z": [1.0, 2.0], "a": [3.0, 4.0]})
    close(kgrad.gradient(two_inputs(), frame), {"z": np.full((2, 1), 3), "a": np.ones((2, 1))})
