"""The SavedModel format: an endpoint and a signature for each derivative."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

from kgrad._export.endpoints import Endpoint

_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_OWN_FILES = (*_GRAPHS, "fingerprint.pb", "variables/variables.*")


def write_saved_model(
    model: keras.Model, endpoints: Sequence[Endpoint], path: str | os.PathLike[str], verbose: bool
) -> None:
    is_uri = re.match(r"\w{2,}://", os.fspath(path))
    destination = Path(path).resolve()
    if not is_uri and destination.exists() and not destination.is_dir():
        raise ValueError(f"`path` must be a directory, but it is a file. Received: path={path!r}")
    archive = keras.export.ExportArchive()
    archive.track(model)
    for endpoint in endpoints:
        archive.add_endpoint(endpoint.name, endpoint.function, endpoint.specs)
    # The path is remote, so only TensorFlow's own file systems can reach it.
    if is_uri:
        archive.write_out(os.fspath(path), verbose=verbose)
    else:
        _write_atomically(
            lambda staged: archive.write_out(str(staged), verbose=verbose), destination
        )


def _write_atomically(write: Callable[[Path], None], destination: Path) -> None:
    """Write inside `destination`, which may be a mount point, then swap the files in."""
    with contextlib.ExitStack() as undo:
        _make_folder(destination, undo)
        staging = Path(tempfile.mkdtemp(prefix=".kgrad-", dir=destination))
        undo.callback(shutil.rmtree, staging)
        new, old = staging / "new", staging / "old"
        write(new)
        incoming = sorted(part.relative_to(new) for part in new.rglob("*"))
        moves = [(destination / part, old / part) for part in _outgoing(destination, new, incoming)]
        moves += [(new / part, destination / part) for part in incoming if (new / part).is_file()]
        for source, target in moves:
            _make_folder(target.parent, undo)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
    shutil.rmtree(staging)


def _outgoing(destination: Path, new: Path, incoming: list[Path]) -> set[Path]:
    """The files of an earlier export that are to be replaced. The user's own files stay."""
    graph = b"".join(
        (destination / name).read_bytes() for name in _GRAPHS if (destination / name).is_file()
    )
    own = {
        part.relative_to(destination)
        for pattern in _OWN_FILES
        if graph
        for part in destination.glob(pattern)
    }
    for part in incoming:
        there = destination / part
        if part in own or not there.exists() or (graph and there.is_dir()):
            continue
        if not there.is_file() or not (
            part.name.encode() in graph
            or (graph and there.read_bytes() == (new / part).read_bytes())
        ):
            raise ValueError(
                f"`path` holds {part.as_posix()!r}, which is not a SavedModel's own and would be "
                "replaced. Move it, or choose another directory. Received: "
                f"path={str(destination)!r}"
            )
        own.add(part)
    return own


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for each in [*reversed(folder.parents), folder]:
        if not each.exists():
            each.mkdir()
            undo.callback(each.rmdir)
