"""Run the speed and memory benchmarks on each back end, and print Markdown tables."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax", "torch"])
parser.add_argument("--rounds", default="7")
parser.add_argument("--xplique", default="", metavar="PYTHON", help="a Python that has Xplique")
options = parser.parse_args()

for backend in options.backends:
    print(f"\n## {backend}\n", flush=True)
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    for command in (
        ["benchmarks.large", options.rounds],
        ["benchmarks.speed", "", options.rounds, options.xplique],
        *([f"benchmarks.{name}"] for name in ("first_call", "training", "cycle_gan", "methods")),
        *([f"benchmarks.{name}"] for name in ("memory", "reversible", "attention", "chunked_head")),
    ):
        subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
