"""The entries for `keras.layers`."""

import numpy as np
from keras import layers as stock

from tests.operator_table.cases import Floats, functions, layers, near, no_derivative, real, unit
from tests.operator_table.of_nn import MAPS

M, STEPS, TRAINING = real(3, 4), real(2, 3, 2), {"training": True}
MASK = np.array([[True, True, False], [True, False, False]])

no_derivative(
    "layers",
    "It takes or gives ids, counts or text.",
    """CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup StringLookup
    TextVectorization""",
)
no_derivative("layers", "It computes nothing.", "Input InputLayer InputSpec MaxNumBoundingBoxes")
no_derivative("layers", "It is a base class.", "Layer Wrapper")
no_derivative(
    "layers",
    "It runs the user's own code.",
    "FlaxLayer JaxLayer Lambda TFSMLayer TorchModuleWrapper",
)
no_derivative(
    "layers",
    "It maps pixels through their histogram, or rounds them.",
    "ContrastLimitedAdaptiveHistogramEqualization Equalization RandomPosterization",
)

layers("ELU Flatten Identity LeakyReLU PReLU ReLU Softmax UnitNormalization", M)
layers("Masking", unit(3, 4))  # A masked row has a gradient of zero on purpose.
layers("Softmax", real(2, 3), call={"mask": MASK}, note="masked")
layers("Activation", M, activation="tanh")
layers("ActivityRegularization", M, l2=0.1)
layers("Dense", M, units=2, activation="tanh")
# Its kernel is rounded, and has a straight-through rule on purpose.
layers("TernaryDense", M, units=4, trainable=False, kernel_initializer="identity")
layers("EinsumDense", STEPS, equation="abc,cd->abd", output_shape=(3, 4), bias_axes="d")
layers("Embedding ReversibleEmbedding", np.array([[1, 0, 1], [3, 2, 1]]), input_dim=4, output_dim=2)
layers("ReversibleEmbedding", STEPS, input_dim=4, output_dim=2, call={"reverse": True})
layers("Rescaling", M, scale=2.0, offset=0.5)
layers("Normalization", M, mean=0.5, variance=2.0)
layers("Reshape", M, target_shape=(2, 2))
layers("Permute", STEPS, dims=(2, 1))
layers("RepeatVector", M, n=2)
layers("Add Average Concatenate Multiply Subtract", [M, M])
layers("Maximum Minimum", [M, M], ties=True)
layers("Dot", [M, M], axes=1, normalize=True)
functions("layers", "add average concatenate maximum minimum multiply subtract", [M, M])
functions("layers", "dot", [M, M], axes=1)
layers("TimeDistributed", STEPS, make=lambda kind: kind(stock.Dense(3, "tanh")))
layers("SpectralNormalization", M, make=lambda kind: kind(stock.Dense(3)))
layers("Pipeline", M, make=lambda kind: kind([stock.Rescaling(2.0), stock.Softmax()]))

layers("BatchNormalization LayerNormalization RMSNormalization", STEPS, epsilon=0.1)
layers("BatchNormalization", MAPS[2], epsilon=0.1, call=TRAINING)
layers("LayerNormalization", M, scale=False, center=False, epsilon=0.1)
layers("LayerNormalization", STEPS, axis=(1, 2), epsilon=0.1)
layers("GroupNormalization", real(2, 3, 4), groups=2, epsilon=0.1)

OTHERS = real(2, 4, 2)
layers("AdditiveAttention Attention", [STEPS, OTHERS])
layers("Attention", [STEPS, STEPS], use_scale=True, call={"use_causal_mask": True})
HEADS = {"MultiHeadAttention": {"num_heads": 2, "key_dim": 2}}
HEADS["GroupQueryAttention"] = {"head_dim": 2, "num_query_heads": 2, "num_key_value_heads": 1}
for name, settings in HEADS.items():
    layers(name, STEPS, OTHERS, **settings)
    layers(name, STEPS, OTHERS, call={"query_mask": MASK}, note="a masked query", **settings)

