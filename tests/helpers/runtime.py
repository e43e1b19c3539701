"""The active back end, and other processes."""

import os
import pathlib
import subprocess
import sys

import keras

BACKEND = keras.config.backend()
ROOT = pathlib.Path(__file__).parents[2]


# torch has no graph mode but `torch.compile`, which has a test of its own.
MODES = {
    "tensorflow": {
        "eager": {"run_eagerly": True},
        "graph": {"jit_compile": False},
        "xla": {"jit_compile": True},
    },
    "jax": {"eager": {"run_eagerly": True}, "xla": {"jit_compile": True}},
    "torch": {"eager": {}},
}[BACKEND]


def environment(backend):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": path}


def run_python(code, *arguments, backend=BACKEND, cwd=None):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=environment(backend),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
