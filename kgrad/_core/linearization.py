"""One forward pass, from which derivatives are pulled back or pushed forward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running, tracing
from kgrad._core.structures import describe, float_positions, floats_of, replace_leaves
from kgrad._core.tensors import at_least_float32, dtype_of, is_float
from kgrad._core.types import Structure

# The largest upstream entry is brought to each of these in turn; float16 ends near 2**16.
_HALF_SCALES = (2.0**8, 2.0**15)


class OneWayError(ValueError):
    """The backward pass cannot be turned into a forward one."""


class Linearization:
    """`f(x) -> (y, aux)` at one point. Gradients travel as flat lists, one per float leaf.

    Args:
        variables: Also differentiated; their gradients follow those of `x`.
        half: Whether `f` computes in float16 inside, where small gradients underflow.
        no_path: Makes the error to raise if `y` does not depend on `x`. `None` accepts zeros.
    """

    def __init__(
        self,
        f: Callable[[Any], tuple[Any, Any]],
        x: Structure,
        *,
        variables: Sequence[keras.Variable] = (),
        half: bool = False,
        no_path: Callable[[], Exception] | None = None,
    ) -> None:
        self.x, self._no_path = x, no_path
        self._x_floats = float_positions(x)
        self.inputs = floats_of(x)
        self._sources = self.inputs + list(variables)
        masks = [get_mask(primal) for primal in self.inputs]
        layouts = []

        def flat(primals: list[Tensor]) -> tuple[list[Tensor], Any]:
            y, aux = f(replace_leaves(x, self._x_floats, map(with_mask, primals, masks)))
            layouts.append((tree.map_structure(lambda _: None, y), float_positions(y)))
            outputs = floats_of(y)
            if not outputs or not all(map(ops.is_tensor, outputs)):
                raise ValueError(
                    f"The function must return float tensors, made with `keras.ops`. It returned "
                    f"{describe(y)}, of type {type(y).__name__}."
                )
            others = [None if is_float(leaf) else leaf for leaf in tree.flatten(y)]
            return outputs, (others, [get_mask(output) for output in outputs], aux)

        for trace in running.traces:
            trace.has_derivatives = True
        with tracing(orders=1) as self.trace:
            self.outputs, self._pullback, extra = native.vjp(flat, self.inputs, variables)
        others, output_masks, self.aux = extra
        self._y_layout, self._y_floats = layouts[0]
        self.y = replace_leaves(
            tree.pack_sequence_as(self._y_layout, others),
            self._y_floats,
            map(with_mask, self.outputs, output_masks),
        )
        self._half = half or any(dtype_of(output) == "float16" for output in self.outputs)
        #: For each source, whether a path leads from it to `y`. Known after the first pull.
        self.connected = [True] * len(self._sources)

    def pull(self, upstreams: Sequence[Tensor | None]) -> list[Tensor]:
        """The vector-Jacobian product, with what float16 would flush to zero recovered."""
        gradients = self.plain_pull(upstreams)
        if not self._half or self.trace.nonlinear_rules:
            return gradients
        given = [
            ops.stop_gradient(at_least_float32(ops.zeros_like(y) if upstream is None else upstream))
            for upstream, y in zip(upstreams, self.outputs)
        ]
        largest = functools.reduce(ops.maximum, [ops.max(ops.abs(u)) for u in given])
        unit = ops.power(2.0, -ops.ceil(ops.log2(ops.maximum(largest, 1e-20))))
        best = [at_least_float32(gradient) for gradient in gradients]
        for scale in _HALF_SCALES:
            scaled = self.plain_pull([upstream * (unit * scale) for upstream in given])
            scaled = [at_least_float32(gradient) / (unit * scale) for gradient in scaled]
            best = [ops.where(ops.isfinite(new), new, old) for new, old in zip(scaled, best)]
        # Only the value is corrected, because a derivative through the scale would underflow.
        return [
            gradient + ops.stop_gradient(ops.cast(value, gradient.dtype) - gradient)
            for gradient, value in zip(gradients, best)
        ]

    def push(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """The Jacobian-vector product, as the pullback of the pullback.

        Native forward mode fails on custom rules, or ignores them.
        """
        return self.transposed().pull(tangents)

    def transposed(self) -> "Linearization":
        """The pullback, linearised in its upstream. Raises `OneWayError` if part would be lost."""
        if "_transposed" not in vars(self):
            self.trace.require_linear(
                "Forward mode", "Use `gradient` or `jacobian`, or a model without that rule."
            )
            lost = []

            def pull(upstreams: list[Tensor]) -> tuple[list[Tensor], None]:
                pulled = self.plain_pull(upstreams)
                lost.append(native.loses_upstream(self.plain_pull, upstreams, pulled))
                return pulled, None

            zeros = [ops.zeros_like(at_least_float32(output)) for output in self.outputs]
            transposed = Linearization(pull, zeros, half=self._half)
            if not self._is_adjoint(transposed) if lost[0] is None else lost[0]:
                raise OneWayError(
                    "Forward mode differentiates the backward pass in its upstream, and here a "
                    "rule hides that behind `stop_gradient` or NumPy. Use `gradient` or "
                    "`jacobian`, or find the rule with `kgrad.check_gradients(..., order=2)`."
                )
            self._transposed = transposed
        return self._transposed

    def _is_adjoint(self, transposed: "Linearization") -> bool:
        """Whether <u, J v> = <J' u, v> at random u and v."""
        random = np.random.default_rng(0)
        u, v = (
            [
                ops.convert_to_tensor(random.standard_normal(t.shape, "float32"), dtype_of(t))
                for t in each
            ]
            for each in (transposed.inputs, transposed.outputs)
        )
        pairs = zip(u + self.pull(u), transposed.pull(v) + [-each for each in v])
        # The random vectors only decide this test, and reach no result.
        with native.excusing_host_reads():
            products = [
                native.to_numpy(at_least_float32(a) * at_least_float32(b)).ravel() for a, b in pairs
            ]
        terms = np.concatenate(products).astype("float64")
        return not abs(terms.sum()) > 1e-3 * np.linalg.norm(terms)

    def like_x(self, values: Sequence[Any], *, drop_unconnected: bool = False) -> Structure:
        """One value per float input, in the structure of `x`, with `None` for the other leaves."""
        kept = [v if on or not drop_unconnected else None for v, on in zip(values, self.connected)]
        return replace_leaves(tree.map_structure(lambda _: None, self.x), self._x_floats, kept)

    def like_y(self, values: Sequence[Any]) -> Structure:
        return replace_leaves(self._y_layout, self._y_floats, values)

    def plain_pull(self, upstreams: Sequence[Tensor | None]) -> list[Tensor]:
        """The vector-Jacobian product in one pass. An upstream of `None` is zeros."""
        cast = [
            up if up is None else ops.cast(up, dtype_of(y))
            for up, y in zip(upstreams, self.outputs)
        ]
        gradients = self._pullback(cast)
        self.connected = [gradient is not None for gradient in gradients]
        # A function that takes derivatives may rightly be constant. Any other has lost its input.
        if self._no_path and not any(self.connected) and not self.trace.has_derivatives:
            raise self._no_path()
        return [
            ops.zeros_like(ops.convert_to_tensor(source)) if gradient is None else gradient
            for gradient, source in zip(gradients, self._sources)
        ]
