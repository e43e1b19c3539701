"""MkDocs hooks that let the pages link to the repository's files, as plain Markdown needs."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}
SCRIPTS = [*sorted(ROOT.glob("examples/**/*.py")), *sorted(ROOT.glob("kgrad/trainers/[ms]*.py"))]
#: Where each of the repository's files is on the site.
PLACES = PAGES | {"LICENSE": "licence.md"}
PLACES |= {(name := path.relative_to(ROOT).as_posix()): f"{name}.md" for path in SCRIPTS}


def on_files(files, config):
    for name, place in PLACES.items():
        if (ROOT / name).is_file():
            text = (ROOT / name).read_text()
            if name not in PAGES:
                text = f"# `{name}`\n\n````{'python' * name.endswith('.py')}\n{text}````\n"
            files.append(File.generated(config, place, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    place = page.file.src_uri
    here = posixpath.dirname(place)
    folder = "" if place in PAGES.values() else posixpath.join("docs", here)

    def relink(match):
        name = posixpath.normpath(posixpath.join(folder, match[1]))
        return "](" + posixpath.relpath(PLACES.get(name, name.removeprefix("docs/")), here or ".")

    is_script = place.endswith(".py.md")
    return markdown if is_script else re.sub(r"\]\((?!http)([^)#]+)", relink, markdown)
