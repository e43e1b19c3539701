"""Runs the snippets in the README, the docs and the docstrings."""

import doctest
import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import kgrad
from tests.helpers import pages
from tests.helpers.noise import last_bias_untrained
from tests.helpers.runtime import BACKEND, ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
PUBLIC = {name: getattr(kgrad, name) for name in kgrad.__all__ if callable(getattr(kgrad, name))}
PUBLIC |= {f"ops.{name}": getattr(kgrad.ops, name) for name in kgrad.ops.__all__}
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
# What a tutorial's text says of numbers that vary, in terms of its own variables.
CLAIMS = {
    "first-model": "history['loss'][-1] < 0.65 and 0 < history['jacobian_norm'][-1] < 0.2",
    "own-gradient": "accuracy > 0.85",
    "explain": "{'bmi', 's5'} <= set(list(table.to_dict())[:4]) and abs(shares.delta).max() < 0.02",
    "training": "steady < plain / 2 and accuracies['teacher'] > 0.9",
    "equation": "relative_error < 1e-3",
}


def words(text):
    return re.sub(r"[\s-]+", " ", NUMBER.sub(" ", text)).strip()


@pytest.mark.slow
@last_bias_untrained
@pytest.mark.parametrize(
    "page", [p for p in PAGES if pages.SNIPPET.search(p.read_text())], ids=lambda p: p.stem
)
def test_snippets_run_in_order_and_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for snippet in pages.run(page, namespace):
        shown, printed = snippet.match["printed"] or "", snippet.printed
        assert sorted(words(printed).split()) == sorted(words(shown).split()), printed
        if not snippet.varies:
            found, expected = (np.array(NUMBER.findall(t), float) for t in (printed, shown))
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    if page.parent.name == "tutorials":
        assert eval(CLAIMS[page.stem], namespace)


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
    assert f"::: kgrad.{name}\n" in "".join(map(Path.read_text, ROOT.glob("docs/api/*.md")))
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


def test_the_gallery_has_every_example():
    gallery = (ROOT / "docs" / "examples.md").read_text()
    scripts = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("examples/**/*.py")}
    unlisted = {name for name in scripts if f"(../{name})" not in gallery}
    assert unlisted == {
        "examples/__init__.py",
        "examples/common.py",
        "examples/pretrained/language.py",
    }
