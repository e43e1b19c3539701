"""Check the whole table, and rewrite the docs' page from the results.

Run it as `python -m tests.operator_table FOLDER`. The results gather in that folder, so a run that
was interrupted goes on where it stopped.
"""

import argparse
import concurrent.futures
import json
import os
import pathlib
import re
import subprocess
import sys

from tests.helpers.runtime import environment
from tests.operator_table.page import write_page
from tests.operator_table.table import CASES

#: By its name, the back end of each run, its modes and its environment.
RUNS = {
    "torch": ("torch", ["eager"], {}),
    "jax": ("jax", ["xla"], {}),
    "tensorflow": ("tensorflow", ["eager", "graph", "xla"], {"TF_ENABLE_ONEDNN_OPTS": "0"}),
    "onednn": ("tensorflow", ["graph"], {"TF_ENABLE_ONEDNN_OPTS": "1"}),
    "files": ("tensorflow", ["onnx", "litert"], {"TF_ENABLE_ONEDNN_OPTS": "0"}),
}
_SUBSETS = {
    # The layers and losses of a file are made of the same operators.
    "files": r"^ops\.",
    # These are the kinds of op for which oneDNN has kernels.
    "onednn": "(?i)conv|pool|norm|matmul|einsum|dense|dot|elu|softmax|tanh|sigmoid|silu|mish|concat"
    "|transpose|slice|pad|ops.(add|multiply|subtract|maximum)",
}
_CHUNK = 100


def read(path):
    """By label, the latest result of each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(row := json.loads(line))["label"]: row["modes"] for line in lines}


def work(path, labels):
    backend, modes, settings = RUNS[path.stem]
    while labels:
        command = [sys.executable, "-m", "tests.operator_table.worker", path, *modes]
        variables = environment(backend) | settings | {"PYTEST_XDIST_WORKER": "table"}
        done = subprocess.run(
            command, input="\n".join(labels), env=variables, text=True, capture_output=True
        )
        labels = [label for label in labels if label not in read(path)]
        if labels:  # The first of them took the process down.
            crash = {"orders": ["error"], "details": [f"The process died: {done.stderr[-400:]}"]}
            with path.open("a") as file:
                row = {"label": labels.pop(0), "modes": dict.fromkeys(modes, crash)}
                file.write(json.dumps(row) + "\n")


def forget(path, pattern):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    path.write_text("".join(line for line in lines if not re.search(pattern, line)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--again", help="Repeat the cases whose line matches this pattern.")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    jobs = []
    for path in (options.folder / f"{run}.jsonl" for run in options.runs):
        if options.again:
            forget(path, options.again)
        finished = read(path)
        wanted = _SUBSETS.get(path.stem, "")
        left = [label for label in CASES if re.search(wanted, label) and label not in finished]
        jobs += [(path, left[start : start + _CHUNK]) for start in range(0, len(left), _CHUNK)]
    with concurrent.futures.ThreadPoolExecutor(options.processes) as pool:
        list(pool.map(lambda job: work(*job), jobs))
    if options.runs == list(RUNS):
        write_page({run: read(options.folder / f"{run}.jsonl") for run in RUNS})
