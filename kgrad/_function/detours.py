"""Refuse a function whose output depends on its input by way of NumPy."""

from kgrad._backend import Tensor, native
from kgrad._core.passes import running, tracing
from kgrad._core.state import isolated
from kgrad._core.structures import float_positions, floats_of, replace_leaves
from kgrad._core.types import Structure, TensorFunction


def without_detours(f: TensorFunction, x: Structure) -> Structure:
    """Compute `f(x)`, and in eager code raise if it goes through NumPy.

    A graph or a trace can refuse in the backward pass. In eager code nothing of the detour is left
    by then.
    """
    with native.host_reads() as reads:
        y = f(x)
    if not reads or any(trace.checking for trace in running.traces):
        return y

    def rerun(floats: list[Tensor]) -> list[Tensor]:
        with isolated(), tracing(checking=True):
            return floats_of(f(replace_leaves(x, float_positions(x), floats)))

    if native.host_sources(rerun, floats_of(x), past_stops=False):
        raise ValueError(
            "The output does not depend differentiably on its input: the way leads through NumPy "
            "or Python numbers, which have no derivative. Give that step a rule with "
            "`kgrad.custom_gradient`, or put `stop_gradient` on its result to leave it out."
        )
    return y
