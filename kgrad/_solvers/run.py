"""One run of `minimize`: a solver's iterations between the callbacks, which may change the loss."""

import math
import warnings

import keras

from kgrad._backend.keras_internals import resumed_epoch
from kgrad._engine.query import Batch
from kgrad._solvers.changes import Change
from kgrad._solvers.evaluation import Evaluation, has_own_step
from kgrad._solvers.lbfgs import Lbfgs
from kgrad._solvers.levenberg_marquardt import LevenbergMarquardt
from kgrad._solvers.objective import Objective
from kgrad._solvers.reporting import Reporter

Solver = Lbfgs | LevenbergMarquardt
_LIMIT = "`max_iterations` was reached"


class _Stop(Exception):
    """Ends a solver from inside. Its message is the reason."""


class _Restart(Exception):
    """Ends a solver whose loss is no longer the one to minimise."""


class Run:
    """Making one refuses what cannot be minimised, and changes nothing."""

    def __init__(
        self,
        model: keras.Model,
        training: Batch,
        validation: Batch | None,
        method: type[Solver],
        batch_size: int | None,
    ) -> None:
        self._model, self._data = model, (training, validation)
        self._method, self._batch_size = method, batch_size
        self._prepare()

    def __call__(self, reporter: Reporter, max_iterations: int) -> tuple[int, str]:
        """Return the number of iterations, counting those of a backup, and the reason to stop."""
        self._reporter, self._limit = reporter, max_iterations
        try:
            with resumed_epoch(self._model) as first:
                change = reporter.begin()
                self._done = first()
            if self._done >= max_iterations:
                self._adopt(change)
                return self._done, _LIMIT
            self._adopt(change | reporter.begin_iteration(self._done, self._training.chunks))
            while True:
                self._solve()
        except _Stop as stop:
            return self._done, str(stop)
        finally:
            self._objective.assign_best()

    def _prepare(self) -> None:
        model, (training, validation) = self._model, self._data
        self._training = Evaluation(model, training, self._batch_size)
        self._validation = validation and Evaluation(model, validation, self._batch_size)
        _require_free_weights(model)
        self._objective = Objective(self._training)
        self._solver = self._method(self._objective, self._batch_size)
        if has_own_step(model):
            _require_same_loss(model, self._training().get("loss"), self._objective.lowest)

    def _adopt(self, change: Change) -> None:
        """Go on from the model as it is now."""
        #: Whether this iteration began with another loss than the one before it had.
        self._is_new = bool(change)
        if change:
            self._objective.start_afresh()
        if Change.CODE in change:
            self._prepare()
        elif change:
            self._solver.restart()

    def _solve(self) -> None:
        """Run the solver until it ends, or until the loss changes."""
        try:
            reason = self._solver.solve(self._next_iteration)
            # This iteration found no step. The run goes on only if the loss is still changing.
            self._next_iteration(reason)
        except _Restart:
            return

    def _next_iteration(self, reason: str | None = None) -> None:
        objective, reporter = self._objective, self._reporter
        objective.assign_best()
        logs = self._training() if self._training.is_needed else {}
        logs["loss"] = objective.lowest
        change = self._keeping_weights(reporter.end_iteration(self._done, logs, self._validation))
        self._done += 1
        if self._model.stop_training:
            raise _Stop("a callback asked for it")
        if reason is not None and not (change or self._is_new):
            raise _Stop(reason)
        if self._done == self._limit:
            raise _Stop(_LIMIT)
        change |= self._keeping_weights(reporter.begin_iteration(self._done, self._training.chunks))
        self._adopt(change)
        if change:
            raise _Restart

    def _keeping_weights(self, change: Change) -> Change:
        if Change.WEIGHTS in change:
            warnings.warn(
                "A callback changed the trainable weights between two iterations. `minimize` "
                "refuses that change and puts its own weights back, since it follows only steps "
                "that lower the loss. Build a constraint into the layer, or use `fit`.",
                RuntimeWarning,
                stacklevel=2,
            )
            self._objective.assign_best()
        return change & ~Change.WEIGHTS


def _require_free_weights(model: keras.Model) -> None:
    if not model.trainable_weights:
        raise ValueError(f"Model '{model.name}' has no trainable weights. Unfreeze some.")
    if bound := [w.path for w in model.trainable_weights if w.constraint is not None]:
        raise ValueError(
            f"`minimize` cannot keep the constraints of {bound[:10]}. Build them into the layer, "
            "as with a softplus for a positive weight, or use `fit`."
        )


def _require_same_loss(model: keras.Model, logged: float | None, computed: float) -> None:
    if logged is not None and not math.isclose(logged, computed, rel_tol=1e-2, abs_tol=1e-12):
        raise ValueError(
            f"The `test_step` of model '{model.name}' logs the loss {logged:g}, but `minimize` "
            f"can follow only its `compute_loss`, which gives {computed:g}. Compute the loss there."
        )
