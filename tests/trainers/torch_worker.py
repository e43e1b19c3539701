"""One of two processes that share a batch. It prints its model's state after two epochs."""

import argparse
import json

import keras
from torch import distributed

from tests.helpers.assertions import state_of
from tests.helpers.trainers import QUIET, X, Y, averaging

parser = argparse.ArgumentParser()
parser.add_argument("--index", type=int)
parser.add_argument("--ports", nargs="+")
options = parser.parse_args()
address = f"tcp://127.0.0.1:{options.ports[0]}"
distributed.init_process_group("gloo", address, rank=options.index, world_size=2)
keras.utils.set_random_seed(options.index)  # The second starts from other weights.
model, rows = averaging(), [slice(7), slice(7, None)][options.index]
logs = model.fit(X[rows], Y[rows], epochs=2, **QUIET).history
print(json.dumps([logs, [value.tolist() for value in state_of(model)]]))
distributed.destroy_process_group()
