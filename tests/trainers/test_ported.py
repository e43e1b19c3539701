"""A class that only changes its step gives what it gave natively on TensorFlow."""

import pickle

import pytest

from tests.helpers.assertions import close
from tests.helpers.ported import CLASSES, outcome
from tests.helpers.runtime import MODES, run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "results"
    code = "import runpy; runpy.run_module('tests.helpers.ported', run_name='__main__')"
    run_python(code, path, backend="tensorflow")
    return pickle.loads(path.read_bytes())


def test_the_same_logs_weights_and_state(native):
    """It is one test, so that only one worker runs the native classes."""
    for name, kind in CLASSES.items():
        for mode in list(MODES.values())[:2]:
            logs, *state = outcome(kind, False, **mode)
            assert sorted(logs) == sorted(native[name][0]), name
            close([logs, *state], native[name], 1e-3, 1e-5)
