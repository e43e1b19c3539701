"""Runs the snippets in the README, the docs and the docstrings."""

import doctest
import inspect
import re

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest

import kgrad
from tests.helpers import BACKEND, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: getattr(kgrad, name) for name in kgrad.__all__ if callable(getattr(kgrad, name))}
PUBLIC |= {f"ops.{name}": getattr(kgrad.ops, name) for name in kgrad.ops.__all__}
# A comment before a snippet, such as <!-- backends: tensorflow jax -->, limits where it runs.
SNIPPET = re.compile(r"(?:<!-- backends: ([a-z ]+) -->\n)?```python\n(.*?)```", re.DOTALL)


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


@pytest.mark.parametrize("name", [name for name, item in PUBLIC.items() if ">>>" in item.__doc__])
def test_docstring_examples(name):
    namespace = {"keras": keras, "kgrad": kgrad, "np": np, "ops": keras.ops}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, namespace, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name, item in PUBLIC.items():
        (row,) = re.findall(rf"^\| `{name}[(`].*", reference, re.MULTILINE)
        if name not in ("Attribution", "GradientReport", "GradientCheckError"):
            shared = {
                "target",
                "output",
                "wrt",
                "logits",
                "batch_size",
                "verbose",
                "steps",
                "jit_compile",
            }
            arguments = set(
                inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
            )
            assert {a for a in arguments - shared - {"self", "kwargs"} if a not in row} == set(), (
                name
            )


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
