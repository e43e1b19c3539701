"""Runs the snippets in the README, the docs and the docstrings."""

import doctest
import inspect
import re

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest

import kgrad
from tests.helpers.runtime import BACKEND, ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
PUBLIC = {name: getattr(kgrad, name) for name in kgrad.__all__ if callable(getattr(kgrad, name))}
PUBLIC |= {f"ops.{name}": getattr(kgrad.ops, name) for name in kgrad.ops.__all__}
# A comment before a snippet, such as <!-- backends: tensorflow jax -->, limits where it runs.
SNIPPET = re.compile(r"(?:<!-- backends: ([a-z ]+) -->\n)?```python\n(.*?)```", re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda p: p.stem
)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for backends, code in SNIPPET.findall(page.read_text()):
        if not backends or BACKEND in backends.split():
            exec(compile(code, str(page), "exec"), namespace)
    plt.close("all")


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name, tmp_path, monkeypatch):
    if name == "export" and BACKEND == "torch":
        pytest.skip("Keras exports no SavedModel from torch")
    monkeypatch.chdir(tmp_path)
    namespace = {"keras": keras, "kgrad": kgrad, "np": np, "ops": keras.ops}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, namespace, name, None, 0)
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_is_in_the_reference_with_its_arguments_and_result(name):
    item = PUBLIC[name]
    assert f"::: kgrad.{name}\n" in (ROOT / "docs" / "api.md").read_text()
    if inspect.isfunction(item):
        assert "Returns:" in item.__doc__ or inspect.signature(item).return_annotation is None
    if name in ("Attribution", "GradientReport", "GradientCheckError"):  # Only kgrad makes these.
        return
    listed = re.findall(r"^ +([\w, *]+):", item.__doc__.partition("Args:")[2], re.MULTILINE)
    arguments = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    assert set(arguments) - {"self", "kwargs"} <= set(re.findall(r"\w+", " ".join(listed)))


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
