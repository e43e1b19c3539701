"""Whether an inner layer's output has the batch's rows on its first axis, in their order."""

from collections.abc import Callable

import numpy as np
from keras import ops

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.samples import PROBE_ROWS
from kgrad._analysis.verdicts import Verdict
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.structures import widened
from kgrad._core.tensors import at_least_float32, ramp, sum_rows
from kgrad._core.types import Structure


def probe_point(
    analysis: Analysis, linearize: Callable[[Structure], Linearization], checks_order: bool
) -> Verdict[bool]:
    """`linearize(x)` gives the output as a function of the inner layers.

    A model whose rows are coupled has no order to check, so only the sizes are.
    """
    rows = analysis.fixed_rows or PROBE_ROWS
    watched = np.arange(rows) % 2 == 0

    def sizes(x: Structure) -> list[Tensor]:
        """For each entry of a layer's first axis, how far the watched rows depend on it."""
        linearized = linearize(x)
        y = at_least_float32(linearized.y)
        flags = ops.convert_to_tensor(watched.reshape(-1, *[1] * (len(y.shape) - 1)), y.dtype)
        return [sum_rows(ops.abs(g)) for g in widened(linearized.plain_pull([flags * ramp(y)]))]

    found = analysis.probe(sizes)
    if others := [each.shape for each in found.value if each.shape != (rows,)]:
        size = others[0][0] if others[0] else "no"
        return Verdict(False, f"for {rows} rows its first axis has {size} entries", found.until)
    finite = [np.nan_to_num(each, posinf=0) for each in found.value]
    if checks_order and any(each[~watched].sum() > 1e-2 * each[watched].sum() for each in finite):
        return Verdict(False, "a row's result depends on other entries of that axis", found.until)
    return Verdict(True, found.reason, found.until)
