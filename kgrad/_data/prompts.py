"""A causal language model as queries see it: a function from a prompt to the next token."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.attachments import attachments
from kgrad._core.calling import call_model
from kgrad._core.protocols import Adds, Wraps
from kgrad._core.taps import call_tap, tapped
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import unwrap
from kgrad._structure.linear_heads import is_in_reverse, is_reversible
from kgrad._structure.tasks import is_causal


class Prompted(keras.Layer, Wraps):
    """The task, for which raw text is a prompt. It gives the logits of every position."""

    _adds = Adds.PROMPT

    def __init__(self, task: keras.Layer) -> None:
        super().__init__(name=task.name, autocast=False, dtype="float32")
        self.model, self.built = task, True

    @property
    def output_names(self) -> list[str]:
        return self.model.output_names

    def call(self, inputs: Structure, training: bool | None = None) -> Tensor:
        return call_model(self.model, inputs, training)

    def tokenize(self, prompts: Structure) -> Structure:
        """As `generate` does, without the padding that no prompt needs."""
        task = unwrap(self.model, Adds.RULES)
        x = keras.tree.map_structure(
            ops.convert_to_numpy, task.preprocessor.generate_preprocess(prompts)
        )
        if not x["padding_mask"].any(axis=1).all():
            raise ValueError("A prompt must have at least one token. Received: an empty text")
        if set(x) != {"token_ids", "padding_mask"}:
            return x
        length = np.flatnonzero(x["padding_mask"].any(axis=0))[-1] + 1
        return {name: leaf[:, :length] for name, leaf in x.items()}


class WithoutPadding(Prompted):
    """Its logits are zero where the prompt is padded."""

    def call(self, inputs: Structure, training: bool | None = None) -> Tensor:
        logits = super().call(inputs, training)
        return ops.where(ops.cast(inputs["padding_mask"], "bool")[..., None], logits, 0)


class NextToken(Prompted):
    """It gives the logits at each prompt's last token."""

    def __init__(self, task: keras.Layer, head: keras.Layer | None) -> None:
        super().__init__(task)
        self.__dict__["_head"] = head  # It is among the task's layers already.

    def call(self, inputs: Structure, training: bool | None = None) -> Tensor:
        is_real = ops.cast(ops.cast(inputs["padding_mask"], "bool"), "int32")
        last = ops.argmax(ops.cumsum(is_real, 1), 1)[:, None, None]

        def at_last(call: Any, args: tuple[Any, ...]) -> Tensor:
            if is_reversible(self._head) and not is_in_reverse(call, args):
                return call(*args)
            return call(ops.take_along_axis(args[0], last, 1), *args[1:])

        if self._head is None:
            return ops.take_along_axis(super().call(inputs, training), last, 1)[:, 0]
        with tapped([call_tap(self._head, at_last)._replace(around=True)]):
            return super().call(inputs, training)[:, 0]


def for_prompts(model: keras.Layer, target_kind: str, head: Callable[[], Any]) -> keras.Layer:
    """What a query with this kind of target differentiates. `head()` gives the logits, if known."""
    if not is_causal(model):
        return model
    kind: Any = {"function": Prompted, "sum": WithoutPadding}.get(target_kind, NextToken)
    kept = attachments(model)  # What is compiled from this layer is found again through it.
    if kind not in kept:
        kept[kind] = NextToken(model, head()) if kind is NextToken else kind(model)
    return kept[kind]
