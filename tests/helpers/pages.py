"""Runs the snippets of a page of the docs, and writes what they print and draw back into it.

`python -m tests.helpers.pages docs/tutorials/*.md` refreshes those pages. Use TensorFlow.

A block of `text` right after a snippet holds what it prints, and a picture after that what it
draws. A comment before a snippet may say `backends: tensorflow jax` to limit where it runs. It may
say `varies` if the numbers depend on the back end or the machine, as they do after training.
"""

import contextlib
import io
import pathlib
import re
import sys
import tempfile
from typing import NamedTuple

import matplotlib.pyplot as plt

from tests.helpers.runtime import BACKEND

SNIPPET = re.compile(
    r"(?:<!-- (?P<comment>[a-z:, ]+) -->\n)?```python\n(?P<code>.*?)```\n"
    r"(?:\n```text\n(?P<printed>.*?)```\n)?(?:\n!\[[^\]]*\]\((?P<picture>[^)]*)\))?",
    re.DOTALL,
)


class Snippet(NamedTuple):
    match: re.Match
    printed: str

    @property
    def varies(self):
        return "varies" in (self.match["comment"] or "")


def run(page, namespace):
    """Each snippet that runs on this back end, with what it has printed."""
    for match in SNIPPET.finditer(page.read_text()):
        comment = match["comment"] or ""
        if "backends:" not in comment or BACKEND in comment:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(match["code"], str(page), "exec"), namespace)
            yield Snippet(match, re.sub(r" +\n", "\n", output.getvalue()))
            plt.close("all")


def refresh(page):
    text, changes = page.read_text(), []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for match, printed in run(page, {"__name__": "snippet"}):
            if match["printed"] is not None:
                changes.append((*match.span("printed"), printed))
            if match["picture"] and plt.get_fignums():
                plt.savefig(page.parent / match["picture"], dpi=90, bbox_inches="tight")
    for start, stop, printed in reversed(changes):
        text = text[:start] + printed + text[stop:]
    page.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(pathlib.Path(name).resolve())
