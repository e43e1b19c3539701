"""Two devices in this process, and two processes on this machine."""

import contextlib
import functools
import socket
import subprocess
import sys

import keras

from tests.helpers.runtime import BACKEND, environment


@functools.cache
def mirrored_strategy():
    """One for the process: the collective ops of two strategies clash."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@contextlib.contextmanager
def two_devices():
    if BACKEND == "tensorflow":
        with mirrored_strategy().scope():
            yield
    else:
        devices = keras.distribution.list_devices("cpu")
        assert len(devices) == 2
        with keras.distribution.DataParallel(devices=devices).scope():
            yield


def run_two_workers(script):
    """What `script --ports A B --index I` prints, for I of 0 and 1, on two free local ports."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        ports = [str(each.getsockname()[1]) for each in (first, second)]
    workers = [
        subprocess.Popen(
            [sys.executable, str(script), "--ports", *ports, "--index", str(index)],
            stdout=subprocess.PIPE,
            text=True,
            env=environment(BACKEND),
        )
        for index in range(2)
    ]
    try:
        return [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
