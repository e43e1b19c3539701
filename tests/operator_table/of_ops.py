"""The entries for `keras.ops`, apart from `nn` and `image`."""

import functools

import numpy as np
from keras import ops

from tests.operator_table.cases import Floats, functions, near, no_derivative, positive, real, unit

op, without = functools.partial(functions, "ops"), functools.partial(no_derivative, "ops")
V, M, T, SQUARE = real(5), real(3, 4), real(2, 3, 4), near(np.diag([1.0, 2.0, -3.0]), 0.3)

without(
    "Its result is flags, indices or integers.",
    """all allclose any argmax argmin argpartition argsort bitwise_and bitwise_invert
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor count_nonzero digitize
    equal gcd greater greater_equal in_top_k is_tensor isclose isfinite isin isinf isnan isneginf
    isposinf isreal lcm left_shift less less_equal logical_and logical_not logical_or logical_xor
    matrix_rank nanargmax nanargmin nonzero not_equal right_shift searchsorted signbit
    unravel_index""",
)
without(
    "It reads only sizes and dtypes.",
    """bartlett blackman dtype empty empty_like eye hamming hanning identity kaiser ndim ones
    ones_like shape size tri zeros zeros_like""",
)
without("Its bounds set the size of its result.", "arange")
without("It counts, or reads the bits of a number.", "histogram nextafter view")
without("It cuts the gradient on purpose.", "stop_gradient convert_to_numpy")
without("It is autodiff itself; `tests/rules` has the rules of others.", "custom_gradient grad jvp")

# Entry by entry.
op(
    """abs absolute arcsinh arctan array cbrt ceil conj conjugate convert_to_tensor copy cos cosh
    deg2rad erf erfc exp exp2 expm1 fabs floor i0 nan_to_num negative rad2deg real round sign
    sin sinc sinh square tanh trunc angle""",
    M,
)
op("lgamma log log10 log1p log2 reciprocal rsqrt sqrt", positive(3, 4))
op("arccos arcsin arctanh erfinv tan", Floats((3, 4), -0.8, 0.8))
op("arccosh", Floats((3, 4), 1.3, 3))
op("lgamma", Floats((4,), -1.8, -1.2), note="negative")
op("cast saturate_cast", M, via=lambda f, x: f(x, ops.dtype(x)))
op("add arctan2 copysign heaviside hypot logaddexp logaddexp2 multiply subtract", M, real(4))
op("fmax fmin maximum minimum", M, real(4), ties=True)
op("divide divide_no_nan floor_divide fmod mod true_divide", M, positive(4))
op("divide_no_nan", M, np.array([0.0, 2.0, 0.0, -1.0]), note="by zero")
op("float_power power", positive(3, 4), real(4))
op("float_power power", M, np.array([0.0, 1.0, 2.0, 3.0]), note="whole exponents")
op("power", M, 2, note="a square")
op("power", M, via=lambda _, x: x**1.0 + x**2.0 + x**3, note="as an operator")
op("gammainc", positive(3, 4), positive(4))
op("gammainc", np.array([0.5, 1.0, 2.0, 3.5]), positive(4), note="fixed shape")
op("ldexp", M, np.array([0, 1, -2, 3]))
op("clip", M, -0.5, 0.8)
op("clip", M, near(-0.5), near(0.8), note="moving bounds")
op("where", np.array([True, False, False, True]), M, real(4))
op("select", [np.array([True, False, False]), np.array([True, True, False])], [real(3)] * 2, real())
op("full", (2, 3), real())
op("full_like", M, real())
op("linspace logspace", unit(), near(1.3), 4)
op("geomspace", unit(), near(1.3), 4)

# Reductions and scans.
for settings in ({}, {"axis": 1}):
    op(
        """average cumprod cumsum logsumexp mean nancumprod nancumsum nanmean nanprod nanstd nansum
        nanvar prod std sum var""",
        M,
        **settings,
    )
    op("amax amin max median min nanmax nanmedian nanmin ptp", M, ties=True, **settings)
