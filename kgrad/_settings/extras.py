"""Packages that only some calls need."""

import importlib
import types


def require_extra(module: str, extra: str, purpose: str) -> types.ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs `{module}`, from kgrad's `{extra}` extra. Install it with "
            f"`pip install 'kgrad[{extra}]'`, or alone with `pip install {module.split('.')[0]}`."
        ) from error
