"""Read or replace the output of an inner layer while the model runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.state import isolated
from kgrad._core.structures import widened
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import Site


class _Captured(BaseException):
    """Ends a pass early. Not an `Exception`, so that Keras does not rewrite it."""


def capture(sites: Sequence[Site], forward: Callable[[], object]) -> dict[str, Structure]:
    """The outputs of these layers, by name, from a pass that goes no further than it must."""
    captured, outside = {}, native.current_trace()

    def keep(site: Site, result: Structure) -> Structure:
        require_reachable(site, outside)
        # In a half type, a small gradient would underflow on arrival.
        captured[site.path] = widened(result)
        if len(captured) == len(sites):
            raise _Captured
        return result

    # The scope drops this pass's effects, so the real one draws the same dropout masks.
    with contextlib.suppress(_Captured), isolated(), intercepted(sites, keep):
        forward()
    return captured


def require_reachable(site: Site, outside: object) -> None:
    """Raise if the running layer is inside a compiled loop or branch.

    `outside` is the trace that was current when the pass began.
    """
    if native.current_trace() is not outside:
        raise ValueError(
            f"Layer '{site.path}' runs inside `ops.cond`, a loop or a compiled function, where "
            "its output cannot be reached. Name a layer outside it, or choose with `ops.where`."
        )


@contextlib.contextmanager
def intercepted(
    sites: Sequence[Site], hook: Callable[[Site, Structure], Structure]
) -> Iterator[None]:
    """Within one pass, put `hook(site, output)` in the place of each site's output."""
    counts = dict.fromkeys((site.path for site in sites), 0)

    def count(site: Site, _: Structure, result: Structure) -> Structure:
        counts[site.path] += 1
        return hook(site, result) if counts[site.path] - 1 == (site.call or 0) else result

    with tapped(
        [call_tap(site.layer, functools.partial(count, site)) for site in sites if site.layer]
    ):
        yield
    for site in sites:
        require_call(site, counts[site.path])


def require_call(site: Site, count: int) -> None:
    name = site.path if site.call is None else site.path.rpartition(":")[0]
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
    raise ValueError(f"Layer '{name}' {problem}. Received: wrt={site.path!r}")


def in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """`new` in the dtype of `old` and with its mask."""
    # Make a new tensor, so that the mask of this pass does not stick to the caller's.
    return with_mask(ops.cast(new, old.dtype) * 1, get_mask(old)) if is_float(old) else old