op("nanquantile quantile", M, 0.3, axis=1, ties=True)
op("nanpercentile percentile", M, 30.0, axis=1, ties=True)
op("quantile", M, near([0.2, 0.8], 0.05), axis=1, note="moving q")
op(
    "nan_to_num nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar",
    M,
    via=lambda f, x: f(ops.where(np.eye(3, 4, dtype=bool), np.nan, x)),
    note="with NaN",
)
op("average", M, axis=1, weights=positive(4), note="weighted")
op("sort", M, ties=True)
op("top_k", M, 2, ties=True)
op("unique", positive(5), size=5)
op("corrcoef cov diff", M)
op("trapezoid", M, real(4))
op("bincount", np.array([0, 2, 2, 1, 0]), weights=V, minlength=3)
SEGMENTS = np.array([0, 0, 1, 1, 1])
op("segment_prod segment_sum", real(5, 2), SEGMENTS, num_segments=2)
op("segment_max segment_min", real(5, 2), SEGMENTS, num_segments=2, ties=True)

# Moving entries about.
op("diag diagflat vander", real(3))
op("diag", M, k=1)
op("diagonal flip fliplr flipud ravel rot90 trace transpose tril triu unstack", M)
op("squeeze", real(3, 1, 2))
op("expand_dims repeat", M, 2)
op("roll", M, 1, axis=1)
op("repeat", M, np.array([2, 0, 1]), axis=0)
op("moveaxis swapaxes", T, 0, 2)
op("reshape", M, (2, 6))
op("tile", M, (2, 1))
op("broadcast_to", real(3, 1), (2, 3, 4))
op("rearrange", T, "a b c -> c (a b)")
op("append", M, V)
op("meshgrid", V, real(3))
op("column_stack concatenate dstack hstack stack vstack", [M, M])
op("array_split", V, 2)
op("dsplit hsplit split vsplit", real(2, 4, 2), 2)
op("get_item", M, via=lambda f, x: f(x, (slice(1, None, 2), slice(3))))
op("slice", M, (1, 1), (2, 2))
op("slice_update", M, (1, 1), real(2, 2))
op("take", M, np.array([2, -1, 2]), axis=1)
op("take_along_axis", M, np.array([[0, 0], [3, 1], [2, -1]]), axis=1)
op("scatter", np.array([[1], [3], [1]]), real(3), (5,))
op("scatter_update", V, np.array([[1], [3]]), real(2))
for reduction in ("add", "max", "min", "mul"):
    op("scatter_update", V, np.array([[1], [3], [1]]), real(3), reduction=reduction, ties=True)
for mode in ("constant", "reflect", "symmetric"):
    op("pad", M, ((1, 2), (2, 0)), mode=mode)

# Products and linear algebra.
op("dot matmul", M, real(4, 2))
op("matmul", T, real(4), note="by a vector")
op("inner kron outer", M, real(2, 4))
op("vdot", V, V)
op("cross", real(2, 3), real(2, 3))
op("tensordot", T, real(3, 4, 2))
op("einsum", "abc,cd->dba", T, real(4, 2))
op("einsum", "ii,ij->j", real(3, 3), M, note="a repeated index")
op("cdist", M, real(2, 4))
for mode in ("valid", "same", "full"):
    op("correlate", V, real(2), mode=mode)
op("det inv lu_factor pinv slogdet", SQUARE)
op("det", near(np.ones((3, 3)) + np.diag([0.0, 0.0, 1.0]), 0), note="singular")
op("det inv pinv slogdet", near(np.eye(4), 0), note="the identity")
op("det", near(np.diag([1.0, 2.0, 3.0, 4.0, 0.0]), 0), note="singular, 5 by 5")
op("matrix_power", real(3, 3), 3)
op("matrix_power", SQUARE, -2, note="negative")
op("solve solve_triangular", SQUARE, real(3, 2))
TALL = near(np.eye(4, 3) * [1.0, 2.0, 3.0], 0.3)
op("lstsq", TALL, real(4, 2))
op("pinv", TALL, note="tall")
op("cholesky logdet", SQUARE, via=lambda f, x: f(ops.matmul(x, ops.transpose(x))))
op("cholesky_inverse", SQUARE, via=lambda f, x: f(ops.tril(x)))


