"""Plain-text and HTML tables in which users' names stay text."""

import html
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control characters, such as newlines and terminal escapes, spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has a "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip()
        for row in cells
    )


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        # Notebooks would typeset what stands between dollar signs, except under these classes.
        cells = (
            f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align:'
            f'{"left" if side == "<" else "right"}">{html.escape(printable(cell))}</{tag}>'
            for cell, side in zip(row, align)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
