"""What the lower parts of kgrad need to know of the classes in the higher ones.

A class declares a protocol by inheriting from it. The methods begin with an underscore, so that
they stay out of the way of users' subclasses.
"""

import contextlib
import enum

import keras
import numpy as np

from kgrad._core.types import Structure

#: For each optimizer that steps, its weights with their gradients, or `None` for no path.
Handed = list[list[tuple[keras.Variable, np.ndarray | None]]]


class Adds(enum.Flag):
    """What a wrapper adds to the model inside it."""

    #: Penalties, or another training step.
    TRAINING = enum.auto()
    #: Other gradients for some of its layers.
    RULES = enum.auto()
    #: The preprocessing of a keras-hub task.
    PREPROCESSING = enum.auto()
    #: The choice of one output.
    SELECTION = enum.auto()
    #: Text that is read as a prompt, and the choice of its positions.
    PROMPT = enum.auto()
    #: Everything that leaves the outputs as `predict` gives them.
    SAME_OUTPUTS = TRAINING | RULES | PREPROCESSING


class Wraps:
    """A layer that stands for another model. `unwrap` sees through it."""

    model: keras.Layer
    _adds: Adds


class Readable:
    """One of kgrad's layers, which needs no probe. A user's subclass of it does."""

    def _keeps_rows(self) -> bool:
        """Whether, with its present settings, each row's output depends on that row alone."""
        return True


class Affine(Readable):
    """A layer that computes what `Dense` does, from the same attributes."""


class Iterates:
    """A layer that calls its sublayers many times, so that they have no single output."""


class Differentiates:
    """A layer whose outputs are derivatives, which it may compute in a loop."""


class SharesPass:
    """A model whose `compute_loss` differentiates the pass that its `call` has just made."""

    def _sharing_pass(self) -> contextlib.AbstractContextManager[None]:
        """A context for one step, in which `call` keeps its pass."""
        raise NotImplementedError


class TakesSteps:
    """A model whose training step kgrad runs."""

    name: str

    @property
    def _has_own_step(self) -> bool:
        """Whether that step may minimise something other than the compiled loss."""
        raise NotImplementedError

    @property
    def _measures_by_step(self) -> bool:
        """Whether only that step can give the gradient that training uses."""
        return self._has_own_step

    def _handed_gradients(self, batch: Structure) -> Handed:
        """What the step on these arrays would first hand to each optimizer. It changes nothing."""
        raise NotImplementedError


class WatchesBatches:
    """A callback that needs the training data."""

    def _see_epoch(self, batches: list[Structure]) -> None:
        """Take an epoch's batches from a loop that calls no `train_function`."""
        raise NotImplementedError
