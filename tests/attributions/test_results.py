"""Text models, baselines given as data, and how results are shown."""

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Applied, text_model
from tests.helpers.runtime import BACKEND

IDS = np.array([[3, 5, 1], [2, 2, 7]])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_a_model_of_tokens_is_explained_at_their_embedding():
    ids, embed = keras.Input((3,), dtype="int32"), layers.Embedding(9, 2, "he_normal")
    places = layers.Embedding(50, 2)(ops.cumsum(ops.ones_like(ids), axis=1))
    model = keras.Model(ids, ops.sum(embed(ids) + places, (1, 2)))
    table = embed.embeddings.numpy()
    close(kgrad.integrated_gradients(model, IDS).values, table[IDS])
    for start in (np.full(3, 4), np.full((2, 3), 4), 4):
        result = kgrad.integrated_gradients(model, IDS, baseline_input=start)
        close(result.scores, (table[IDS] - table[4]).sum(-1))
    assert result.tokens is None
    with pytest.warns(UserWarning, match="baseline_input"):
        close(kgrad.integrated_gradients(model, IDS, baseline=4).values, table[IDS] - 4)
    for keywords, message in (
        ({"baseline_input": {"ids": IDS}}, r"structure of `x`, <tensor \(2, 3\)>"),
        ({"baseline_input": IDS[:, :2]}, r"\(3,\) for one"),
        ({"baseline_input": IDS, "baseline": 0.0}, "not both"),
    ):
        with pytest.raises(ValueError, match=message):
            kgrad.integrated_gradients(model, IDS, **keywords)


def test_users_text_stays_text():
    names = ["<script>", "$x$", "$\\broken{$"]
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
    result = kgrad.integrated_gradients(model, pd.DataFrame(normal(2, 3), columns=names), target=2)
    assert "<script>" not in result._repr_html_() and "&lt;script&gt;" in result._repr_html_()
    for ax in (
        result.plot(class_names=names),
        kgrad.integrated_gradients(text_model(), IDS).plot(labels=names),
    ):
        ax.figure.canvas.draw()  # It would raise on the broken formula.
        assert {label.get_text() for label in ax.get_yticklabels()} == set(names)
    assert result.plot(class_names=names).get_title() == f"{names[2]} (class 2)"


def test_a_photograph_keeps_its_colours_and_one_pixel_does_not_set_the_scale():
    photo = np.random.default_rng(0).integers(1, 256, (1, 20, 30, 3), "uint8")
    gains = np.ones((20, 30, 3), "float32")
    gains[0, 0] = 1e4
    model = keras.Sequential(
        [keras.Input((20, 30, 3)), Applied(lambda x: ops.sum(ops.multiply(x, gains), (1, 2)))]
    )
    result = kgrad.integrated_gradients(model, photo, target=1)
    beside, drawn = result.plot().images
    close(np.asarray(beside.get_array()), photo[0] / 255)
    assert 200 < drawn.get_clim()[1] < 256 and drawn.axes.get_title() == "class 1"
    figures = plt.get_fignums()
    assert "data:image/png;base64," in result._repr_html_() and plt.get_fignums() == figures


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow has tensors of strings")
def test_a_model_with_its_own_vectorization():
    vectorize = layers.TextVectorization(vocabulary=["a", "fine", "film"], output_sequence_length=4)
    model = keras.Sequential([keras.Input((), dtype="string"), vectorize, *text_model().layers])
    result = kgrad.integrated_gradients(model, np.array(["a fine play"], object))
    assert result.tokens == [["a", "fine", "[UNK]", ""]]
    close(result.scores.sum(), model.predict(np.array(["a fine play"], object), verbose=0).item())


def test_a_grey_image_without_a_channel_axis_has_a_score_for_each_pixel():
    model = keras.Sequential(
        [
            keras.Input((5, 6, 1)),
            layers.Conv2D(1, 1, kernel_initializer="ones"),
            layers.GlobalAveragePooling2D(),
        ]
    )
    x = normal(2, 5, 6)
    close(kgrad.integrated_gradients(model, x).scores, x / 30)
