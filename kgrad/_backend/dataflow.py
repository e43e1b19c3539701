"""Follow values through a traced graph, to see where autodiff would lose track of them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple


class Node(NamedTuple):
    #: "stop" for `stop_gradient`, "host" for a call of Python, else "op".
    kind: str
    inputs: Sequence[Hashable]
    #: Only float outputs are listed, since no other kind carries a gradient.
    outputs: Sequence[Hashable]


def hidden_in(
    nodes: Iterable[Node],
    sources: Sequence[Hashable],
    results: Sequence[Hashable],
    *,
    by_stops: bool,
) -> set[int]:
    """The positions of the sources whose path to a result autodiff cannot follow.

    Such a path goes through Python code. With `by_stops`, one through `stop_gradient` counts too.
    """
    reached = {source: {position} for position, source in enumerate(sources)}
    hidden: dict[Hashable, set[int]] = {}

    def gather(marks: dict[Hashable, set[int]], keys: Sequence[Hashable]) -> set[int]:
        return set().union(*(marks.get(key, ()) for key in keys))

    for node in nodes:
        if arriving := gather(reached, node.inputs):
            lost = gather(hidden, node.inputs)
            if node.kind != "op":
                lost = arriving if node.kind == "host" or by_stops else set()
            reached.update(dict.fromkeys(node.outputs, arriving))
            hidden.update(dict.fromkeys(node.outputs, lost))
    return gather(hidden, results)
