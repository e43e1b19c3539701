"""Where the time of the full-size queries goes, on TensorFlow.

Run it as `python -m benchmarks.kernels`.
"""

import cProfile
import itertools
import pstats
import time
import warnings

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import large, speed, timing


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def shares(run):
    """Of one call: the share in TensorFlow's kernels, and that in kgrad's trials of the model."""
    profile = cProfile.Profile()
    profile.runcall(run)
    stats = pstats.Stats(profile)

    def share(*names):
        found = [entry[3] for (*_, name), entry in stats.stats.items() if name.endswith(names)]
        return sum(found) / stats.total_tt

    return share("TFE_Py_Execute>"), share("intake_of", "take_survey", "find_feature_map")


def peak_rate():
    """Operations a second in a large product of matrices, the best that the machine does."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(seconds(lambda: matrix @ matrix) for _ in range(8))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    random, rate = np.random.default_rng(0), peak_rate()
    print(timing.settings(), f"A large product runs at {rate / 1e9:.0f} GFLOPS.\n")
    print(
        "| work | in kernels | the most that Captum's time could be over | trials, of the first "
        "call |"
    )
    print("|---|--:|--:|--:|")
    small = [
        (title, *case(*rest)) for title, (case, *rest) in speed.CASES.items() if "dy/dx" in title
    ]
    for title, field, draw in itertools.chain(large.image_cases(), large.text_cases(), small):
        data = draw(random)
        ours = field[0].prepare(*data)
        peers = [each.prepare(*data) for each in field if each.name.startswith("Captum")]
        trials = shares(ours)[1]
        kernels = np.median([shares(ours)[0] for _ in range(3)])
        with FlopCounterMode(display=False) as counter:
            peers[0]()
        theirs = min(np.median([seconds(peer) for _ in range(3)]) for peer in peers)
        ceiling = theirs * rate / counter.get_total_flops()
        print(f"| {title} | {kernels:.0%} | {ceiling:.1f} | {trials:.0%} |", flush=True)
