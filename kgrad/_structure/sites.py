"""The meaning of `wrt`: the inputs and layer outputs that are differentiated."""

import difflib
import re

import keras

from kgrad._structure.layer_tree import Site, layer_sites


def find_site(model: keras.Layer, name: str, input_names: list[str]) -> Site:
    if name in input_names:
        return Site(name, position=input_names.index(name))
    found, call = matching_sites(model, name), None
    if not found and (numbered := re.fullmatch(r"(.+):(\d+)", name)):
        found, call = matching_sites(model, numbered[1]), int(numbered[2])
    if not found:
        known = input_names + [site.path for site in layer_sites(model)]
        by_name = {path.rsplit("/", 1)[-1]: path for path in known} | {path: path for path in known}
        near = [by_name[match] for match in difflib.get_close_matches(name, by_name, 5, 0.5)]
        guess = f"Did you mean one of {sorted(set(near))}? " if near else ""
        raise ValueError(
            f"`wrt` must name an input or a layer of model '{model.name}'. {guess}It has "
            f"{known[:20]}{' and more' * (len(known) > 20)}. Received: wrt={name!r}"
        )
    if len({id(site.layer) for site in found}) > 1:
        paths = [full_path(model, site) for site in found]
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
    return found[0]._replace(path=name, call=call)


def matching_sites(model: keras.Layer, name: str) -> list[Site]:
    """The layers whose path is `name`, or ends in it."""
    every = list(layer_sites(model))
    found = [site for site in every if site.path == name and "/" in name]
    found = found or [site for site in every if f"/{site.path}".endswith(f"/{name}")]
    return found or [site for site in every if f"{model.name}/{site.path}" == name]


def full_path(model: keras.Layer, site: Site) -> str:
    return site.path if "/" in site.path else f"{model.name}/{site.path}"
