"""Which program a kernel runs in: how far it is compiled, and from which run on."""

import collections
from collections.abc import Hashable

import keras

from kgrad._backend import devices, native
from kgrad._backend.interface import Program, Tier
from kgrad._core.protocols import Differentiates
from kgrad._structure.layer_tree import all_layers, layer_sites


def program_for(model: keras.Layer, jit_compile: str | bool = "auto") -> Program:
    """With "auto" the back end chooses whether to use XLA, if all the layers allow it."""
    if jit_compile == "auto" and not all(layer.supports_jit for layer in all_layers(model)):
        return native.program(Tier.WITHOUT_XLA)
    return native.program(Tier.of(jit_compile))


class Tiers:
    """The programs for one pass through stock code.

    The first few runs of a shape skip most of the compiling, which they would not repay.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._runs: collections.Counter[Hashable] = collections.Counter()
        self._brief = self._lasting = program_for(model)
        # On an accelerator, JAX would compile the same program twice.
        has_cheaper_way = native.compiles_without_xla or devices.free_memory() is None
        if has_cheaper_way and not _has_loop(model):
            self._brief = native.program(Tier.BRIEF)

    def next_for(self, shape: Hashable, batches: int) -> Program:
        """The program for one more run, with which that many `batches` begin."""
        self._runs[shape] += batches if batches > native.brief_runs else 1
        return self.lasting_for(shape) or self._brief

    def lasting_for(self, shape: Hashable) -> Program | None:
        return self._lasting if self._runs[shape] > native.brief_runs else None


def _has_loop(model: keras.Layer) -> bool:
    """Whether a layer runs others over steps, or over the directions of a derivative."""
    sites = layer_sites(model)
    return any(s.repeated_by or isinstance(s.layer, Differentiates) for s in sites)
