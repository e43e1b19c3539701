"""Settings that may be functions, to and from configs."""

from typing import Any

import keras

from kgrad._core.types import Config


def serialize_setting(value: Any) -> Any:
    return keras.saving.serialize_keras_object(value) if callable(value) else value


def deserialize_settings(config: Config, *names: str) -> dict[str, Any]:
    """`config`, with the functions and objects under `names` revived."""
    revived = {
        name: keras.saving.deserialize_keras_object(config[name])
        for name in names
        if isinstance(config.get(name), dict | list)
    }
    return {**config, **revived}
