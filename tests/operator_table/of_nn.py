"""The entries for `keras.ops.nn` and `keras.ops.image`, and for activations and losses."""

import functools

import numpy as np
from keras import ops

from tests.operator_table.cases import Floats, functions, near, no_derivative, positive, real, unit

op, image = (functools.partial(functions, prefix) for prefix in ("ops", "ops.image"))
M, LABELS = real(3, 4), np.array([2, 0, 3])
#: By its number of spatial axes, an input whose sizes no window or stride divides.
MAPS = {1: real(2, 7, 2), 2: real(1, 5, 7, 2), 3: real(1, 3, 5, 3, 2)}

no_derivative("ops", "Its result is flags, indices or integers.", "ctc_decode multi_hot one_hot")
for module in ("activations", "losses", "layers"):
    no_derivative(module, "It computes nothing.", "deserialize serialize")
for module in ("activations", "losses"):
    no_derivative(module, "It computes nothing.", "get")
no_derivative("losses", "It is a base class.", "Loss")

ACTIVATIONS = """celu elu gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu
    log_sigmoid log_softmax relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign
    sparse_plus sparse_sigmoid sparsemax squareplus tanh_shrink"""
for prefix in ("ops", "activations"):
    functions(prefix, ACTIVATIONS, M)
    functions(prefix, "threshold", M, 0.2, -1.0)
functions("activations", "exponential linear mish tanh", M)
functions("activations", "relu", M, negative_slope=0.1, max_value=1.0, threshold=0.2)
op("gelu", M, approximate=False)
op("elu", M, alpha=0.5)
op("softmax log_softmax", real(2, 3, 2), axis=(1, 2))
op("polar", positive(4), real(4), via=lambda f, *x: ops.view_as_real(f(*x)))
op("psnr", unit(3, 4), positive(3, 4), 1.0)

op("moments", M, [1])
op("normalize", M)
op("normalize", M, order=1)
op("layer_normalization", M, positive(4), real(4), epsilon=1e-2)
op("rms_normalization", M, positive(4), epsilon=1e-2)
op("batch_normalization", M, real(4), positive(4), -1, real(4), real(4))
QUERY, KEY = real(1, 2, 2, 3), real(1, 3, 2, 3)
op("dot_product_attention", QUERY, KEY, KEY)
op("dot_product_attention", KEY, KEY, KEY, is_causal=True)
op("dot_product_attention", QUERY, KEY, KEY, bias=real(1, 2, 2, 3), note="with a bias")
UNSEEN = np.array([[[[True, False, True], [False, False, False]]]])
op("dot_product_attention", QUERY, KEY, KEY, mask=UNSEEN, note="a masked query")

for rank, x in MAPS.items():
    note, window = f"{rank}-D", (2, 3, 2)[:rank]
    for padding in ("valid", "same"):
        strided = {"strides": 2, "padding": padding, "note": note}
        op("max_pool", x, window, ties=True, **strided)
        op("average_pool", x, window, **strided)
        op("conv", x, real(*window, 2, 3), **strided)
        op("conv_transpose", x, real(*window, 1, 2), **strided)
    op("max_pool", x, 2, 1, ties=True, note=f"{note}, overlapping")
    op("max_pool", x, 2, 1, "same", ties=True, note=f"{note}, of the same size")
    op("conv", x, real(*[2] * rank, 2, 3), dilation_rate=2, padding="same", note=note)
    op("conv", x, real(*window, 1, 4), note=f"{note}, grouped")
    op("adaptive_max_pool", x, (2,) * rank, ties=True, note=note)
    op("adaptive_average_pool", x, (2,) * rank, note=note)
    if rank < 3:
        for settings in ({"strides": 2, "padding": "same"}, {"dilation_rate": 2}):
            op("depthwise_conv", x, real(*window, 2, 2), note=note, **settings)
        op("separable_conv", x, real(*window, 2, 2), real(*[1] * rank, 4, 3), note=note)
op("max_pool", MAPS[2], 1, 1, note="of one pixel")
op("depth_to_space space_to_depth", real(1, 2, 4, 4), 2)
op("unfold", real(1, 2, 4, 5), 2, stride=2, padding=1)
op("fold", real(1, 4, 6), (3, 4), 2)

op("binary_crossentropy categorical_crossentropy", unit(3, 4), unit(3, 4))
op("binary_crossentropy categorical_crossentropy", unit(3, 4), M, from_logits=True)
op("sparse_categorical_crossentropy", LABELS, unit(3, 4))
op("sparse_categorical_crossentropy", LABELS, M, from_logits=True)
TEXT, FRAMES = np.array([[1, 2], [2, 2]]), real(2, 4, 3)
op("ctc_loss", TEXT, FRAMES, np.array([2, 1]), np.array([4, 3]))

