"""What the attributions share: their defaults, and their way through the data."""

import copy
import dataclasses
from collections.abc import Callable

import keras

from kgrad._analysis.classifiers import warn_of_sum
from kgrad._attributions.text import token_embedding, token_reader
from kgrad._core.types import Data, Structure
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch
from kgrad._engine.query import Query
from kgrad._function.selection import Selection
from kgrad._function.targets import Target


class Explanation(Query):
    """By default, `wrt` is the token embedding and the target the predicted class."""

    def __init__(
        self,
        model: keras.Layer,
        x: Data,
        selection: Selection,
        batching: Batching,
        *,
        complete: Callable[[Query, Selection], Selection] | None = None,
    ) -> None:
        super().__init__(model, x, selection, batching, complete=complete or _with_embedding)
        if selection.target.kind == "default" and self.survey.output.size > 1:
            if self.survey.head == "logits" or (
                self.survey.head == "sigmoid" and self.function.logit_positions
            ):
                self.select(
                    dataclasses.replace(self.function.selection, target=Target("predicted"))
                )
            elif self.survey.head in ("plain", "sigmoid"):
                warn_of_sum(self.model, of_logits=False)
        #: The batches of tokens that went by, if there is a tokenizer to spell them.
        self.texts: list[Structure] = []
        self.read_tokens = self.remember("tokens", lambda: token_reader(self.model))

    def noting(self, batch: Batch) -> Batch:
        if self.read_tokens is not None:
            self.texts.append(copy.deepcopy(batch.x))
        return batch


def _with_embedding(query: Query, selection: Selection) -> Selection:
    return (
        selection
        if selection.wrt is not None
        else dataclasses.replace(selection, wrt=token_embedding(query))
    )
