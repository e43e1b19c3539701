"""The layout that CONTRIBUTING.md describes."""

import ast

import kgrad
from tests.helpers import ROOT

LEVELS = [
    ("_backend", "_plotting"),
    ("_models",),
    ("_rules", "ops"),
    ("_checking", "_analysis", "layers", "regularizers"),
    ("callbacks", "_export"),
    ("__init__",),
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imports():
    """(importing part, imported dotted name) for every import in the package."""
    for path in (ROOT / "kgrad").rglob("*.py"):
        part = path.relative_to(ROOT / "kgrad").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


def test_imports_run_one_way():
    inner = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("kgrad.")}
    assert {(a, b) for a, b in inner if a != b and LEVEL[b] >= LEVEL[a]} == set()


def test_only_the_backend_imports_a_framework_and_nothing_imports_keras_src():
    frameworks = {
        part for part, name in imports() if name.split(".")[0] in ("tensorflow", "jax", "torch")
    }
    assert frameworks == {"_backend"}
    assert [name for _, name in imports() if name.startswith("keras.src")] == []


def test_every_class_has_both_names_and_no_module_shadows_a_function():
    for package in (kgrad.layers, kgrad.callbacks, kgrad.regularizers):
        assert all(getattr(kgrad, name) is getattr(package, name) for name in package.__all__)
    for package, folder in ((kgrad, "kgrad"), (kgrad.ops, "kgrad/ops")):
        assert not {path.stem for path in (ROOT / folder).glob("*.py")} & set(package.__all__)
