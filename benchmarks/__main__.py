"""Run the speed and memory benchmarks on each back end, and print Markdown tables."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax", "torch"])
parser.add_argument("--only", default="", help="part of a case's title, or 'memory'")
parser.add_argument("--rounds", default="15")
parser.add_argument("--xplique", default="", metavar="PYTHON", help="a Python that has Xplique")
options = parser.parse_args()

for backend in options.backends:
    print(f"\n## {backend}\n", flush=True)
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    speed = ["benchmarks.speed", options.only, options.rounds, options.xplique]
    commands = {"": [speed, ["benchmarks.memory"]], "memory": [["benchmarks.memory"]]}
    for command in commands.get(options.only, [speed]):
        subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