PICTURE, COLOURS = real(1, 4, 5, 2), unit(1, 3, 4, 3)
for method in ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5", "area"):
    for antialias in (False, True):
        image("resize", PICTURE, (7, 3), interpolation=method, antialias=antialias)
image("resize", PICTURE, (6, 3), pad_to_aspect_ratio=True)
TRANSFORM = near([[0.9, 0.2, 0.3, -0.1, 1.1, 0.4, 0.0, 0.0]], 0.02)
CORNERS = np.array([[[0.0, 0.0], [0.0, 3.0], [4.0, 0.0], [4.0, 3.0]]])
for mode in ("constant", "reflect", "wrap", "nearest"):
    image("affine_transform", PICTURE, TRANSFORM, fill_mode=mode)
    image("map_coordinates", real(4, 5), Floats((2, 6), -1.3, 5.1), 1, fill_mode=mode)
image("affine_transform", PICTURE, TRANSFORM, interpolation="nearest")
image("affine_transform", PICTURE, TRANSFORM, fill_value=0.8)
image("affine_transform", PICTURE, TRANSFORM.offset, note="a fixed transform")
image("map_coordinates", real(4, 5), Floats((2, 6), 0.1, 2.9), 0)
image("perspective_transform", PICTURE, near(CORNERS, 0.3), near(CORNERS, 0.4))
image("elastic_transform", PICTURE, alpha=1.0, sigma=0.5, seed=1)
for method in ("linear", "cubic"):
    moves = near([1.3, 0.8]), near([0.3, -0.2])
    image("scale_and_translate", real(4, 5), (5, 3), *moves, (0, 1), method=method)
image("crop_images pad_images", PICTURE, 1, 0, 1, 2)
image("extract_patches", PICTURE, 2, strides=1, padding="same")
image("extract_patches_3d", MAPS[3], 2)
image("reconstruct_patches", real(1, 2, 3, 8), (2, 2))
image("gaussian_blur sobel_edges", PICTURE)
image("gaussian_blur", PICTURE, sigma=positive(2), note="moving sigma")
image("hsv_to_rgb rgb_to_grayscale rgb_to_hsv", COLOURS)
image("ssim", unit(1, 4, 5, 1), Floats((1, 4, 5, 1), 0.2, 0.7), filter_size=3)


def losses(pairs, *args, **settings):
    """Each pair is the name of a class, a colon and the name of its function."""
    for kind, function in (pair.split(":") for pair in pairs.split()):
        functions("losses", function, *args, **settings)
        functions("losses", kind, *args, via=lambda make, *given: make()(*given), **settings)


losses(
    """CategoricalHinge:categorical_hinge CosineSimilarity:cosine_similarity Hinge:hinge Huber:huber
    LogCosh:log_cosh MeanAbsoluteError:mean_absolute_error MeanSquaredError:mean_squared_error
    MeanAbsolutePercentageError:mean_absolute_percentage_error SquaredHinge:squared_hinge""",
    positive(3, 4),
    M,
)
losses("Huber:huber LogCosh:log_cosh MeanSquaredError:mean_squared_error", M, M, note="any labels")
ENTROPIES = """BinaryCrossentropy:binary_crossentropy
    CategoricalCrossentropy:categorical_crossentropy
    BinaryFocalCrossentropy:binary_focal_crossentropy
    CategoricalFocalCrossentropy:categorical_focal_crossentropy"""
SPARSE = """SparseCategoricalCrossentropy:sparse_categorical_crossentropy
    SparseCategoricalFocalCrossentropy:sparse_categorical_focal_crossentropy"""
losses(
    f"""{ENTROPIES} Dice:dice KLDivergence:kl_divergence Poisson:poisson Tversky:tversky
    MeanSquaredLogarithmicError:mean_squared_logarithmic_error""",
    unit(3, 4),
    unit(3, 4),
)
losses(ENTROPIES, unit(3, 4), M, from_logits=True)
losses(SPARSE, LABELS, unit(3, 4))
losses(SPARSE, LABELS, M, from_logits=True)
losses(
    "CategoricalGeneralizedCrossEntropy:categorical_generalized_cross_entropy",
    LABELS,
    unit(3, 4),
    q=0.5,
)
losses("CTC:ctc", TEXT, FRAMES)
losses("Circle:circle", np.array([0, 1, 0, 1]), Floats((4, 3), 0.1, 0.5), gamma=2.0)
