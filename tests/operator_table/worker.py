"""One process of the whole run. It reads labels from its input, and appends a line for each."""

import json
import sys
import time
import warnings

import tests.conftest  # noqa: F401
from tests.operator_table.checking import Check
from tests.operator_table.serving import FORMATS, check_file
from tests.operator_table.subject import describe
from tests.operator_table.table import CASES

if __name__ == "__main__":
    path, *modes = sys.argv[1:]
    warnings.simplefilter("ignore")
    for label in sys.stdin.read().splitlines():
        case, start = CASES[label], time.perf_counter()
        try:
            check = Check(case)
        except Exception as error:  # Keras cannot build the layer on this back end.
            lacking = {"orders": ["no forward pass"], "details": [describe(error)]}
            found = dict.fromkeys(modes, lacking)
        else:
            found = {m: check_file(case, m) if m in FORMATS else check.run(m) for m in modes}
        with open(path, "a") as file:
            seconds = round(time.perf_counter() - start, 1)
            file.write(json.dumps({"label": label, "seconds": seconds, "modes": found}) + "\n")
