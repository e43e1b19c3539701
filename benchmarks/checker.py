"""How many seeded faults `check_gradients` catches, how often it cries wolf, and how fast it is."""

import argparse
import itertools
import time

import keras
import numpy as np

import kgrad
from tests.helpers import checker_cases as cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)

    faults = list(itertools.product(cases.WRONG_RULES, seeds))
    missed = [(case, seed) for case, seed in faults if not cases.is_caught(*case, seed)]
    print(f"caught and named {len(faults) - len(missed)} of {len(faults)} faults", *missed)

    runs = list(itertools.product(cases.STOCK_LAYERS, seeds, cases.SCALES))
    alarms, blunt = 0, 0
    for run in runs:
        report = cases.check_stock_layer(*run)
        blunt += bool(report.inconclusive)
        if not report.passed:
            alarms += 1
            print(run, report, sep="\n", flush=True)
    print(f"{alarms} false alarms in {len(runs)} checks; {blunt} were inconclusive")

    model = keras.Sequential(
        [
            keras.Input((784,)),
            kgrad.Linear(1024, "relu"),
            kgrad.Linear(200, "relu"),
            kgrad.Linear(10),
        ]
    )
    started = time.perf_counter()
    kgrad.check_gradients(model, np.random.default_rng(0).standard_normal((8, 784)))
    print(f"{model.count_params():,} weights checked in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
