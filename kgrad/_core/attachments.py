"""Objects that kgrad keeps for a model, and that live exactly as long as it does.

A table outside the model would keep it alive, since the objects refer back to it.
"""

from typing import Any

import keras

ATTRIBUTE = "_attached_by_kgrad"


class _Attachments:
    """Keras would track and save the contents of a plain dict."""

    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self.by_kind: dict[type, Any] = {}


def attachments(model: keras.Layer) -> dict[type, Any]:
    """The model's attachments, by their class. A shallow copy of a model starts without any."""
    found = vars(model).get(ATTRIBUTE)
    if found is None or found.model is not model:
        found = vars(model)[ATTRIBUTE] = _Attachments(model)
    return found.by_kind
