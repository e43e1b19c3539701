"""Functions that no op's gradient can correct, so that kgrad's passes compute them in another way.

Each takes the original function and its arguments.
"""

from typing import Any

import tensorflow as tf

from kgrad._backend import forms
from kgrad._backend.interface import Tensor
from kgrad._backend.missing import missing_derivative
from kgrad._backend.tensorflow.internals import under_xla


def celu(_: Any, x: Tensor, alpha: float = 1.0) -> Tensor:
    """Keras adds a maximum and a minimum, so both pass their gradient at 0."""
    x = tf.convert_to_tensor(x)
    return tf.where(x > 0, x, alpha * tf.math.expm1(tf.where(x > 0, tf.zeros_like(x), x) / alpha))


def fmod(original: Any, x: Tensor, y: Tensor) -> Tensor:
    """Keras multiplies by the sign, which leaves no gradient at 0."""
    result = original(x, y)
    if not result.dtype.is_floating:
        return result
    x = tf.cast(x, result.dtype)
    return tf.where(tf.equal(x, 0), result + x, result)


def sinc(original: Any, x: Tensor) -> Tensor:
    return forms.sinc(tf.cast(x, original(x).dtype))


def rfft(original: Any, x: Tensor, fft_length: int | None = None) -> Any:
    """The gradient of the op has the length of the transform, so the signal is cropped before."""
    return original(x if fft_length is None else x[..., :fft_length], fft_length)


def irfft(original: Any, x: tuple[Tensor, Tensor], fft_length: int | None = None) -> Tensor:
    """The same for the frequencies that a short inverse transform leaves out."""
    if fft_length is not None and isinstance(x, tuple | list):
        x = tuple(part[..., : fft_length // 2 + 1] for part in x)
    return original(x, fft_length)


def softmax_cross_entropy(_: Any, labels: Any, logits: Any, axis: int = -1, **__: Any) -> Tensor:
    """The gradient of the fused op holds only for labels that sum to one."""
    logits = tf.convert_to_tensor(logits)
    wide = logits if logits.dtype == tf.float64 else tf.cast(logits, tf.float32)
    terms = tf.cast(labels, wide.dtype) * tf.nn.log_softmax(wide, axis)
    return tf.cast(-tf.reduce_sum(terms, axis), logits.dtype)


def warp(original: Any, *, images: Tensor, fill_value: Any, **settings: Any) -> Tensor:
    """The same warp with a fill value of 0, which its corrected gradient assumes."""
    images = tf.convert_to_tensor(images)
    if not images.dtype.is_floating or (isinstance(fill_value, int | float) and not fill_value):
        return original(images=images, fill_value=fill_value, **settings)
    fill = tf.cast(fill_value, images.dtype)
    return original(images=images - fill, fill_value=0.0, **settings) + fill


def ctc_loss(original: Any, target: Tensor, output: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its second derivative is NaN when eager, and fails as a graph runs."""
    error = missing_derivative("`ctc_loss`", 2)

    @tf.custom_gradient
    def once(x: Tensor) -> tuple[Tensor, Any]:
        return tf.identity(x), lambda upstream: _refusing(error, upstream, x)

    return original(target, once(tf.convert_to_tensor(output)), *args, **kwargs)


def random_crop(original: Any, layer: Any, images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """XLA pads a slice whose bounds are drawn at random, and Keras then resizes the padding too."""
    result = original(layer, images, *args, **kwargs)
    if result is images or not under_xla():
        return result
    error = missing_derivative("`RandomCrop` under XLA", 1, "Pass `jit_compile=False`.")
    return _refusing(error, result)


def while_loop(original: Any, *args: Any, **kwargs: Any) -> Any:
    """XLA can keep the steps of a loop for its gradient only if their number is bounded."""
    results = original(*args, **kwargs)
    if len(args) > 4 or kwargs.get("maximum_iterations") is not None or not under_xla():
        return results
    remedy = "Use `ops.while_loop` with `maximum_iterations`, or pass `jit_compile=False`."
    error = missing_derivative("a loop with no fixed bound under XLA", 1, remedy)

    def refusing(result: Any) -> Any:
        if isinstance(result, tf.TensorArray):  # `ops.scan` returns its results in these.
            stacked = refusing(result.stack())
            return tf.TensorArray(result.dtype, result.size()).unstack(stacked)
        return _refusing(error, result) if result.dtype.is_floating else result

    return tf.nest.map_structure(refusing, results)


def _refusing(error: Exception, tensor: Tensor, *sources: Tensor) -> Tensor:
    """`tensor`, with `error` for whoever differentiates it in itself or in the `sources`."""

    @tf.custom_gradient
    def identity(x: Tensor, *_: Tensor) -> tuple[Tensor, Any]:
        def refuse(_: Tensor) -> None:
            raise error

        return tf.identity(x), refuse

    return identity(tensor, *sources)
