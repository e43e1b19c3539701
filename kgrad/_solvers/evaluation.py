"""What `evaluate` would log for all rows as one batch, computed a chunk at a time."""

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.dry_runs import dry_run
from kgrad._backend.keras_internals import compiled_loss, undivided
from kgrad._backend.keras_scopes import Scope
from kgrad._core.lazy import lazy
from kgrad._core.masks import with_mask
from kgrad._core.state import run_program
from kgrad._core.types import Shape, Structure, TensorFunction
from kgrad._engine.programs import program_for
from kgrad._engine.query import Batch
from kgrad._function.loss import total_loss
from kgrad._solvers.chunks import require_rows_of_outputs, split
from kgrad._solvers.terms import LossTerms, Measurement, compiled_metrics, not_in_parts
from kgrad._structure.tasks import preprocessor_of


class Evaluation:
    """Data in chunks, and its logs at the model's present weights. It changes no seed or state."""

    def __init__(self, model: keras.Model, whole: Batch, batch_size: int | None) -> None:
        self.model, self._whole, self.chunks = model, whole, split(whole, batch_size)
        self._terms = LossTerms(model)
        self._measuring, self._logging = program_for(model), program_for(model)
        #: What each term of the loss counts for, `(chunks, terms)`; `None` for a single chunk.
        self.shares: np.ndarray | None = None
        require_rows_of_outputs(model, self.chunks[0])
        # This builds the model, its loss and its metrics, and finds what does not fit them.
        logs = _logs_of_one_batch(model, self.chunks[0])
        #: Whether the logs tell or check anything beyond the loss that a solver computes.
        self.is_needed = len(logs) > 1 or has_own_step(model)
        if len(self.chunks) == 1:
            return
        if has_own_step(model):
            raise ValueError(
                f"Model '{model.name}' has its own `test_step`, whose logs cannot be put together "
                "from batches. Leave `batch_size` out."
            )
        counts = np.array([each.counts for each in self._measure()], "float64")
        shares = self._terms.shares(whole, self.chunks, counts)
        self._is_unknown, self._shares = np.isnan(shares[0]), np.nan_to_num(shares)
        self.shares = self._shares[:, : shares.shape[1] - len(self._terms.tracked)]
        # With Keras's own `compute_loss` the last term is always zero, so it needs no watching.
        is_stock = type(model).compute_loss is keras.Model.compute_loss
        self.is_needed |= self._is_unknown[: self.shares.shape[1] - is_stock].any()
        self._has_metrics = len(logs) > 1
        self()

    def __call__(self) -> dict[str, float]:
        if has_own_step(self.model):
            return _logs_of_one_batch(self.model, self._whole)
        if self.shares is None:
            return self._logs(self._log_whole, self._whole)
        found = self._measure()
        values, terms = np.array([each.values for each in found], "float64"), self.shares.shape[1]
        if values[:, self._is_unknown].any():
            raise not_in_parts(self.model)
        loss = {"loss": float((values[:, :terms] * self.shares).sum())}
        if not self._has_metrics:
            return loss
        states = [
            _weighted_sum(parts, shares)
            for parts, shares in zip(zip(*(each.states for each in found)), self._shares.T[terms:])
        ]
        batch = self._whole._replace(shared=[states, *self._joined(found)])
        return self._logs(self._log_joined, batch) | loss

    def _logs(self, kernel: TensorFunction, batch: Batch) -> dict[str, float]:
        logs = run_program(self._logging, kernel, self.model.variables, batch)
        return {name: value.item() if value.size == 1 else value for name, value in logs.items()}

    def _log_whole(self, batch: Batch) -> Structure:
        """A kernel. Keras's own compiled step would not notice that the loss has changed."""
        seen: list[Structure] = []

        def noting(outputs: Structure) -> Structure:
            seen.append(outputs)
            return outputs

        with Scope():
            self.model.reset_metrics()
            loss = total_loss(self.model, batch.x, *batch.argument, training=False, edit=noting)
            return self._metrics(batch, seen[0]) | {"loss": loss}

    def _measure(self) -> list[Measurement]:
        measure, variables = self._terms.measure, self.model.variables
        return [run_program(self._measuring, measure, variables, each) for each in self.chunks]

    def _log_joined(self, batch: Batch) -> Structure:
        """A kernel. The compiled metrics see all rows at once, so they need not be means."""
        model, (states, outputs, masks) = self.model, batch.shared
        y_pred = tree.pack_sequence_as(outputs, list(map(with_mask, tree.flatten(outputs), masks)))
        with Scope():
            model.reset_metrics()
            for variable, state in zip(self._terms.tracked, states):
                variable.assign(state)
            y, sample_weight = batch.argument
            if (loss := compiled_loss(model)) is not None and compiled_metrics(model):
                loss(y, y_pred, sample_weight)
            return self._metrics(batch, y_pred)

    def _metrics(self, batch: Batch, y_pred: Structure) -> Structure:
        logs = self.model.compute_metrics(batch.x, batch.argument[0], y_pred, batch.argument[1])
        return {name: ops.convert_to_tensor(value) for name, value in logs.items()}

    def _joined(self, found: list[Measurement]) -> tuple[Structure, list[np.ndarray | None]]:
        """The outputs of all rows, and their masks."""
        outputs, masks = [], []
        for at, shape in enumerate(self._shapes):
            parts = [(tree.flatten(each.outputs)[at], each.masks[at]) for each in found]
            if shape and shape[0] < len(parts):  # These rows went whole into each chunk.
                parts = parts[:1]
            values, flags = zip(*parts)
            if not shape or (sum(map(len, values)), *values[0].shape[1:]) != shape:
                raise not_in_parts(self.model)
            outputs.append(np.concatenate(values))
            masks.append(None if flags[0] is None else np.concatenate(flags))
        return tree.pack_sequence_as(found[0].outputs, outputs), masks

    @lazy
    def _shapes(self) -> list[Shape]:
        shapes: list[Shape] = []

        def note(x: Structure) -> None:
            shapes.extend(tuple(y.shape) for y in tree.flatten(self.model(x, training=False)))

        dry_run(note, self._whole.x)
        return shapes


def has_own_step(model: keras.Model) -> bool:
    home = getattr(model.test_step, "__module__", "")
    return not home.startswith(("keras.", "kgrad."))


def _weighted_sum(parts: tuple[np.ndarray, ...], shares: np.ndarray) -> np.ndarray:
    total = np.tensordot(shares, parts, 1)
    return np.asarray(total if parts[0].dtype.kind == "f" else total.round(), parts[0].dtype)


def _logs_of_one_batch(model: keras.Model, batch: Batch) -> dict[str, float]:
    # A task's own method would preprocess the rows a second time.
    owner = type(model) if preprocessor_of(model) is None else keras.Model
    state = [(variable, variable.numpy()) for variable in model.non_trainable_variables]
    model.reset_metrics()
    try:
        with undivided(model, (batch.x, *batch.argument)):
            return owner.test_on_batch(model, batch.x, *batch.argument, return_dict=True)
    finally:
        for variable, value in state:
            variable.assign(value)
