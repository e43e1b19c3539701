"""One forward pass, from which derivatives are pulled back or pushed forward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._backend.missing import MissingDerivativeError, missing_derivative, pullbacks
from kgrad._core.half import noting_half, recovered_pull
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running, tracing
from kgrad._core.plain_layers import first_order, inner_pass
from kgrad._core.structures import (
    describe,
    float_positions,
    floats_of,
    leaves_of,
    map_present,
    replace_leaves,
)
from kgrad._core.tensors import at_least_float32, dtype_of, is_float
from kgrad._core.types import Structure


class OneWayError(ValueError):
    """The backward pass cannot be turned into a forward one."""


class Linearization:
    """`f(x) -> (y, aux)` at one point. Gradients travel as flat lists, one per float leaf.

    Args:
        variables: Also differentiated; their gradients follow those of `x`.
        half: Whether `f` computes in float16 inside, where small gradients underflow. With
            `None`, that is seen from the layers that run.
        apart: Whether the outputs will be pulled back one at a time.
        no_path: Makes the error to raise if `y` does not depend on `x`. `None` accepts zeros.
    """

    def __init__(
        self,
        f: Callable[[Any], tuple[Any, Any]],
        x: Structure,
        *,
        variables: Sequence[keras.Variable] = (),
        half: bool | None = False,
        apart: bool = False,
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
            layouts.append((map_present(lambda _: None, y), float_positions(y)))
            outputs = floats_of(y)
            if not outputs or not all(map(ops.is_tensor, outputs)):
                raise ValueError(
                    f"The function must return float tensors, made with `keras.ops`. It returned "
                    f"{describe(y)}, of type {type(y).__name__}."
                )
            others = [None if is_float(leaf) else leaf for leaf in leaves_of(y)]
            return outputs, (others, [get_mask(output) for output in outputs], aux)

        for trace in running.traces:
            trace.has_derivatives = True
        if half is None:
            noting_half.install()
        earlier, vjp = pullbacks.count, native.vjp_apart if apart else native.vjp
        with _refusing(lambda: pullbacks.order_since(earlier) + 1), inner_pass():
            with tracing(orders=1, half=half, of_weights=bool(variables)) as self.trace:
                self.outputs, self._pullback, extra = vjp(flat, self.inputs, variables)
            self._order = pullbacks.order_since(earlier) + 1
        others, output_masks, self.aux = extra
        self._y_layout, self._y_floats = layouts[0]
        self.y = replace_leaves(
            replace_leaves(self._y_layout, range(len(others)), others),
            self._y_floats,
            map(with_mask, self.outputs, output_masks),
        )
        #: Whether a pull runs at several scales, because float16 takes part.
        self.is_scaled = self.trace.half or any(
            dtype_of(output) == "float16" for output in self.outputs
        )
        #: For each source, whether a path leads from it to `y`. Known after the first pull.
        self.connected = [True] * len(self._sources)
        #: For each source, whether the next pulls need its gradient. `None` stands for all.
        self.wanted: Sequence[bool] | None = None

    def pull(self, upstreams: Sequence[Tensor | None]) -> list[Tensor]:
        """The vector-Jacobian product, with what float16 would flush to zero recovered."""
        if not self.is_scaled or self.trace.nonlinear_rules:
            return self.plain_pull(upstreams)
        is_nested = any(trace.half for trace in running.traces)
        given = [
            ops.zeros_like(y) if upstream is None else upstream
            for upstream, y in zip(upstreams, self.outputs)
        ]
        of_weights = len(self._sources) > len(self.inputs)
        return recovered_pull(self.plain_pull, given, is_nested=is_nested, of_weights=of_weights)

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
            transposed = Linearization(pull, zeros, half=self.is_scaled)
            if not self._is_adjoint(transposed) if lost[0] is None else lost[0]:
                raise OneWayError(
                    "Forward mode needs the derivative of each rule in its upstream, but a rule "
                    "passes its upstream through `stop_gradient` or NumPy. Use `gradient` or "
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
        with native.full_precision():
            pairs = zip(u + self.pull(u), transposed.pull(v) + [-each for each in v])
        terms = ops.concatenate(
            [ops.ravel(at_least_float32(a) * at_least_float32(b)) for a, b in pairs]
        )
        # Scaled to at most one, the terms neither overflow nor underflow when they are squared.
        terms = ops.divide_no_nan(terms, ops.max(ops.abs(terms)))
        return not native.holds_anywhere(ops.abs(ops.sum(terms)) > 1e-3 * ops.norm(terms))

    def like_x(self, values: Sequence[Any], *, drop_unconnected: bool = False) -> Structure:
        """One value per float input, in the structure of `x`, with `None` for the other leaves."""
        kept = [v if on or not drop_unconnected else None for v, on in zip(values, self.connected)]
        return replace_leaves(map_present(lambda _: None, self.x), self._x_floats, kept)

    def like_y(self, values: Sequence[Any]) -> Structure:
        return replace_leaves(self._y_layout, self._y_floats, values)

    def plain_pull(self, upstreams: Sequence[Tensor | None]) -> list[Tensor]:
        """The vector-Jacobian product in one pass. An upstream of `None` is zeros."""
        cast = [
            up if up is None else ops.cast(up, dtype_of(y))
            for up, y in zip(upstreams, self.outputs)
        ]
        with _refusing(lambda: self._order), first_order(False):  # A rule may make any pass.
            gradients = self._pullback(cast, self.wanted)
        pullbacks.note(self._order)
        self.connected = [gradient is not None for gradient in gradients]
        # A function that takes derivatives may rightly be constant. Any other has lost its input.
        if self._no_path and not any(self.connected) and not self.trace.has_derivatives:
            raise self._no_path()
        return [
            ops.zeros_like(ops.convert_to_tensor(source)) if gradient is None else gradient
            for gradient, source in zip(gradients, self._sources)
        ]


@contextlib.contextmanager
def _refusing(order: Callable[[], int]) -> Iterator[None]:
    """Turn a framework's error for a derivative that it lacks into one that says what to do."""
    try:
        yield
    except MissingDerivativeError:
        raise
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        if (op := native.lacking_op(error)) is None:
            raise
        wanted = order() + sum(trace.orders for trace in running.traces)
        raise missing_derivative(op, wanted) from error
