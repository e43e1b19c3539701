"""Grad-CAM on models that are no plain convolutional classifiers."""

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal

IMAGES = normal(2, 4, 6, 3)


def coarse_map(features, rest):
    """The definition, from native autodiff."""
    gradient = to_numpy(native_gradient(lambda f: rest(f)[..., 1], features))
    weights = gradient.mean(tuple(range(1, gradient.ndim - 1)), keepdims=True)
    return np.maximum((weights * to_numpy(features)).sum(-1), 0)


def corners(maps, axes=(1, 2)):
    """Resizing keeps these."""
    for axis in axes:
        maps = np.take(maps, [0, -1], axis)
    assert maps.any()
    return maps


class ExtraTokens(keras.Layer):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def call(self, x):
        extra = ops.ones_like(x[:, :2]) * ops.arange(4, dtype="float32")
        return ops.concatenate([x, extra] if self.last else [extra, x], axis=1)


@pytest.mark.parametrize("last", [False, True])
def test_a_transformer_of_which_only_the_class_token_is_read(last):
    images, attention, head = (
        keras.Input((4, 6, 3)),
        layers.MultiHeadAttention(2, 3),
        layers.Dense(2),
    )
    patches = layers.Reshape((6, 4))(layers.Conv2D(4, 2, strides=2)(images))
    tokens = layers.LayerNormalization(name="norm")(ExtraTokens(last)(patches))
    final = layers.LayerNormalization()

    def rest(tokens):
        return head(final(layers.Activation("tanh")(attention(tokens, tokens)))[:, -last])

    model = keras.Model(images, rest(tokens))
    features, kept = keras.Model(images, tokens)(IMAGES), slice(0, 6) if last else slice(2, 8)
    gradient = to_numpy(native_gradient(lambda f: rest(f)[:, 1], features))[:, kept]
    expected = np.maximum(
        (gradient.mean(1, keepdims=True) * to_numpy(features)[:, kept]).sum(-1), 0
    )
    for wrt in (None, "norm"):
        maps = kgrad.grad_cam(model, IMAGES, target=1, wrt=wrt).values
        assert maps.shape == (2, 4, 6)
        close(corners(maps), corners(expected.reshape(2, 2, 3)))


@pytest.mark.parametrize("whole_network", [False, True])
def test_a_video(whole_network):
    convolution, pool = (
        layers.Conv2D(3, 2, strides=2, activation="tanh"),
        layers.GlobalAveragePooling2D(),
    )
    per_frame = [keras.Sequential([convolution, pool])] if whole_network else [convolution, pool]
    rest = keras.Sequential([layers.GRU(3), layers.Dense(2)])
    model = keras.Sequential(
        [keras.Input((3, 4, 6, 1)), *map(layers.TimeDistributed, per_frame), rest]
    )
    x = normal(2, 3, 4, 6, 1)
    features = ops.reshape(convolution(x.reshape(6, 4, 6, 1)), (2, 3, 2, 3, 3))
    expected = coarse_map(features, lambda f: rest(ops.mean(f, (2, 3))))
    result = kgrad.grad_cam(model, x, target=1)
    close(corners(result.values, (2, 3)), corners(expected, (2, 3)))
    close(np.asarray(result.plot().images[-1].get_array()), result.values[0, 1])
    plt.close("all")


def test_a_segmenter_is_explained_before_its_output_layer():
    body = layers.Conv2D(3, 3, padding="same", activation="tanh")
    rest = keras.Sequential([layers.Conv2D(2, 1), layers.Softmax()])
    model = keras.Sequential([keras.Input((4, 6, 3)), body, rest])
    close(kgrad.grad_cam(model, IMAGES, target=1).values, coarse_map(body(IMAGES), rest))


def test_the_map_has_the_size_of_the_input_that_feeds_the_layer():
    small, large = keras.Input((4, 6, 3)), keras.Input((8, 8, 3))
    shared, pool = (
        layers.Conv2D(3, 1, activation="tanh", name="shared"),
        layers.GlobalAveragePooling2D(),
    )
    head, x = layers.Dense(2), [IMAGES, normal(2, 8, 8, 3)]
    model = keras.Model([small, large], head(pool(shared(small)) + pool(shared(large))))
    found = [kgrad.grad_cam(model, x, target=1, wrt=f"shared:{call}").values for call in (0, 1)]
    expected = [coarse_map(shared(each), lambda f: head(pool(f))) for each in x]
    close(sorted(found, key=np.size), expected)
    close(kgrad.grad_cam(model, x, target=1).values, found[1])


