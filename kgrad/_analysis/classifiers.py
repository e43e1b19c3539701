"""Which outputs are the logits of a classifier. A distribution shows itself; see `heads`."""

import functools
import re
import warnings

import keras
from keras import losses

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import remembered
from kgrad._core.protocols import Adds
from kgrad._core.structures import leaves_of
from kgrad._core.types import LossLike, Structure
from kgrad._structure.layer_tree import unwrap
from kgrad._structure.outputs import per_output
from kgrad._structure.tasks import is_causal

_CROSS_ENTROPIES = (
    losses.CategoricalCrossentropy,
    losses.SparseCategoricalCrossentropy,
    losses.CategoricalFocalCrossentropy,
)


def logit_outputs(model: keras.Layer, layout: Structure) -> frozenset[int]:
    """The positions of the outputs that are logits. The outputs have the structure `layout`.

    `model` is as the user gave it, because the loss may be that of a `Regularized` around it.
    """
    inner = unwrap(model, Adds.SAME_OUTPUTS)
    if is_causal(inner) or any(
        kind.__module__.startswith("keras_hub.") and kind.__name__.endswith("Classifier")
        for kind in type(inner).__mro__
    ):
        return frozenset(range(len(leaves_of(layout))))
    loss = getattr(model, "loss", None) or getattr(inner, "loss", None)
    if not any(map(_is_on_logits, leaves_of(loss))):
        return frozenset()
    return frozenset(
        at for at, each in enumerate(per_output(inner, layout, loss)) if _is_on_logits(each)
    )


def binary_thresholds(model: keras.Layer, layout: Structure) -> tuple[float | None, ...]:
    """For each output, the value that parts two classes, if a binary cross-entropy shows it."""
    inner = unwrap(model, Adds.SAME_OUTPUTS)
    loss = getattr(model, "loss", None) or getattr(inner, "loss", None)
    if all(_threshold_of(each) is None for each in leaves_of(loss)):
        return (None,) * len(leaves_of(layout))
    return tuple(map(_threshold_of, per_output(inner, layout, loss)))


def _threshold_of(loss: LossLike) -> float | None:
    if isinstance(loss, losses.BinaryCrossentropy | losses.BinaryFocalCrossentropy):
        return 0.0 if loss.get_config()["from_logits"] else 0.5
    name = loss if isinstance(loss, str) else getattr(getattr(loss, "func", loss), "__name__", "")
    if not re.fullmatch("bce|binary_?(focal_?)?crossentropy", name.lower()):
        return None
    return 0.0 if getattr(loss, "keywords", {}).get("from_logits") else 0.5


def _is_on_logits(loss: LossLike) -> bool:
    if isinstance(loss, functools.partial):
        return "categorical" in getattr(loss.func, "__name__", "") and bool(
            loss.keywords.get("from_logits")
        )
    return isinstance(loss, _CROSS_ENTROPIES) and bool(loss.get_config()["from_logits"])


@remembered
def warn_of_sum(analysis: Analysis, of_logits: bool) -> None:
    """Warn, once for a model, that the default target sums over the classes of an output."""
    name = unwrap(analysis.model, Adds.PREPROCESSING).name
    if of_logits:
        message = (
            f"Model '{name}' gives a classifier's logits, and with no `target` this "
            "differentiates their sum, which training leaves arbitrary."
        )
    else:
        message = (
            f"Model '{name}' has several outputs and is not known to be a "
            "classifier, so with no `target` this explains their sum."
        )
    advice = ' Pass target="predicted" or an index; or target="sum" to keep the sum.'
    warnings.warn(message + advice, stacklevel=2)


@remembered
def warn_of_no_classes(analysis: Analysis) -> None:
    name = unwrap(analysis.model, Adds.PREPROCESSING).name
    warnings.warn(
        f"Model '{name}' has one output, which is not known to be a "
        "sigmoid or a logit, so target='predicted' takes it as it is. If it stands for two "
        "classes, compile the model with its binary cross-entropy.",
        stacklevel=2,
    )
