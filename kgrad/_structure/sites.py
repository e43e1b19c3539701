"""The meaning of `wrt`: the inputs and layer outputs that are differentiated."""

import contextlib
import difflib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.state import isolated
from kgrad._core.structures import widened
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import Place, places


class Site(NamedTuple):
    #: As it was asked for.
    name: str
    #: The leaf of `x`, for an input.
    position: int | None = None
    place: Place | None = None
    #: Which call of the layer, if the name says.
    call: int | None = None


class _Captured(BaseException):
    """Ends a pass early. Not an `Exception`, so that Keras does not rewrite it."""


def find_site(model: keras.Layer, name: str, input_names: list[str]) -> Site:
    if name in input_names:
        return Site(name, input_names.index(name))
    found, call = matching_places(model, name), None
    if not found and (numbered := re.fullmatch(r"(.+):(\d+)", name)):
        found, call = matching_places(model, numbered[1]), int(numbered[2])
    if not found:
        known = input_names + [place.path for place in places(model)]
        by_name = {path.rsplit("/", 1)[-1]: path for path in known} | {path: path for path in known}
        near = [by_name[match] for match in difflib.get_close_matches(name, by_name, 5, 0.5)]
        guess = f"Did you mean one of {sorted(set(near))}? " if near else ""
        raise ValueError(
            f"`wrt` must name an input or a layer of model '{model.name}'. {guess}It has "
            f"{known[:20]}{' and more' * (len(known) > 20)}. Received: wrt={name!r}"
        )
    if len({id(place.layer) for place in found}) > 1:
        paths = [full_path(model, place) for place in found]
        raise ValueError(
            f"`wrt` is ambiguous: pass one of the paths {paths}. Received: wrt={name!r}"
        )
    loop = found[0].repeated_by
    # Only `TimeDistributed` calls its layer once for each step, one after another.
    if loop is not None and not (
        call is not None and isinstance(loop, keras.layers.TimeDistributed)
    ):
        raise ValueError(
            f"Layer '{found[0].path}' runs several times inside '{loop.name}', so it has no single "
            f"output. Use wrt={loop.name!r}. Received: wrt={name!r}"
        )
    return Site(name, place=found[0], call=call)


def matching_places(model: keras.Layer, name: str) -> list[Place]:
    """The layers whose path is `name`, or ends in it."""
    every = list(places(model))
    found = [place for place in every if place.path == name and "/" in name]
    found = found or [place for place in every if f"/{place.path}".endswith(f"/{name}")]
    return found or [place for place in every if f"{model.name}/{place.path}" == name]


def full_path(model: keras.Layer, place: Place) -> str:
    return place.path if "/" in place.path else f"{model.name}/{place.path}"


def capture(sites: Sequence[Site], forward: Callable[[], object]) -> dict[str, Structure]:
    """The outputs of these layers, by name, from a pass that goes no further than it must."""
    captured, outside = {}, native.current_trace()

    def keep(site: Site, result: Structure) -> Structure:
        require_reachable(site, outside)
        # In a half type, a small gradient would underflow on arrival.
        captured[site.name] = widened(result)
        if len(captured) == len(sites):
            raise _Captured
        return result

    # The scope drops this pass's effects, so the real one draws the same dropout masks.
    with contextlib.suppress(_Captured), isolated(), intercepted(sites, keep):
        forward()
    return captured


def require_reachable(site: Site, outside: object) -> None:
    """For a layer that is running. `outside` was the current trace when the pass began."""
    if native.current_trace() is not outside:
        raise ValueError(
            f"Layer '{site.name}' runs inside `ops.cond`, a loop or a compiled function, where "
            "its output cannot be reached. Name a layer outside it, or choose with `ops.where`."
        )


@contextlib.contextmanager
def intercepted(
    sites: Sequence[Site], hook: Callable[[Site, Structure], Structure]
) -> Iterator[None]:
    """Within one pass, put `hook(site, output)` in the place of each site's output."""
    counts = dict.fromkeys((site.name for site in sites), 0)

    def count(site: Site, _: Structure, result: Structure) -> Structure:
        counts[site.name] += 1
        return hook(site, result) if counts[site.name] - 1 == (site.call or 0) else result

    with tapped(
        [call_tap(site.place.layer, functools.partial(count, site)) for site in sites if site.place]
    ):
        yield
    for site in sites:
        require_call(site, counts[site.name])


def require_call(site: Site, count: int) -> None:
    name = site.name if site.call is None else site.name.rpartition(":")[0]
    choices = [f"{name}:{call}" for call in range(count)]
    if not count:
        problem = (
            "never runs in this call of the model, so it has no output. Choose a layer that does"
        )
    elif site.call is None and count > 1:
        problem = (
            f"runs several times in one call, so it has no single output. Pass one of {choices}"
        )
    elif site.call is not None and site.call >= count:
        problem = f"runs only {count} time(s), counted from 0. Pass one of {choices}"
    else:
        return
    raise ValueError(f"Layer '{name}' {problem}. Received: wrt={site.name!r}")


def in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """`new` in the dtype of `old` and with its mask."""
    # A new tensor, so that the mask of this pass does not stick to the caller's.
    return with_mask(ops.cast(new, old.dtype) * 1, get_mask(old)) if is_float(old) else old
