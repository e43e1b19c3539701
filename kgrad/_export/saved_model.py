"""The SavedModel format: an endpoint and a signature for each derivative."""

import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Sequence

import keras

from kgrad._export.endpoints import Endpoint

_SAVED_MODEL_PARTS = {
    "saved_model.pb",
    "saved_model.pbtxt",
    "fingerprint.pb",
    "variables",
    "assets",
}


def write_saved_model(
    model: keras.Model, endpoints: Sequence[Endpoint], path: str | os.PathLike[str], verbose: bool
) -> None:
    destination = pathlib.Path(path).resolve()
    if destination.exists() and not destination.is_dir():
        raise ValueError(f"`path` must be a directory, but it is a file. Received: path={path!r}")
    archive = keras.export.ExportArchive()
    archive.track(model)
    for endpoint in endpoints:
        archive.add_endpoint(endpoint.name, endpoint.function, endpoint.specs)
    _write_atomically(lambda staged: archive.write_out(str(staged), verbose=verbose), destination)


def _write_atomically(write: Callable[[pathlib.Path], None], destination: pathlib.Path) -> None:
    """Write beside `destination`, then swap the SavedModel's parts in. Other files there stay."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = pathlib.Path(tempfile.mkdtemp(prefix=f".{destination.name}-", dir=destination.parent))
    new, old = staging / "new", staging / "old"
    done: list[tuple[pathlib.Path, pathlib.Path]] = []
    try:
        write(new)
        moves = [(new, destination)]
        if destination.exists():
            old.mkdir()
            outgoing = [part for part in destination.iterdir() if part.name in _SAVED_MODEL_PARTS]
            if outgoing and not any(part.stem == "saved_model" for part in outgoing):
                raise ValueError(
                    f"`path` is not a SavedModel, and its {outgoing[0].name!r} would be replaced. "
                    f"Choose another directory. Received: path={str(destination)!r}"
                )
            moves = [(part, old / part.name) for part in outgoing]
            moves += [(part, destination / part.name) for part in new.iterdir()]
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        shutil.rmtree(staging)
        raise
    shutil.rmtree(staging)
