"""How much of kgrad's time is in the framework's own kernels, on TensorFlow or torch.

Run it as `python -m benchmarks.kernels`, with `KERAS_BACKEND` set.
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
from benchmarks.contenders import BACKEND


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def profiled(run, *names):
    """The seconds of one call in the functions with these names, and in all."""
    profile = cProfile.Profile()
    profile.runcall(run)
    stats = pstats.Stats(profile)
    found = [entry[3] for (*_, name), entry in stats.stats.items() if name.endswith(names)]
    return sum(found), stats.total_tt


def in_kernels(run):
    if BACKEND == "tensorflow":
        return profiled(run, "TFE_Py_Execute>")[0]
    with torch.profiler.profile() as profile:
        run()
    events = profile.key_averages()
    return sum(each.self_cpu_time_total for each in events if each.key.startswith("aten::")) / 1e6


def peak_rate():
    """Operations a second in a large product of matrices, the best that the machine does."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(seconds(lambda: matrix @ matrix) for _ in range(8))


def ceiling(peers, rate):
    """Captum's time over that of its products and convolutions alone, at the peak `rate`."""
    with FlopCounterMode(display=False) as counter:
        peers[0]()
    theirs = min(np.median([seconds(peer) for _ in range(3)]) for peer in peers)
    return theirs * rate / counter.get_total_flops()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    random, rate = np.random.default_rng(0), peak_rate()
    print(timing.settings(), f"A large product runs at {rate / 1e9:.0f} GFLOPS.\n")
    print("| work | in kernels | ceiling | analysis |\n|---|--:|--:|--:|")
    wanted = ("dy/dx", "`Linear`", "one-probe", "2 inputs")
    small = (
        (title, *case(*rest))
        for title, (case, *rest) in speed.CASES.items()
        if any(word in title for word in wanted)
    )
    for title, field, draw in itertools.chain(large.image_cases(), large.text_cases(), small):
        data = draw(random)
        ours = field[0].prepare(*data)
        analysis, first = profiled(ours, "analyse_data", "measure_shapes", "find_feature_map")
        turns = range(3 if seconds(ours) > 0.1 else 21)
        share = np.median([in_kernels(ours) / seconds(ours) for _ in turns])
        peers = [each.prepare(*data) for each in field if each.name.startswith("Captum")]
        most = f"{ceiling(peers, rate):.1f}" if peers and title not in speed.CASES else ""
        print(f"| {title} | {min(share, 1):.0%} | {most} | {analysis / first:.0%} |", flush=True)
