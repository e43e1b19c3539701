"""Derivatives of each example's outputs with respect to its own inputs."""

from collections.abc import Sequence

from kgrad._backend import Tensor, native
from kgrad._core.structures import floats_of
from kgrad._core.tensors import static_size
from kgrad._core.types import Structure, TensorFunction
from kgrad._data.arrays import as_arrays
from kgrad._data.frames import is_frame
from kgrad._operators.columns import ColumnList, as_along, numbered, require_feature_names
from kgrad._operators.formulas import Options
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.table import derive
from kgrad._structure.flatness import warn_if_piecewise_linear


@native.untraced
def jacobian(f: TensorFunction, x: Structure) -> Structure:
    """The Jacobian of each example.

    Use it in a layer or a loss that needs the slope of every output in every input.

    Args:
        f: A function of one argument, or a model. Its rows must not affect each other.
        x: A tensor with the batch on its first axis, or a nested structure of them.

    Returns:
        `(batch, *out, *in)`. With dicts, `result["y"]["a"]` is that of output "y" in input "a".

    Examples:
        >>> ops.convert_to_numpy(kgrad.ops.jacobian(lambda x: x * x, [[1.0, 2.0]])).tolist()
        [[[2.0, 0.0], [0.0, 4.0]]]
    """
    return derive(FunctionAtPoint.of_function(f, x), ["jacobian"])["jacobian"]


@native.untraced
def hessian(f: TensorFunction, x: Structure) -> Structure:
    """The Hessian of each output of each example.

    Use it in a layer or a loss that needs all second derivatives.

    Args:
        f: A function of one argument, or a model. Its rows must not affect each other.
        x: A tensor with the batch on its first axis, or a nested structure of them.

    Returns:
        `(batch, *out, *in, *in)`, nested as in `jacobian`, with one more key for the second input.

    Examples:
        >>> product = kgrad.ops.hessian(lambda x: x[:, 0] * x[:, 1], [[1.0, 2.0]])
        >>> ops.convert_to_numpy(product).tolist()
        [[[0.0, 1.0], [1.0, 0.0]]]
    """
    warn_if_piecewise_linear(f)
    return derive(FunctionAtPoint.of_function(f, x), ["hessian"])["hessian"]


@native.untraced
def laplacian(
    f: TensorFunction,
    x: Structure,
    *,
    columns: ColumnList = None,
    feature_names: Sequence[str] | None = None,
) -> Structure:
    """The sum of each output's unmixed second derivatives.

    Use it in the residual of a differential equation. It is cheaper than a Hessian.

    Args:
        f: A function of one argument, or a model. Its rows must not affect each other.
        x: A tensor with the batch on its first axis, or a nested structure of them.
        columns: The entries of a flattened example to sum over; all by default.
        feature_names: A name for each entry, so that `columns` can use them.

    Returns:
        Tensors shaped like `f(x)`.

    Examples:
        >>> bowl = kgrad.ops.laplacian(lambda x: ops.sum(x * x, axis=1), [[1.0, 2.0, 3.0]])
        >>> ops.convert_to_numpy(bowl).tolist()
        [6.0]
    """
    warn_if_piecewise_linear(f)
    return _over_columns("laplacian", f, x, columns, feature_names)


@native.untraced
def divergence(
    f: TensorFunction,
    x: Structure,
    *,
    columns: ColumnList = None,
    feature_names: Sequence[str] | None = None,
) -> Tensor:
    """The trace of each example's Jacobian.

    Use it for a vector field, as to keep a flow incompressible.

    Args:
        f: A function of one argument, or a model. Its rows must not affect each other.
        x: A tensor with the batch on its first axis, or a nested structure of them.
        columns: Output k is paired with input `columns[k]`, and further outputs, such as a
            pressure, are left out. By default output k is paired with input k.
        feature_names: A name for each entry, so that `columns` can use them.

    Returns:
        A tensor of shape `(batch,)`.

    Raises:
        ValueError: If an example has not as many outputs as inputs.

    Examples:
        >>> ops.convert_to_numpy(kgrad.ops.divergence(lambda x: x * x, [[1.0, 2.0]])).tolist()
        [6.0]
    """
    return _over_columns("divergence", f, x, columns, feature_names)


@native.untraced
def partial_derivative(
    f: TensorFunction,
    x: Structure,
    along: int | str | Sequence[int | str],
    *,
    feature_names: Sequence[str] | None = None,
) -> Structure:
    """A derivative of any order of each example's outputs.

    For several that share work, use `kgrad.Derivatives(partials=...)`.

    Args:
        f: A function of one argument, or a model. Its rows must not affect each other.
        x: A tensor with the batch on its first axis, or a nested structure of them.
        along: An entry of a flattened example for each order: `(0, 1, 1)` is ∂³f/∂x₀∂x₁².
        feature_names: A name for each entry, so that `along` can use them.

    Returns:
        Tensors shaped like `f(x)`.

    Examples:
        >>> f = lambda x: x[:, 0] * x[:, 1] ** 3
        >>> ops.convert_to_numpy(kgrad.ops.partial_derivative(f, [[1.0, 2.0]], (0, 1, 1))).tolist()
        [12.0]
    """
    subject, names = _with_names(f, x, feature_names)
    columns = as_along(along, names)
    if len(columns) > 1:
        warn_if_piecewise_linear(f)
    return derive(subject, [], Options(partials={"partial": columns}))["partial"]


def _over_columns(
    name: str, f: TensorFunction, x: Structure, columns: ColumnList, names: Sequence[str] | None
) -> Structure:
    subject, names = _with_names(f, x, names)
    return derive(subject, [name], Options(columns={name: numbered(columns, names)}))[name]


def _with_names(
    f: TensorFunction, x: Structure, names: Sequence[str] | None
) -> tuple[FunctionAtPoint, list[str] | None]:
    if is_frame(x):
        x, names = as_arrays(f, x), list(x.columns) if names is None else names
    subject = FunctionAtPoint.of_function(f, x)
    return subject, require_feature_names(names, static_size(floats_of(subject.x)))
