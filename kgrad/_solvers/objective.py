"""The loss that `evaluate` reports, as a function of one vector of weights."""

import math
from collections.abc import Callable

import numpy as np
from keras import ops

from kgrad._backend import Tensor
from kgrad._backend.interface import Program
from kgrad._core.plain_layers import first_order
from kgrad._core.state import isolated, run_program
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure, TensorFunction
from kgrad._engine.programs import program_for
from kgrad._engine.query import Batch
from kgrad._function.loss import total_loss
from kgrad._operators.weight_pass import WeightPass
from kgrad._solvers.evaluation import Evaluation
from kgrad._solvers.terms import LossTerms
from kgrad._structure.inputs import float_dtype
from kgrad._structure.layer_tree import uses_dtype

CONVERGED = "no step lowers the loss any further"
NOT_FINITE = "the loss or its gradient is not finite, however short the step"


class Objective:
    """The loss and its gradient at any weights. The model's own change only in `assign_best`."""

    def __init__(self, data: Evaluation) -> None:
        self.model, self.chunks, self._shares = data.model, data.chunks, data.shares
        model = self.model
        self.weights = list(model.trainable_weights)
        self.dtype, self._terms = float_dtype(model), LossTerms(model)
        self._program = program_for(model)
        #: Where each weight ends in the vector.
        self.ends = np.cumsum([math.prod(weight.shape) for weight in self.weights])
        self.start_afresh()

    def start_afresh(self) -> None:
        #: The weights with the lowest finite loss so far, and that loss.
        self.best, self.lowest = self.present(), math.inf

    def present(self) -> np.ndarray:
        """The weights that the model holds."""
        return np.concatenate([w.numpy().ravel() for w in self.weights], dtype="float64")

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient."""

        def kernel(batch: Batch) -> Structure:
            flat, shares = batch.shared
            return self.differentiate(lambda: self.loss(batch, shares), flat)

        results = [self.run(self._program, kernel, at, vector) for at in range(len(self.chunks))]
        loss, gradient = (np.sum(each, axis=0, dtype="float64") for each in zip(*results))
        self.note(vector, float(loss), gradient)
        return float(loss), gradient

    def note(self, vector: np.ndarray, loss: float, gradient: np.ndarray) -> None:
        finite = math.isfinite(loss) and np.isfinite(gradient).all()
        if not finite and self.lowest == math.inf:
            raise ValueError(
                f"The loss or its gradient is not finite at the start; the loss is {loss}. Look "
                "for NaN in the data, and for a square root, logarithm or division at zero."
            )
        if finite and loss < self.lowest and np.isfinite(vector).all():
            self.best, self.lowest = vector.copy(), loss

    def assign_best(self) -> None:
        for weight, part in zip(
            self.weights, np.split(self.best.astype(self.dtype), self.ends[:-1])
        ):
            weight.assign(ops.convert_to_tensor(part.reshape(weight.shape), weight.dtype))

    def run(
        self,
        program: Program,
        kernel: TensorFunction,
        at: int,
        vector: np.ndarray,
        *shared: Structure,
    ) -> Structure:
        """Run `kernel` on chunk number `at`.

        In its batch, `shared` holds the weights, what each term of this chunk counts for, and then
        the further arguments.
        """
        shares = None if self._shares is None else self._shares[at].astype(self.dtype)
        with np.errstate(over="ignore"):
            batch = self.chunks[at]._replace(shared=[vector.astype(self.dtype), shares, *shared])
        return run_program(program, kernel, self.model.variables, batch)

    def differentiate(self, f: Callable[..., Tensor], flat: Tensor, *inputs: Tensor) -> Structure:
        """In a kernel, `f(*inputs)` at the weights `flat`, and its gradients in them and `flat`."""
        parts = ops.split(flat, self.ends[:-1].tolist()) if len(self.ends) > 1 else [flat]
        values = [ops.cast(ops.reshape(p, w.shape), w.dtype) for p, w in zip(parts, self.weights)]
        with isolated(zip(self.weights, values)) as scope, first_order():
            run = WeightPass(
                lambda *given: ([f(*given)], None),
                self.weights,
                inputs,
                half=uses_dtype(self.model, "float16"),
                finds_detours=False,
            )
            found = run.pull([ops.ones_like(run.y[0])], is_last=True)
        own = set(map(id, self.model.variables))
        reads = (v for key, v in scope.reads.items() if key not in own)
        if strays := [v.path for v in reads if v.trainable and is_float(v)]:
            raise ValueError(
                f"The loss reads the trainable variable(s) {strays[:5]}, which are no weights of "
                f"model '{self.model.name}', and so would not be fitted. Make each a weight of a "
                "layer, with `add_weight`. If it is meant to stay as it is, give it "
                "`trainable=False`."
            )
        if all(gradient is None for gradient in found):
            raise ValueError("The loss does not depend differentiably on any trainable weight.")
        gradients = [
            ops.zeros_like(like) if g is None else ops.cast(ops.ravel(g), flat.dtype)
            for g, like in zip(found, [*inputs, *parts])
        ]
        return run.y[0], *gradients[: len(inputs)], ops.concatenate(gradients[len(inputs) :])

    def loss(
        self, batch: Batch, shares: Tensor | None, edit: TensorFunction = lambda y: y
    ) -> Tensor:
        """In a kernel, what one chunk adds to the loss."""
        if shares is None:
            return total_loss(self.model, batch.x, *batch.argument, training=False, edit=edit)
        return ops.sum(self._terms(batch, edit)[0] * shares)
