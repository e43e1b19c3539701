"""What each framework gets wrong or lacks, and the cases of the table that show it."""

import re
from typing import NamedTuple

from tests.operator_table.table import CASES

TENSORFLOW, JAX, TORCH = "tensorflow", "jax", "torch"


class Fault(NamedTuple):
    backend: str
    #: The ops, as the docs name them.
    ops: str
    #: The lowest order at which the first of its cases shows it.
    order: int
    #: What the framework does.
    symptom: str
    #: Patterns for the start of a label, apart by semicolons.
    patterns: str
    #: The order from which kgrad refuses. `None` says that it corrects the fault.
    refused_from: int | None = None
    #: The mode that shows it, on TensorFlow.
    mode: str = "graph"
    #: Whether some of its other cases show it only at the third order.
    needs_third: bool = False
    #: Whether a case always shows it. If not, `tests/backend/test_corrections.py` pins it.
    is_steady: bool = True

    @property
    def labels(self):
        return [
            label
            for pattern in self.patterns.split(";")
            for label in CASES
            if re.match(pattern.strip(), label)
        ]


_POWERS = r"ops.(float_)?power\((whole|a square|as an)"
_CTC = "ops.ctc_loss; losses.(ctc|CTC)"

FAULTS = [
    Fault(
        TENSORFLOW,
        "`power`, `float_power`, `**`, `vander`",
        1,
        "NaN at a base of 0",
        r"ops.power\(whole; ops.float_power\(whole; ops.power\(a; ops.vander",
        needs_third=True,
    ),
    Fault(TENSORFLOW, "`sinc`", 1, "NaN at 0", "ops.sinc"),
    Fault(TENSORFLOW, "`fmod`", 1, "0 at 0", "ops.fmod"),
    Fault(TENSORFLOW, "`celu`", 1, "2 at 0", "(ops|activations).celu"),
    Fault(
        TENSORFLOW,
        "`categorical_crossentropy` from logits",
        1,
        "wrong unless the labels sum to 1",
        r"(ops|losses).[cC]ategorical_?[cC]rossentropy\(from",
    ),
    Fault(
        TENSORFLOW,
        "max pooling in 3-D, with oneDNN off",
        1,
        "every near tie gets the whole gradient",
        r"ops.max_pool.*3-D; ops.adaptive_max_pool\(3-D; layers.(AdaptiveMaxPooling|MaxPool)3D",
        is_steady=False,
    ),
    Fault(
        TENSORFLOW,
        "`affine_transform` and the layers that warp",
        1,
        "the inverse warp for the image, and 0 for the transform",
        r"ops.image.affine_transform(?!.*channels_first); layers.RandomRotation",
    ),
    Fault(TENSORFLOW, "`resize` by area", 1, "lacks it", r"ops.image.resize\(interpolation='area'"),
    Fault(
        TENSORFLOW,
        "`rfft` and `irfft` with a short `fft_length`",
        1,
        "fails",
        r"ops.i?rfft\(fft_length=4",
    ),
    Fault(TENSORFLOW, "`bincount`", 1, "lacks it", "ops.bincount"),
    Fault(TENSORFLOW, "`slice_update`", 1, "lacks it", "ops.slice_update"),
    Fault(
        TENSORFLOW,
        "`cumprod`, `prod` and their `nan` forms",
        2,
        "wrong at a factor of 0",
        r"ops.(nan)?cumprod; ops.nanprod$; ops.(nan)?prod\(axis",
        needs_third=True,
    ),
    Fault(
        TENSORFLOW,
        "in a graph: max pooling that keeps the size",
        2,
        "sometimes 0, in silence",
        r"ops.max_pool\((of one|2-D, of the same)",
        is_steady=False,
    ),
    Fault(TENSORFLOW, "`segment_prod`", 2, "NaN at a factor of 0", "ops.segment_prod"),
    Fault(
        TENSORFLOW,
        "`det`, `slogdet`",
        2,
        "wrong at equal singular values, as of the identity",
        r"ops.(slog)?det\(the; ops.det($|\(singular\))",
        needs_third=True,
    ),
    Fault(
        TENSORFLOW,
        "`resize`, bilinear or bicubic",
        2,
        "0, in silence",
        r"ops.image.resize\(interpolation='bi.*False; layers.UpSampling2D\(interp",
    ),
    Fault(
        TENSORFLOW,
        "`resize` with antialiasing, or by Lanczos",
        2,
        "lacks it",
        r"ops.image.resize\(interpolation='(bi.*True|lanczos)",
    ),
    Fault(
        TENSORFLOW, "`softplus`, and so `log_cosh`", 3, "NaN far from 0", "losses.(log_c|LogC)osh"
    ),
    Fault(
        TENSORFLOW,
        "in a graph: `cond` or `switch` around a mask, and so `AugMix`",
        3,
        "fails",
        r"ops.cond\(around a mask",
    ),
    Fault(
        TENSORFLOW,
        "under XLA: `slice`, and the many ops that use it",
        2,
        "lacks it",
        r"ops.(slice|linspace|logspace|geomspace|slogdet|qr|moments|associative_scan)$;"
        r"ops.correlate\(mode='same; ops.adaptive_max_pool",
        needs_third=True,
        mode="xla",
    ),
    Fault(TENSORFLOW, "under XLA: `angle`", 2, "wrong", r"ops.angle\(complex", mode="xla"),
    Fault(
        TENSORFLOW,
        "under XLA: `svd`, `eigh`, `pinv`, `lstsq`, `logdet`, matrix norms",
        2,
        "NaN",
        r"ops.pinv($|\(tall); ops.(svd|eigh|lstsq|logdet); ops.norm\(ord=('nuc'|2)",
        needs_third=True,
        mode="xla",
    ),
    Fault(
        TENSORFLOW, "`svd`, `eigh` and `pinv` at repeated values", 1, "wrong", r"ops.pinv\(the", 1
    ),
    Fault(
        TENSORFLOW,
        "`det` of a singular matrix above 4 by 4",
        3,
        "wrong",
        r"ops.det\(singular, 5",
        2,
    ),
    Fault(TENSORFLOW, "`unique`, `lu_factor`", 1, "lacks it", "ops.(unique|lu_factor)", 1),
    Fault(TENSORFLOW, "`gammainc`, in its first argument", 2, "lacks it", "ops.gammainc$", 2),
    Fault(TENSORFLOW, "`ctc_loss`", 2, "NaN, or fails", _CTC, 2),
    Fault(TENSORFLOW, "under XLA: recurrent layers", 3, "fails", "layers.RNN$", mode="xla"),
    Fault(TENSORFLOW, "under XLA: `RandomCrop`", 1, "fails", "layers.RandomCrop", 1, "xla"),
    Fault(
        TENSORFLOW,
        "under XLA: `maximum`, `minimum` and `clip` within rounding of a tie",
        3,
        "sometimes both slopes at once",
        "layers.AutoContrast",
        mode="xla",
    ),
    Fault(
        TENSORFLOW,
        "under XLA: `while_loop` with no bound, `fori_loop`, `scan`, `scatter_update` by product",
        1,
        "fails",
        r"ops.(while_loop|fori_loop|scan)$; ops.scatter_update\(reduction='mul",
        1,
        "xla",
    ),
    Fault(
        JAX,
        "`power`, `float_power`, `**`, `vander`",
        1,
        "NaN at a base of 0",
        rf"ops.vander; {_POWERS}",
        needs_third=True,
    ),
    Fault(JAX, "`ldexp`", 1, "1 at 0", "ops.ldexp"),
    Fault(JAX, "`i0`", 2, "0 at 0", "ops.i0"),
    Fault(JAX, "`det` above 3 by 3", 2, "NaN at a singular matrix", r"ops.det\(singular, 5"),
    Fault(
        JAX,
        "in a loop: `logaddexp`, `softplus`, `log_sigmoid`, `sinc`; and so `ctc_loss`",
        2,
        "wrong at a tie or at 0",
        rf"ops.fori_loop\(around; {_CTC}",
    ),
    Fault(
        JAX,
        "`segment_prod`, `scatter_update` by product, `eig`, `while_loop`, a full `svd`",
        1,
        "lacks it",
        r"ops.(segment_prod|eig$|while_loop); ops.scatter_update\(reduction='mul;"
        r"ops.svd\(full_matrices=True",
        1,
    ),
    Fault(
        TORCH,
        "attention, at a query that is wholly masked",
        1,
        "a gradient where there is none",
        r"ops.dot_product_attention\(a masked; layers.*a masked query",
    ),
    Fault(TORCH, "`ldexp`", 1, "0 for a negative exponent", "ops.ldexp"),
    Fault(
        TORCH,
        "`bincount`, `floor_divide`, `full`, `full_like`, `heaviside`, `vander`",
        1,
        "lacks it",
        "ops.(bincount|floor_divide|full|heaviside|vander)",
    ),
    Fault(
        TORCH,
        "`power`, `float_power`",
        2,
        "NaN at a base of 0, and wrong at an exponent of 0",
        r"ops.(float_)?power($|\(whole)",
    ),
    Fault(TORCH, "`sinc`", 2, "NaN at 0", "ops.sinc"),
    Fault(TORCH, "`logaddexp`, `logaddexp2`", 2, "NaN far from a tie", "ops.logaddexp2?$"),
    Fault(TORCH, "`hard_sigmoid`", 2, "lacks it", "(ops|activations).hard_sigmoid"),
    Fault(TORCH, "attention", 2, "lacks it", r"ops.dot_product_attention\(is_causal"),
    Fault(
        TORCH,
        "`LayerNormalization`, and torch's own batch and instance normalisation",
        3,
        "wrong",
        "ops.layer_normalization; layers.LayerNormalization",
    ),
    Fault(TORCH, "`gelu`, approximate", 3, "NaN far from 0", "ops.gelu$"),
    Fault(
        TORCH,
        "`unique`; `gammainc` in its first argument; `scatter_update` by max, min or product",
        1,
        "lacks it",
        r"ops.(unique|gammainc$); ops.scatter_update\(reduction='m",
        1,
    ),
    Fault(
        TORCH,
        "`ctc_loss`; `segment_prod` of several zeros",
        2,
        "lacks it",
        f"{_CTC}; ops.segment_prod",
        2,
    ),
    Fault(TORCH, "`det` of a singular matrix", 3, "wrong", r"ops.det\(singular", 3),
]
