"""The formats that hold one graph, with an output for the value and for each derivative."""

import importlib
import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import keras
import numpy as np
from keras import tree

from kgrad._backend import Tensor, native
from kgrad._core.types import Structure
from kgrad._export.agreement import ROWS, disagreement
from kgrad._export.endpoints import Endpoint
from kgrad._export.lowering.measuring import UnsupportedOperator
from kgrad._export.lowering.rewriting import lower, trace
from kgrad._export.signature import examples_of
from kgrad._operators.table import OPERATORS
from kgrad._settings.extras import require_extra
from kgrad._structure.layer_tree import layer_sites


class SingleFile:
    """Writes an "onnx" or "litert" file. It refuses at once a `path` or `kind` that cannot be."""

    def __init__(self, kind: str, path: str | os.PathLike[str]) -> None:
        self._format = importlib.import_module(f"kgrad._export.{kind}_file")
        for module in self._format.MODULES:
            require_extra(module, kind, f"`format={kind!r}`")
        self._path = Path(path).resolve()
        if self._path.is_dir() or "://" in os.fspath(path):
            raise ValueError(
                f"With `format={kind!r}`, `path` must be a local file. Received: path={path!r}"
            )

    def write(self, model: keras.Model, endpoints: Sequence[Endpoint], verbose: bool) -> None:
        graph = _Graph(endpoints)
        traced = trace(graph, graph.specs, model.variables)
        outputs = _identifiers(graph.output_names)
        inputs = _identifiers(graph.input_names, taken=outputs)
        examples = examples_of(graph.specs, 0, ROWS)
        names = {f"input_{at}": name for at, name in enumerate(inputs)}
        names |= {f"output_{at}": name for at, name in enumerate(outputs)}
        try:
            content = self._format.serialize(lower(traced, examples), names)
        except UnsupportedOperator as error:
            kind, name = error.args
            raise self._refusal(
                f"it has no operator for `{kind}`{_layer_of(model, name)}"
            ) from error

        def live(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return dict(zip(outputs, map(native.to_numpy, traced(*arrays.values()))))

        try:
            with native.full_precision():
                served = self._format.load(content)
                problem = disagreement(served, live, dict(zip(inputs, examples)))
        except Exception as error:
            # Each runtime has its own exception classes, and any of them means that the file is
            # refused.
            raise self._refusal(f"the file does not run ({str(error)[:300]})") from error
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


class _Graph:
    """All the endpoints as one function, from a flat list of tensors to another."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._endpoints, signature = endpoints, endpoints[0].specs[0]
        self._arguments = [signature, *(each.specs[1:] for each in endpoints)]
        self.specs = tree.flatten(self._arguments)
        self.input_names = [
            "__".join(map(str, path)) if isinstance(signature, dict) else spec.name or "input"
            for path, spec in tree.flatten_with_path(signature)
        ]
        for each in endpoints:
            for direction in each.specs[1:]:
                self.input_names += _named(str(OPERATORS[each.name].direction), direction)[0]
        #: Known once the function has been called.
        self.output_names: list[str] = []
        for name, spec in zip(self.input_names, self.specs):
            if spec.shape[0] is not None or None in spec.shape[1:]:
                raise ValueError(
                    "In ONNX and LiteRT files the batch is the one size that is left open. Pass "
                    "`input_signature=[keras.InputSpec(shape=(None, ...), dtype=...)]` with the "
                    f"others. Received for '{name}': shape={spec.shape}"
                )

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        x, *directions = tree.pack_sequence_as(self._arguments, list(tensors))
        results = [
            _named("value" if each.name == "serve" else each.name, each.function(x, *direction))
            for each, direction in zip(self._endpoints, directions)
        ]
        self.output_names = [name for names, _ in results for name in names]
        return [tensor for _, leaves in results for tensor in leaves]


def _named(root: str, structure: Structure) -> tuple[list[str], list[Tensor]]:
    pairs = [pair for pair in tree.flatten_with_path(structure) if pair[1] is not None]
    return ["__".join(map(str, (root, *path))) for path, _ in pairs], [leaf for _, leaf in pairs]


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
