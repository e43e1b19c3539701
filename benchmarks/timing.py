"""Time contenders side by side."""

import contextlib
import ctypes
import dataclasses
import gc
import json
import os
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.hardware import ACCELERATOR, BACKEND

TIE_ALLOWANCE = 1e-2
# Freed arrays then go straight back to the system. glibc and oneDNN would keep them for the next
# call, whose memory would not show.
UNPOOLED = {"MALLOC_MMAP_THRESHOLD_": str(2**17), "TF_ENABLE_ONEDNN_OPTS": "0"}


@dataclasses.dataclass
class Contender:
    name: str
    #: Takes the weights and the data, outside the clock, and returns the function to time.
    #: That returns a function that fetches the result, again outside the clock.
    prepare: Callable
    #: The relative error allowed from the first contender; `None` if they are not meant to agree.
    tolerance: float | None = 2e-3
    #: Runs before the race. kgrad compiles a query only once it is repeated.
    warm_up: int = 0


class PeakMemory:
    """How far the accelerator's memory rises, in MB. On a CPU it is the process's, on Linux."""

    def __enter__(self):
        gc.collect()
        synchronize()
        if ACCELERATOR:
            self._start = ACCELERATOR.start() / 2**20
            return self
        ctypes.CDLL(None).malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        self._start = _status("VmRSS")
        return self

    def __exit__(self, *_):
        synchronize()
        peak = ACCELERATOR.peak() / 2**20 if ACCELERATOR else _status("VmHWM")
        self.megabytes = peak - self._start


def synchronize():
    if ACCELERATOR:
        ACCELERATOR.synchronize()


def on_host(tensor):
    """A tensor of any framework and device, as an array."""
    return tensor.numpy(force=True) if hasattr(tensor, "is_cuda") else np.asarray(tensor)


def _status(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def measure(run, with_memory=False):
    """Seconds, peak memory and result. A contender in another process measures itself."""
    if hasattr(run, "measure"):
        return run.measure(with_memory)
    with PeakMemory() if with_memory else contextlib.nullcontext() as peak:
        synchronize()
        started = time.perf_counter()
        fetch = run()
        synchronize()
        seconds = time.perf_counter() - started
    return seconds, peak.megabytes if peak else 0.0, fetch()


def require_agreement(name, result, expected, tolerance):
    """Nine rows in ten must be within `tolerance`, and the whole within `TIE_ALLOWANCE` or that.

    In a few rows, rounding breaks a near tie in ReLU or pooling the other way, and both gradients
    are right. A result without rows counts as one row.
    """
    rows = len(expected) if expected.ndim > 1 else 1
    errors = np.linalg.norm((result - expected).reshape(rows, -1), axis=1)
    errors /= np.linalg.norm(expected)
    most, whole = np.percentile(errors, 90) * np.sqrt(rows), np.linalg.norm(errors)
    if not (most <= tolerance and whole <= max(tolerance, TIE_ALLOWANCE)):
        raise AssertionError(f"{name} differs by {most:.1e} in most rows and {whole:.1e} in all")


def race(title, contenders, draw, rounds):
    """Each round has new weights and data, and a new order. Of variants, the best is shown.

    A contender's variants share its name up to a comma. The first contender is the yardstick.
    """
    random = np.random.default_rng(0)
    seconds, peaks = np.zeros((len(contenders), rounds + 1)), np.zeros(len(contenders))
    for contender in contenders:
        for _ in range(contender.warm_up):
            contender.prepare(*draw(random))()
    for turn in range(rounds + 1):
        (weights, data), other = draw(random), draw(random)
        results = {}
        for index in random.permutation(len(contenders)):
            # Once unclocked on other values, so that caches and allocators are as in steady use.
            if turn:
                peaks[index] += measure(contenders[index].prepare(*other), turn == 1)[1]
            run = contenders[index].prepare(weights, data)
            seconds[index, turn], _, results[index] = measure(run)
        for index, contender in enumerate(contenders):
            if contender.tolerance is not None:
                name = f"{title}: {contender.name}"
                require_agreement(name, results[index], results[0], contender.tolerance)

    medians, best = np.median(seconds[:, 1:], axis=1), {}
    for index in np.argsort(-medians):
        best[contenders[index].name.split(",")[0]] = index
    for name, at in sorted(best.items(), key=lambda pair: pair[1])[1:]:
        ratio = np.median(seconds[at, 1:] / seconds[0, 1:])
        row(title, f"{1e3 * medians[0]:,.1f}", name, f"{ratio:.2f}", *map(round, peaks[[0, at]]))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def start_races():
    print(settings())
    header("work", "kgrad, ms", "rival", "its time over kgrad's", "kgrad, MB", "rival, MB")


def in_fresh_process(module, *arguments, for_memory=True):
    """What `python -m module arguments` prints, as JSON."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = {**os.environ, **UNPOOLED} if for_memory else None
    done = subprocess.run(command, capture_output=True, check=True, env=environment)
    return json.loads(done.stdout)


def settings():
    """What a figure depends on besides the code."""
    device = f"Device: {ACCELERATOR.name if ACCELERATOR else f'{os.cpu_count()} CPU cores'}."
    if BACKEND != "tensorflow":
        return f"{device} Back end: {BACKEND}."
    from tensorflow.python.util import _pywrap_util_port

    if not _pywrap_util_port.IsMklEnabled():
        return f"{device} Back end: TensorFlow, with oneDNN off."
    return f"{device} Back end: TensorFlow, with oneDNN on. Its pool hides the memory of a race."
