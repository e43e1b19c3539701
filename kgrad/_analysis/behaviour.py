"""What a model is found to do when it is tried on a few rows. Nothing here trusts its layers."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.cache import once_per_structure
from kgrad._analysis.samples import PROBE_ROWS, moved_weights, rows_like, stand_in_values, varied
from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._core.calling import call_model
from kgrad._core.linearization import Linearization
from kgrad._core.passes import tracing
from kgrad._core.state import isolated, on_the_side
from kgrad._core.structures import blank_like, floats_of, layout_of, replace_leaves, widened
from kgrad._core.tensors import at_least_float32, is_float
from kgrad._core.types import Structure
from kgrad._function.heads import Head, head_from_values
from kgrad._structure.layer_tree import uses_dtype


class OutputBehaviour(NamedTuple):
    head: Head = Head()
    #: What a row's result depends on besides that row: "nothing"; its "place" in the batch or in
    #: the data, as with noise or a state; the "others"; or, in its very shape, their "number".
    depends_on: str = "nothing"
    #: Whether the trial could tell. If not, it is made again on the next data.
    settled: bool = False

    @property
    def coupled(self) -> bool:
        return self.depends_on in ("others", "number")

    def require_own_rows(self, model: keras.Layer, what: str) -> None:
        if self.coupled:
            raise ValueError(
                f"{what} is defined for each example, but in model '{model.name}' the rows of a "
                "batch affect each other. `kgrad.ops.gradient` and `jvp` differentiate a batch as "
                "a whole; for `kgrad.ops.jacobian`, make the batch one example, as in "
                "`kgrad.ops.jacobian(lambda x: model(x[0])[None], x[None])`."
            )


class Behaviour(NamedTuple):
    #: For each leaf of the model's outputs. Empty if the model could not be tried.
    outputs: Sequence[OutputBehaviour] = ()
    #: The variables that one batch leaves changed for the next, and that matter to it.
    carried: Sequence[keras.Variable] = ()
    #: The structure of the outputs.
    layout: Structure = None

    @property
    def settled(self) -> bool:
        return all(output.settled for output in self.outputs)

    def of(self, position: int) -> OutputBehaviour:
        return self.outputs[position] if self.outputs else OutputBehaviour()


def try_model(model: keras.Layer, x: Structure, *, any_rows: bool = True) -> Behaviour:
    """Run the model on the arrays `x`. Unless it takes `any_rows`, only on batches of that size."""
    with contextlib.suppress(Exception):  # The moved rows may be outside what the model accepts.
        if (behaviour := _Trial(model, varied(x), any_rows).behaviour()).settled:
            return behaviour
    return _Trial(model, x, any_rows, moved=False).behaviour()


def behaviour_at(model: keras.Layer, x: Structure) -> Behaviour:
    """For the tensors `x`, which may be traced: the model is tried once, on rows like them."""
    shapes = [leaf.shape for leaf in tree.flatten(x) if leaf is not None]
    if not all(map(len, shapes)):
        return Behaviour()
    rows = shapes[0][0] if isinstance(shapes[0][0], int) else PROBE_ROWS

    def attempt() -> Behaviour:
        with isolated(stand_in_values(model)):
            with contextlib.suppress(Exception):
                return try_model(model, rows_like(x))
            with contextlib.suppress(Exception):  # The real call reports a real error.
                return try_model(model, rows_like(x, rows, unknown=rows), any_rows=False)
        return Behaviour()

    return once_per_structure(
        model, ("behaviour", layout_of(x)), lambda: outside_any_trace(attempt)
    )


def share_behaviour(model: keras.Layer, x: Structure, behaviour: Behaviour) -> None:
    """Spare `behaviour_at` its trial, after one on real data."""
    once_per_structure(model, ("behaviour", layout_of(x)), lambda: behaviour)


class _Trial:
    def __init__(
        self, model: keras.Layer, x: Structure, any_rows: bool, moved: bool = True
    ) -> None:
        self._model, self._x, self._any_rows, self._moved = model, x, any_rows, moved
        self._leaves = [leaf for leaf in tree.flatten(x) if leaf is not None]
        self._rows = len(self._leaves[0])
        self._program = native.brief_program()
        self._assigned: list[keras.Variable] = []
        self._stateful: list[keras.Variable] = []
        self._half = next((d for d in ("bfloat16", "float16") if uses_dtype(model, d)), None)
        self._outputs, self._gradients, self._state = self._run(range(self._rows))

    def behaviour(self) -> Behaviour:
        ends, every = (0, self._rows - 1), range(len(self._outputs))
        found = dict.fromkeys(every, "nothing")
        for row in ends if self._any_rows else ():
            outputs, gradients, _ = self._run([row, row])
            for at in every:
                if np.shape(outputs[at])[1:] != np.shape(self._outputs[at])[1:]:
                    found[at] = "number"
                elif self._differ(at, outputs, gradients, row, slice(None)):
                    found[at] = "place"
        # In a batch of the same size, a row at the same place draws the same noise.
        for row in ends if "place" in found.values() or not self._any_rows else ():
            outputs, gradients, _ = self._run([row] * self._rows)
            for at in every:
                if found[at] != "number" and self._differ(
                    at, outputs, gradients, row, slice(row, row + 1)
                ):
                    found[at] = "others"
        carried: list[keras.Variable] = []
        if self._assigned:
            self._stateful = self._assigned
            with isolated(zip(self._assigned, map(ops.convert_to_tensor, self._state))):
                again = self._run(range(self._rows))[0]
            for at in every:
                if not self._agree(again[at], self._outputs[at], self._outputs[at]):
                    carried = self._assigned
                    found[at] = "place" if found[at] == "nothing" else found[at]
        return Behaviour(
            [self._describe(at, found[at]) for at in every],
            carried,
            self._layout,
        )

    def _describe(self, at: int, depends_on: str) -> OutputBehaviour:
        if (y := self._outputs[at]) is None:
            return OutputBehaviour(Head("plain"), settled=True)
        head, settled = head_from_values(y, self._half, self._moved)
        if not settled and head.kind == "plain":  # If the rows do not move it, the weights may.
            others = [outputs[at] for outputs in self._with_other_weights]
            head = head_from_values(np.concatenate([y, *others]), self._half, self._moved)[0]
        if not np.isfinite(y).any() and depends_on == "nothing":
            depends_on = "place"  # Nothing was seen, so padding must not be risked.
        return OutputBehaviour(head, depends_on, settled)

    @functools.cached_property
    def _with_other_weights(self) -> list[list[Any]]:
        results = []
        for seed in range(3):
            with isolated(moved_weights(self._model, seed)):
                results.append(self._run(range(self._rows))[0])
        return results

    def _differ(
        self, at: int, outputs: list[Any], gradients: list[Any], row: int, part: slice
    ) -> bool:
        if self._outputs[at] is None:
            return False
        pairs = [(outputs[at], self._outputs[at]), *zip(gradients, self._gradients)]
        return not all(self._agree(new[part], old[row], old) for new, old in pairs)

    def _agree(self, first: np.ndarray | None, second: np.ndarray, every: np.ndarray) -> bool:
        if first is None:
            return True
        finite = np.where(np.isfinite(every), every, 0)
        rounding = {None: 4e-6, "float16": 8e-3, "bfloat16": 6e-2}[self._half]
        allowed = 1e-4 * np.ptp(finite, axis=0).max(initial=0) + rounding * np.abs(finite).max(
            initial=0
        )
        return bool(np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True).all())

    def _run(self, rows: Iterable[int]) -> tuple[list[Any], list[Any], list[Any]]:
        """The outputs that have rows, the input gradients if they need a look, and the state."""
        chosen = list(rows)
        arrays = [leaf[chosen] for leaf in self._leaves]
        # A recurrent layer's state is not among the model's variables.
        variables = list({id(v): v for v in (*self._model.variables, *self._stateful)}.values())
        with native.unchecked():
            results = self._program(
                lambda tensors: on_the_side(self._model, lambda: self._pass(tensors)),
                variables,
                arrays,
            )
        outputs, gradients, state = tree.map_structure(
            lambda t: t if t is None else native.to_numpy(t), results
        )
        return (
            [None if y is None or y.shape[:1] != (len(chosen),) else y for y in outputs],
            gradients,
            state,
        )

    def _pass(self, tensors: list[Tensor]) -> list[list[Any]]:
        given = [at for at, leaf in enumerate(tree.flatten(self._x)) if leaf is not None]
        x = replace_leaves(self._x, given, tensors)
        with isolated() as scope, tracing(checking=True) as trace:
            structured = call_model(self._model, x, False)
        self._layout, outputs = blank_like(structured), tree.flatten(structured)
        self._assigned = scope.assigned
        gradients = []
        if trace.has_foreign_rules and floats_of(x) and floats_of(outputs):
            # A rule may mix the rows where the forward pass does not.
            with contextlib.suppress(NotImplementedError), isolated(), tracing(checking=True):
                linearized = Linearization(lambda v: (call_model(self._model, v, False), None), x)
                gradients = widened(linearized.pull([ops.sin(y) for y in linearized.outputs]))
        return [
            [at_least_float32(y) if is_float(y) else None for y in outputs],
            gradients,
            scope.effects()[0],
        ]
