"""The formats that hold one graph, with an output for the value and for each derivative."""

import importlib
import itertools
import math
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import keras
import numpy as np
from keras import tree

from kgrad._backend import native
from kgrad._core.types import Structure
from kgrad._export.agreement import Arrays, Comparison
from kgrad._export.endpoints import Endpoint
from kgrad._export.joined import JoinedEndpoints
from kgrad._export.lowering.measuring import ROWS, UnsupportedOperator
from kgrad._export.lowering.rewriting import lower, trace
from kgrad._settings.extras import require_extra
from kgrad._structure.layer_tree import layer_sites

# Both formats count a file's bytes in 31 bits.
_MAX_BYTES = 2**31


class SingleFile:
    """Writes an "onnx" or "litert" file. It refuses at once what cannot be written."""

    def __init__(self, kind: str, path: str | os.PathLike[str], model: keras.Model) -> None:
        self._format, self._model = importlib.import_module(f"kgrad._export.{kind}_file"), model
        for module in self._format.MODULES:
            require_extra(module, kind, f"`format={kind!r}`")
        self._path = Path(path).resolve()
        if self._path.is_dir() or "://" in os.fspath(path):
            raise ValueError(
                f"With `format={kind!r}`, `path` must be a local file. Received: path={path!r}"
            )
        size = sum(math.prod(w.shape) * np.dtype(w.dtype).itemsize for w in model.weights)
        if size >= _MAX_BYTES:
            raise self._refusal(f"a file holds 2 GiB, and its weights take {size / 2**30:.1f}")

    def write(self, endpoints: Sequence[Endpoint], example: Structure, verbose: bool) -> None:
        model, graph = self._model, JoinedEndpoints(endpoints)
        _require_fixed_sizes(graph)
        traced = trace(graph, graph.specs, model.variables)
        outputs = _identifiers(graph.output_names)
        inputs = _identifiers(graph.input_names, taken=outputs)
        names = {f"input_{at}": name for at, name in enumerate(inputs)}
        names |= {f"output_{at}": name for at, name in enumerate(outputs)}

        def live(arrays: Arrays) -> Arrays:
            with native.full_precision():
                return list(map(native.to_numpy, traced(*arrays)))

        def served(arrays: Arrays) -> Arrays:
            results = runtime(dict(zip(inputs, arrays)))
            return [results[name] for name in outputs]

        real = None if example is None else tree.flatten(example)
        comparison = Comparison(graph, model.variables, live, real)
        rows = [x[np.arange(max(ROWS)) % len(x)] for x in comparison.rows]
        try:
            content = self._format.serialize(lower(traced, rows), names)
            runtime = self._format.load(content)
            with native.full_precision():
                problem = comparison.disagreement(served)
        except UnsupportedOperator as error:
            kind, name = error.args
            raise self._refusal(
                f"it has no operator for `{kind}`{_layer_of(model, name)}"
            ) from error
        except Exception as error:
            # Each converter and runtime has its own exception classes, and any of them means that
            # the file is refused.
            raise self._refusal(f"it does not convert or run ({str(error)[:300]})") from error
        if problem and example is None:
            problem += ". The rows were invented; to verify on real ones, pass `example=`"
        if problem:
            raise self._refusal(problem)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kgrad-", dir=self._path.parent) as folder:
            (staged := Path(folder, "staged")).write_bytes(content)
            staged.replace(self._path)
        if verbose:
            print(f"Saved {self._path}, with the inputs {inputs} and the outputs {outputs}.")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The model cannot be exported to {self._format.RUNTIME}: {reason}. Nothing was "
            "written. Change that part of the model, or use `format='tf_saved_model'`."
        )


def _require_fixed_sizes(graph: JoinedEndpoints) -> None:
    for name, spec in zip(graph.input_names, graph.specs):
        if spec.shape[0] is not None or None in spec.shape[1:]:
            raise ValueError(
                "In ONNX and LiteRT files the batch is the one size that is left open. Pass "
                "`input_signature=[keras.InputSpec(shape=(None, ...), dtype=...)]` with the "
                f"others. Received for '{name}': shape={spec.shape}"
            )


def _identifiers(names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    """Distinct names of ASCII letters, digits and underscores. Valid names have first claim."""
    given, chosen = list(names), dict[int, str]()
    for at, name in sorted(enumerate(given), key=lambda pair: _plain(pair[1]) != pair[1]):
        options = (_plain(name) + f"_{count}" * (count > 1) for count in itertools.count(1))
        chosen[at] = next(each for each in options if each not in (*taken, *chosen.values()))
    return [chosen[at] for at in range(len(given))]


def _plain(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def _layer_of(model: keras.Model, op_name: str) -> str:
    """The layer that an op belongs to. Its name lists the layers, each perhaps with a number."""
    scopes = {re.sub(r"_\d+$", "", scope) for scope in op_name.split("/")}
    inside = [site.path for site in layer_sites(model) if site.layer.name in scopes]
    return f", which layer '{max(inside, key=len)}' needs" if inside else ""
