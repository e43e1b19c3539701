"""The layout that CONTRIBUTING.md describes."""

import ast
import re

import kgrad
from tests.helpers.runtime import ROOT

LEVELS = [
    ("_backend",),
    ("_core",),
    ("_settings",),
    ("_display",),
    ("_structure",),
    ("_data",),
    ("_analysis",),
    ("_function",),
    ("_rules",),
    ("_operators",),
    ("ops", "_engine", "_checking", "layers", "regularizers"),
    ("_queries", "_attributions", "_weights", "trainers"),
    ("callbacks", "_export", "_solvers"),
    ("__init__",),
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imports(depth=1):
    """(importing part, imported dotted name) for every import in the package."""
    for path in (ROOT / "kgrad").rglob("*.py"):
        part = "/".join(path.relative_to(ROOT / "kgrad").parts[:depth]).removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


def test_imports_run_one_way():
    inner = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("kgrad.")}
    assert {(a, b) for a, b in inner if a != b and LEVEL[b] >= LEVEL[a]} == set()


def test_only_the_backend_and_the_lowering_import_a_framework():
    frameworks = {
        part
        for part, name in imports(depth=2)
        if name.split(".")[0] in ("tensorflow", "jax", "torch")
    }
    assert {part for part in frameworks if not part.startswith("_backend/")} == {"_export/lowering"}
    assert [name for _, name in imports() if name.startswith("keras.src")] == []


def test_every_class_has_both_names_and_no_module_shadows_a_function():
    for package in (kgrad.layers, kgrad.callbacks, kgrad.regularizers, kgrad.trainers):
        assert all(getattr(kgrad, name) is getattr(package, name) for name in package.__all__)
    for package, folder in ((kgrad, "kgrad"), (kgrad.ops, "kgrad/ops")):
        assert not {path.stem for path in (ROOT / folder).glob("*.py")} & set(package.__all__)


def nodes(folder):
    for path in (ROOT / folder).rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def test_no_test_file_imports_another():
    imported = [
        f"{getattr(node, 'module', '')}.{alias.name}"
        for node in nodes("tests")
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    assert [name for name in imported if ".test_" in name] == []


def test_arguments_travel_by_name():
    assert "locals" not in {node.id for node in nodes("kgrad") if isinstance(node, ast.Name)}


def test_no_model_runs_under_the_lock_of_a_cached_property():
    """See `_core/lazy.py`. An `Attribution` only rearranges its arrays."""
    paths = (ROOT / "kgrad").rglob("*.py")
    found = {path.name for path in paths if "@functools.cached_property" in path.read_text()}
    assert found == {"attribution.py"}


def test_only_the_listed_handlers_catch_every_exception():
    pattern = re.compile(r"except (Base)?Exception|suppress\(Exception")
    found = {
        path.name for path in (ROOT / "kgrad").rglob("*.py") if pattern.search(path.read_text())
    }
    assert found == {"probes.py", "converters.py", "single_file.py", "stepping.py"}
