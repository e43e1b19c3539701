"""The whole table, and the names of Keras that it lacks."""

import importlib

from tests.operator_table.cases import CASES, NO_DERIVATIVE, resolve

for _part in ("of_ops", "of_nn", "of_layers", "of_options"):
    importlib.import_module(f"tests.operator_table.{_part}")

MODULES = (
    *("ops", "ops.numpy", "ops.nn", "ops.image", "ops.linalg"),
    *("activations", "layers", "losses"),
)


def missing_names():
    """Another name for an object that the table has does not count."""
    listed = {id(resolve(name)) for name in [*NO_DERIVATIVE, *(c.name for c in CASES.values())]}
    names = [f"{module}.{n}" for module in MODULES for n in dir(resolve(module)) if n[0] != "_"]
    return [name for name in names if callable(resolve(name)) and id(resolve(name)) not in listed]