def test_the_default_is_the_last_map_that_the_output_depends_on():
    images, pool, head = keras.Input((4, 6, 3)), layers.GlobalAveragePooling2D(), layers.Dense(2)
    features = layers.ReLU()(layers.Conv2D(3, 1)(images) + images)
    unread = layers.Conv2D(2, 1)(layers.Conv2D(2, 1)(features))
    model = keras.Model(images, [head(pool(features)), layers.Dense(1)(pool(unread))])
    expected = coarse_map(keras.Model(images, features)(IMAGES), lambda f: head(pool(f)))
    close(kgrad.grad_cam(model, IMAGES, target=1, output=0).values, expected)


@pytest.mark.parametrize(
    ("rearrange", "channels"),
    [
        (lambda: layers.Permute((2, 3, 1)), 1),
        (lambda: layers.Permute((2, 1, 3)), 3),
        (lambda: layers.Lambda(lambda x: ops.flip(ops.transpose(x, (0, 3, 1, 2)), 2)), 2),
    ],
    ids=["channels first", "transposed", "turned by the user's code"],
)
def test_the_map_lies_over_the_spatial_axes_of_the_input(rearrange, channels):
    convolution = layers.Conv2D(2, 1, kernel_initializer="ones")
    head = [layers.GlobalAveragePooling2D(), layers.Dense(1, kernel_initializer="ones")]
    model = keras.Sequential([keras.Input((3, 5, 6)), rearrange(), convolution, *head])
    x = np.abs(normal(2, 3, 5, 6))
    close(kgrad.grad_cam(model, x).values, 2 * x.sum(channels) / x.sum(channels)[0].size)


def test_the_default_layer_is_the_same_before_and_after_training():
    images, pool, head = keras.Input((4, 6, 3)), layers.GlobalAveragePooling2D(), layers.Dense(2)
    early, gate = layers.Conv2D(3, 1)(images), layers.Dense(3, kernel_initializer="zeros")
    late = layers.Conv2D(3, 1, activation="tanh", name="late")(early)
    model = keras.Model(images, head(pool(early) + gate(pool(late))))
    kgrad.grad_cam(model, IMAGES, target=1)
    gate.kernel.assign(normal(3, 3))
    expected = coarse_map(keras.Model(images, late)(IMAGES), lambda f: head(gate(pool(f))))
    close(kgrad.grad_cam(model, IMAGES, target=1).values, expected)


VIEWS = {
    "centre": lambda: layers.CenterCrop(16, 20),
    "cropping": lambda: layers.Cropping2D(((2, 14), (6, 0))),
    "slice": lambda: lambda x: x[:, 4:20, :24],
    "own slice": lambda: layers.Lambda(lambda x: x[:, 4:20, 8:]),
    "padding": lambda: layers.ZeroPadding2D(((12, 0), (2, 10))),
    "resizing": lambda: layers.Resizing(32, 32, crop_to_aspect_ratio=True),
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_heat_lies_on_the_object_behind_a_crop_or_padding(name):
    inputs = keras.Input((32, 40, 1))
    cells = layers.Conv2D(1, 2, 2, kernel_initializer="ones")(VIEWS[name]()(inputs))
    score = layers.Dense(1, kernel_initializer="ones")(layers.GlobalAveragePooling2D()(cells))
    image = np.zeros((1, 32, 40, 1), "float32")
    image[0, 10:14, 14:18] = 1
    (heat,) = kgrad.grad_cam(keras.Model(inputs, score), image).values
    close([(heat * at).sum() / heat.sum() for at in np.indices(heat.shape)], [11.5, 15.5], atol=0.3)


def test_a_map_that_does_not_follow_the_input_is_refused():
    stack = [layers.Flatten(), layers.Dense(24), layers.Reshape((4, 6, 1)), layers.Conv2D(2, 1)]
    model = keras.Sequential([keras.Input((4, 6, 3)), *stack, layers.Flatten(), layers.Dense(2)])
    model.layers[1].kernel.assign(np.ones((72, 24)))
    with pytest.raises(ValueError, match="cannot tell how that map lies"):
        kgrad.grad_cam(model, IMAGES)
