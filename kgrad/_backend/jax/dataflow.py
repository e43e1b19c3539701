"""JAX's traces, as `dataflow` reads them."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from kgrad._backend.dataflow import Node, hidden_in
from kgrad._backend.interface import Flat, Tensor

_KINDS = {"stop_gradient": "stop", "pure_callback": "host", "io_callback": "host"}


def hidden_sources(fn: Flat, tensors: list[Tensor], *, by_stops: bool) -> set[int]:
    jaxpr = jax.make_jaxpr(lambda sources: fn(sources))(tensors).jaxpr
    return hidden_in(
        _nodes(jaxpr, ()), _keys(jaxpr.invars, ()), _keys(jaxpr.outvars, ()), by_stops=by_stops
    )


def _keys(atoms: Sequence[Any], path: tuple[int, ...]) -> list[Hashable]:
    # A jitted function's trace is shared by all its calls, so `path` tells them apart.
    return [(path, id(atom)) for atom in atoms]


def _nodes(jaxpr: Any, path: tuple[int, ...]) -> Iterator[Node]:
    for number, equation in enumerate(jaxpr.eqns):
        name, inputs = equation.primitive.name, list(equation.invars)
        if name in ("jit", "pjit"):
            inner, deeper = equation.params["jaxpr"].jaxpr, (*path, number)
            yield from _links(_keys(inputs, path), _keys(inner.invars, deeper))
            yield from _nodes(inner, deeper)
            yield from _links(_keys(inner.outvars, deeper), _keys(equation.outvars, path))
            continue
        if name == "custom_vjp_call":
            # A rule covers its leading arguments. The later ones only pass through its identity.
            inner = equation.params["call_jaxpr"].jaxpr
            handed_on = [at for at, atom in enumerate(inner.invars) if atom is inner.outvars[0]]
            inputs = inputs[: handed_on[0]] if handed_on and handed_on[0] else inputs
        floats = [y for y in equation.outvars if jnp.issubdtype(y.aval.dtype, jnp.inexact)]
        yield Node(_KINDS.get(name, "op"), _keys(inputs, path), _keys(floats, path))


def _links(sources: list[Hashable], targets: list[Hashable]) -> Iterator[Node]:
    return (Node("op", [source], [target]) for source, target in zip(sources, targets))