def _squares(parts):
    """The signs of eigenvectors and of the factors of a decomposition are arbitrary."""
    return [ops.square(part) for part in parts]


op("qr", TALL, via=lambda f, x: _squares(f(x)))
op("svd", TALL, via=lambda f, x: _squares(f(x)), full_matrices=False)
op("svd", TALL, compute_uv=False)
op("eigh", SQUARE, via=lambda f, x: _squares(f(x + ops.transpose(x))))
op("eig", SQUARE, via=lambda f, x: ops.sum(ops.real(f(x)[0]) ** 3))
for order in (None, 1, 3, np.inf):
    op("norm", M, axis=1, ord=order)
for order in ("fro", "nuc", 2):
    op("norm", TALL, ord=order)

# Fourier transforms and complex numbers.
op("fft fft2 ifft2", (M, M))
op("rfft", real(2, 6))
op("rfft", real(2, 5), note="an odd length")
op("rfft", real(2, 5), fft_length=8)
op("irfft", (M, M))
op("irfft", (M, M), fft_length=7)
op("extract_sequences", real(2, 9), 4, 2)
op("stft", real(2, 11), 4, 2, 6)
op("istft", (real(1, 5, 3), real(1, 5, 3)), 4, 2, 4)
op("view_as_complex", real(3, 2), via=lambda f, x: ops.imag(f(x) * f(x)))
op("view_as_real", real(3, 2), via=lambda f, x: f(ops.view_as_complex(x)))
op("abs angle imag", positive(3, 2), via=lambda f, x: f(ops.view_as_complex(x)), note="complex")

# Control flow.
op("cond", M, via=lambda f, x: f(x[0, 0] < 999, lambda: ops.sin(x), lambda: x * x))
op("switch", M, via=lambda f, x: f(ops.convert_to_tensor(1), [ops.cos, ops.sin], x))
op("fori_loop", M, via=lambda f, x: f(0, 2, lambda _, y: ops.sin(y) * x, x))
op("map vectorized_map", M, via=lambda f, x: f(lambda row: ops.sin(row) * row[0], x))
op("vectorize", V, via=lambda f, x: f(ops.sin)(x))
op("associative_scan", M, via=lambda f, x: f(ops.multiply, x))
op("scan", real(4), M, via=lambda f, start, x: f(lambda y, row: (ops.sin(y) * row,) * 2, start, x))
op(
    "fori_loop",
    M,
    via=lambda f, x: f(0, 1, lambda _, y: ops.softplus(y) + ops.log_sigmoid(y) * ops.sinc(y), x),
    note="around rules",
)
op(
    "while_loop",
    M,
    via=lambda f, x: f(lambda i, _: i < 2, lambda i, y: (i + 1, ops.sin(y) * x), (0, x))[1],
)
op(
    "cond",
    M,
    via=lambda f, x: f(x[0, 0] < 999, lambda: ops.cumprod(x, 1), lambda: x),
    note="around a corrected op",
)
op(
    "cond",
    M,
    via=lambda f, x: f(
        x[0, 0] < 999, lambda: ops.where(x < 999, ops.sin(x), x), lambda: ops.sin(ops.sin(x) * x)
    ),
    note="around a mask",
)
op(
    "while_loop",
    M,
    via=lambda f, x: f(lambda i, _: i < 1, lambda i, y: (i + 1, ops.cumprod(y, 1)), (0, x), 1)[1],
    note="bounded",
)
