"""Derivatives of each example's outputs with respect to its own inputs.

The first axis is the batch. That rows are independent is the caller's promise: it lets one
pullback serve every row. Inside, inputs and outputs are flattened to matrices.
"""

import contextlib

from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization, OneWayError
from kgrad._core.structures import describe
from kgrad._core.tensors import as_matrix, example_size, require_known, split_axis, static_size

#: How many directions are vectorised together.
CHUNK = 128


def jacobian_matrix(linearized: Linearization) -> Tensor:
    """`(batch, outputs, inputs)`, by whichever direction needs fewer passes."""
    require_rows(linearized.inputs + linearized.outputs, "The output, like `x`,")
    inputs, outputs = static_size(linearized.inputs), static_size(linearized.outputs)
    # A push costs about two pulls.
    if inputs and (not outputs or 2 * inputs < outputs) and not linearized.trace.nonlinear_rules:
        # Not every backward pass can be differentiated; the other direction needs no such thing.
        with contextlib.suppress(LookupError, NotImplementedError, RuntimeError, ValueError):
            return ops.transpose(_stack(linearized.transposed(), inputs), (1, 2, 0))
    return ops.transpose(_stack(linearized, require_known(outputs)), (1, 0, 2))


def jacobian_trace(
    linearized: Linearization, matrix: Tensor | None, columns: list[int] | None
) -> Tensor:
    """`(batch,)`, from the Jacobian `matrix` if there is one, else without forming it.

    Output k is paired with input `columns[k]`; by default with input k.
    """
    require_rows(linearized.inputs + linearized.outputs, "The output, like `x`,")
    size = example_size(linearized.outputs)
    if size != static_size(linearized.inputs) if columns is None else size < len(columns):
        raise ValueError(
            "A divergence needs as many outputs as inputs per example, or an output for each of "
            f"`columns`. Received: input {describe(linearized.inputs)}, output "
            f"{describe(linearized.outputs)}, columns={columns}"
        )
    paired = list(range(size)) if columns is None else columns
    if matrix is not None:
        pairs = ops.one_hot(
            ops.convert_to_tensor(paired, "int32"), matrix.shape[2], dtype=matrix.dtype
        )
        return ops.sum(matrix[:, : len(paired)] * pairs, axis=(1, 2))
    chosen = ops.convert_to_tensor(paired, "int32")

    def slope(at: Tensor) -> Tensor:
        return _entry(_pull_entry(linearized, at), _entry(chosen, at))

    return ops.sum(native.map_range(slope, len(paired), CHUNK), axis=0)


def _pull_entry(linearization: Linearization, index: Tensor) -> Tensor:
    """The gradient of output number `index` of every row, as a matrix."""
    zeros = ops.zeros_like(as_matrix(linearization.outputs))
    upstream = zeros + ops.cast(ops.arange(zeros.shape[1], dtype="int32") == index, zeros.dtype)
    return as_matrix(linearization.pull(split_axis(upstream, 1, linearization.outputs)))


def _stack(linearization: Linearization, count: int) -> Tensor:
    return native.map_range(lambda index: _pull_entry(linearization, index), count, CHUNK)


def laplacian_matrix(of_jacobian: Linearization, columns: list[int]) -> Tensor:
    """The Laplacian of each output, from a linearization of the `(batch, out, in)` Jacobian."""
    _, outputs, inputs = of_jacobian.y.shape
    chosen = ops.convert_to_tensor(columns, "int32")
    try:
        # With one output the Hessian's rows are pulls. With more, one push serves them all.
        source = of_jacobian if outputs == 1 else of_jacobian.transposed()
    except OneWayError:
        hessian = ops.reshape(jacobian_matrix(of_jacobian), (-1, outputs, inputs, inputs))
        return sum(hessian[:, :, column, column] for column in columns)

    def unmixed(position: Tensor) -> Tensor:
        column = _entry(chosen, position)
        return _entry(ops.reshape(_pull_entry(source, column), (-1, outputs, inputs)), column)

    return ops.sum(native.map_range(unmixed, len(columns), CHUNK), axis=0)


def push_by_pulls(linearized: Linearization, tangents: list[Tensor], by_rows: bool) -> list[Tensor]:
    """The Jacobian-vector product from a pull for each output, of one row if `by_rows`."""

    def rows(tensors: list[Tensor]) -> list[Tensor]:
        return tensors if by_rows else [ops.expand_dims(tensor, 0) for tensor in tensors]

    def unrows(tensors: list[Tensor]) -> list[Tensor]:
        return tensors if by_rows else [tensor[0] for tensor in tensors]

    outputs, direction = rows(linearized.outputs), as_matrix(rows(tangents))
    zeros, count = ops.zeros_like(as_matrix(outputs)), example_size(outputs)

    def change(index: Tensor) -> Tensor:
        upstream = zeros + ops.cast(ops.arange(count, dtype="int32") == index, zeros.dtype)
        pulled = linearized.pull(unrows(split_axis(upstream, 1, outputs)))
        return ops.sum(as_matrix(rows(pulled)) * direction, axis=1)

    return unrows(split_axis(ops.transpose(native.map_range(change, count, CHUNK)), 1, outputs))


def _entry(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[..., index]`, in a form that vectorises everywhere."""
    flags = ops.arange(tensor.shape[-1], dtype="int32") == index
    return ops.sum(ops.where(flags, tensor, ops.zeros_like(tensor)), axis=-1)


def require_rows(tensors: list[Tensor], what: str) -> None:
    rows = {tensor.shape[0] for tensor in tensors if len(tensor.shape)} - {None}
    if len(rows) > 1 or not all(len(tensor.shape) for tensor in tensors):
        raise ValueError(
            f"{what} must have one row per example on its first axis. For one example add that "
            f"axis with `x[None]`; for a scalar use `gradient`. Received: {describe(tensors)}"
        )
