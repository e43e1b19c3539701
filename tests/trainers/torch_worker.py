"""One of two processes that share a batch. It prints each model's state after two epochs."""

import argparse
import json

import keras
from torch import distributed

import kgrad
from tests.helpers.assertions import state_of
from tests.helpers.trainers import QUIET, X, Y, averaging, chunked

parser = argparse.ArgumentParser()
parser.add_argument("--index", type=int)
parser.add_argument("--ports", nargs="+")
options = parser.parse_args()
address = f"tcp://127.0.0.1:{options.ports[0]}"
distributed.init_process_group("gloo", address, rank=options.index, world_size=2)
keras.utils.set_random_seed(options.index)  # The second starts from other weights.
rows, results = [slice(7), slice(7, None)][options.index], []
for model, y in ((averaging(), Y), chunked(kgrad.ChunkedHead)):
    logs = model.fit(X[rows], y[rows], epochs=2, **QUIET).history
    results.append([logs, [value.tolist() for value in state_of(model)]])
print(json.dumps(results))
distributed.destroy_process_group()
