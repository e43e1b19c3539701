"""A query of each example's own data loss."""

import keras

from kgrad._backend import Tensor
from kgrad._backend.keras_internals import compiled_loss_arguments
from kgrad._core.structures import layout_of
from kgrad._core.types import Data, LossLike, Structure
from kgrad._data.preprocessing import targets_for
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch
from kgrad._engine.query import Query
from kgrad._function.loss import DataLoss
from kgrad._function.selection import Selection
from kgrad._structure.layer_tree import forward_model, unwrap


class LossQuery(Query):
    def __init__(
        self,
        model: keras.Layer,
        x: Data,
        y: Data,
        loss: LossLike,
        sample_weight: Data,
        selection: Selection,
        batching: Batching,
        *,
        of_weights: bool = False,
    ) -> None:
        super().__init__(
            model, x, selection, batching, targets=(y, sample_weight), of_weights=of_weights
        )
        owner = model if getattr(model, "loss", None) is not None else forward_model(unwrap(model))
        if loss is None and getattr(owner, "loss", None) is None:
            raise ValueError(
                f"Model '{model.name}' has no loss. Compile it with one, or pass `loss`."
            )
        if self.source.first_targets[0] is None:
            raise ValueError(
                "The loss needs targets. Pass `y`, or a data set that gives `(x, y)`. Received: "
                "y=None"
            )
        self.rows.require_own_rows(self.model, "The loss of an example")
        self._loss = owner if loss is None else loss
        #: Identifies the loss, for the key of a kernel.
        self.loss_key = (
            loss is None,
            self.key_of(compiled_loss_arguments(owner) if loss is None else loss),
            layout_of(self.source.first_targets),
        )

    def losses(self, batch: Batch, outputs: Structure) -> Tensor:
        """In a kernel, `(rows,)`."""
        return self.data_loss(batch).per_example(self.function, outputs)

    def data_loss(self, batch: Batch) -> DataLoss:
        y, sample_weight = targets_for(self.model, batch.x, *batch.argument)
        return DataLoss(y, self._loss, sample_weight)
