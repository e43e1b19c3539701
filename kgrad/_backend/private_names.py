"""Look up a framework's private name when it is needed, so that a rename breaks one feature."""

import importlib
import operator
from typing import Any


def private(module: str, name: str, purpose: str) -> Any:
    """The object at the dotted `name` in `module`. `purpose` ends the sentence "To ..."."""
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        library = importlib.import_module(module.partition(".")[0])
        raise NotImplementedError(
            f"To {purpose}, kgrad needs `{module}.{name}`, which {library.__name__} "
            f"{library.__version__} does not have. Upgrade kgrad, or install an earlier "
            f"{library.__name__}."
        ) from error
