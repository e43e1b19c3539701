"""Words as HTML, each on the colour of its score."""

import html
from collections.abc import Sequence

import numpy as np

from kgrad._display.tables import printable

_FOR, _AGAINST = "214,96,77", "67,147,195"


def coloured_text(title: str, words: Sequence[str], scores: np.ndarray) -> str:
    shares = np.nan_to_num(scores, posinf=0, neginf=0)
    shares = shares / (np.abs(shares).max(initial=0) or 1)
    spans = (
        f'<span title="{score:.3g}" style="padding:2px;border-radius:3px;background:'
        f'rgba({_FOR if share > 0 else _AGAINST},{0.85 * abs(share):.2f})">{_text(word)}</span>'
        for word, score, share in zip(words, scores, shares)
    )
    heading = f"<b>{_text(title)}:</b> " if title else ""
    # Notebooks would typeset what stands between dollar signs, except under these classes.
    opening = '<p class="tex2jax_ignore mathjax_ignore" style="line-height:1.9">'
    return f"{opening}{heading}{' '.join(spans)}</p>"


def _text(words: str) -> str:
    return html.escape(printable(words))