layers("GRU LSTM SimpleRNN", STEPS, units=2, return_sequences=True)
layers("GRU LSTM", STEPS, units=2, go_backwards=True, call={"mask": MASK}, note="masked")
layers("GRUCell SimpleRNNCell", M, [real(3, 2)], units=2)
layers("LSTMCell", M, [real(3, 2)] * 2, units=2)
layers("StackedRNNCells", M, [real(3, 2)], make=lambda kind: kind([stock.SimpleRNNCell(2)]))
layers("RNN", STEPS, make=lambda kind: kind(stock.SimpleRNNCell(2)))
layers("Bidirectional", STEPS, make=lambda kind: kind(stock.SimpleRNN(2)))

layers("AlphaDropout Dropout GaussianDropout", M, rate=0.3, seed=1, call=TRAINING)
layers("GaussianNoise", M, stddev=0.3, seed=1, call=TRAINING)
for rank, x in MAPS.items():
    d = f"{rank}D"
    layers(f"Conv{d} Conv{d}Transpose", x, filters=2, kernel_size=2, strides=2, padding="same")
    layers(f"ConvLSTM{d}", real(1, 2, *[2] * rank, 1), filters=1, kernel_size=2)
    layers(f"MaxPool{d}", x, pool_size=2, padding="same", ties=True)
    layers(f"AveragePooling{d}", x, pool_size=2, padding="same")
    layers(f"AdaptiveMaxPooling{d}", x, output_size=2, ties=True)
    layers(f"AdaptiveAveragePooling{d}", x, output_size=2)
    layers(f"GlobalMaxPool{d}", x, ties=True)
    layers(f"GlobalAveragePooling{d} UpSampling{d} ZeroPadding{d}", x)
    layers(f"Cropping{d}", x, cropping=1)
    layers(f"SpatialDropout{d}", x, rate=0.3, seed=1, call=TRAINING)
    if rank < 3:
        layers(f"DepthwiseConv{d}", x, kernel_size=2, depth_multiplier=2)
        layers(f"SeparableConv{d}", x, filters=2, kernel_size=2)
layers("Conv1D", MAPS[1], filters=2, kernel_size=3, padding="causal", dilation_rate=2)
layers("UpSampling2D", MAPS[2], interpolation="bilinear")

SOUND = Floats((1, 14), -1.5, 1.5)
layers("MelSpectrogram", SOUND, fft_length=8, sequence_stride=4, num_mel_bins=2, sampling_rate=100)
layers("STFTSpectrogram", Floats((1, 14, 1), -1.5, 1.5), frame_length=4, frame_step=2)

PHOTOS = unit(2, 4, 5, 3)
layers("CenterCrop Resizing", PHOTOS, height=3, width=2)
layers("AutoContrast", PHOTOS, value_range=(0, 1))
for names, settings in {
    "CutMix MixUp Mosaic RandomFlip RandomGrayscale": {},
    "RandomPerspective": {"scale": 0.3},
    "RandomCrop": {"height": 3, "width": 2},
    "RandomRotation": {"factor": 0.1},
    "RandomShear": {"x_factor": 0.3},
    "RandomZoom": {"height_factor": 0.3},
    "RandomTranslation": {"height_factor": 0.3, "width_factor": 0.2},
}.items():
    layers(names, PHOTOS, seed=1, call=TRAINING, **settings)
for names, settings in {
    # A larger change would put some pixel at the kink of the clipping.
    "RandomBrightness": {"factor": 0.05},
    """RandomColorDegeneration RandomContrast RandomElasticTransform RandomErasing
    RandomGaussianBlur RandomInvert RandomSaturation""": {"factor": 0.6},
    "RandomColorJitter": {"brightness_factor": 0.1, "contrast_factor": 0.2},
    "Solarization": {"addition_factor": 0.1, "threshold_factor": 0.5},
    "RandAugment": {"num_ops": 1},
    "AugMix": {"num_chains": 1, "chain_depth": 1},
}.items():
    layers(names, PHOTOS, value_range=(0, 1), seed=1, call=TRAINING, **settings)
# Their noise exists only in float32, whose long steps must stay clear of the kinks between hues.
BLUISH = near(np.tile([0.35, 0.5, 0.65], (1, 2, 3, 1)), 0.02)
layers("RandomHue RandomSharpness", BLUISH, value_range=(0, 1), seed=1, factor=0.6, call=TRAINING)
