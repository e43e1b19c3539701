"""The entries for options that change the mathematics, and for other ranks.

Options that can be set together share a case, since a fault in any of them shows there.
"""

import functools

import numpy as np
from keras import layers as stock
from keras import ops

from tests.operator_table.cases import Floats, functions, layers, near, positive, real, unit
from tests.operator_table.of_layers import MASK, OTHERS, STEPS, TRAINING
from tests.operator_table.of_nn import FRAMES, KEY, MAPS, PICTURE, QUERY, TRANSFORM
from tests.operator_table.of_ops import SQUARE, TALL, M, T, V

op, image = (functools.partial(functions, prefix) for prefix in ("ops", "ops.image"))
SQUARES = near([np.diag([1.0, 2.0, -3.0]), np.diag([2.0, -1.0, 3.5])], 0.3)

op("rfft", real(2, 6), fft_length=4)
op("irfft", (M, M), fft_length=4)
op("irfft", (M, M), fft_length=10)
op("stft", real(11), 4, 3, 7, window="hamming", center=False)
op("istft", (real(5, 3), real(5, 3)), 4, 2, 4, length=7, window="hamming", center=False)
op("fft2", (T, T), note="3-D")
op("prod logsumexp var", T, axis=(0, 2), keepdims=True)
op("max median", T, axis=(0, 2), keepdims=True, ties=True)
op("cumprod", T, axis=0, note="3-D")
op("sort", T, axis=0, ties=True)
for method in ("midpoint", "nearest"):
    op("quantile", M, 0.3, axis=0, method=method, ties=True)
op("linspace logspace", unit(2), near([1.3, 2.0]), 4, endpoint=False, axis=1)
op("diff", M, n=2, axis=0)
op("trapezoid", M, dx=0.5, axis=0)
op("vander", real(3), N=4, increasing=True)
op("diagonal trace", T, offset=1, axis1=2, axis2=1)
op("cross", real(3, 2), real(2, 2), axis=0)
op("tensordot", T, real(4, 2), axes=((0, 2), (1, 0)))
op("pad", M, ((1, 2), (2, 0)), constant_values=0.7)
op("take_along_axis", M, np.array([[0, 0, 2]]), axis=1, note="broadcast")
op("associative_scan", M, reverse=True, axis=1, via=lambda f, x: f(ops.multiply, x))
op("det inv slogdet", SQUARES, note="a batch")
op("solve_triangular", SQUARE, real(3), lower=True)
op("cholesky", SQUARE, upper=True, via=lambda f, x: f(ops.matmul(x, ops.transpose(x))))
op("lstsq", near(np.transpose(TALL.offset), 0.3), real(3), note="wide")
op("svd", TALL, full_matrices=True, via=lambda f, x: f(x)[0][:, :3] ** 2)
op("norm", V, ord=-np.inf)

op("celu", M, alpha=0.5)
op("glu sparsemax", real(4, 3), axis=0)
op("normalize", T, axis=0, order=3)
op("layer_normalization", T, axis=1, epsilon=1e-2)
op("dot_product_attention", QUERY, real(1, 3, 1, 3), real(1, 3, 1, 3), scale=0.7, note="one head")
op("dot_product_attention", QUERY, KEY, KEY, attn_logits_soft_cap=0.5)
op("categorical_crossentropy", unit(3, 4), M, from_logits=True, axis=0)
op("ctc_loss", np.array([[1, 0], [0, 0]]), FRAMES, np.array([2, 1]), np.array([4, 3]), mask_index=2)
FIRST = {"data_format": "channels_first"}
op("max_pool", real(1, 2, 5, 4), 2, strides=2, padding="same", ties=True, **FIRST)
op("average_pool", real(1, 2, 5, 4), 2, strides=2, padding="same", **FIRST)
op("conv", real(1, 2, 5, 4), real(2, 3, 2, 3), **FIRST)
op("conv_transpose", MAPS[2], real(2, 3, 1, 2), strides=2, output_padding=1)
op("conv_transpose", MAPS[1], real(2, 1, 2), strides=1, dilation_rate=2)
op("separable_conv", MAPS[2], real(2, 2, 2, 2), real(1, 1, 4, 3), strides=2, padding="same")
op("unfold", real(1, 2, 4, 5), 2, dilation=2)
op("fold", real(1, 4, 6), (3, 4), 2, stride=2, padding=1)

image("resize", real(2, 4, 5), (6, 3), crop_to_aspect_ratio=True, **FIRST)
image("affine_transform", real(2, 4, 5), near(TRANSFORM.offset[0], 0.02), **FIRST)
image("map_coordinates", real(3, 4, 2), Floats((3, 6), -1.3, 4.1), 1, fill_value=0.6)
image("extract_patches", PICTURE, 2, strides=1, dilation_rate=2)
MOVES = near([0.7, 0.8]), near([0.3, -0.2])
image("scale_and_translate", real(4, 5), (3, 3), *MOVES, (0, 1), method="lanczos3", antialias=False)

functions(
    "losses", "categorical_crossentropy", unit(3, 4), M, label_smoothing=0.2, from_logits=True
)
functions("losses", "binary_focal_crossentropy", unit(3, 4), unit(3, 4), apply_class_balancing=True)
functions(
    "losses",
    "sparse_categorical_crossentropy",
    np.array([2, -1, 3]),
    M,
    from_logits=True,
    ignore_class=-1,
)

layers("Attention AdditiveAttention", [M, M], note="on vectors")
layers("Attention", [STEPS, OTHERS], score_mode="concat")
layers("MultiHeadAttention", *[real(1, 2, 3, 2)] * 2, num_heads=1, key_dim=2, attention_axes=(2,))
layers("Dense", real(2, 2, 3, 2), units=3, lora_rank=1)
layers("ReLU", M, max_value=1.0, negative_slope=0.1, threshold=0.2)
layers("Normalization", positive(3, 4), mean=0.5, variance=2.0, invert=True)
layers("BatchNormalization", STEPS, axis=1, epsilon=0.1, call=TRAINING | {"mask": MASK})
layers("GroupNormalization", real(2, 4, 3), groups=-1, axis=1, epsilon=0.1)
layers("GRU", STEPS, units=2, reset_after=False, unroll=True)
layers(
    "Bidirectional",
    STEPS,
    make=lambda kind: kind(stock.LSTM(2, return_sequences=True), "mul"),
    call={"mask": MASK},
    note="multiplied, masked",
)
layers(
    "ReversibleEmbedding",
    STEPS,
    input_dim=4,
    output_dim=2,
    logit_soft_cap=0.5,
    call={"reverse": True},
)
