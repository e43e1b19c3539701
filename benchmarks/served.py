"""ResNet-18 in ONNX Runtime and LiteRT: a file with dy/dx, against Keras's own forward file.

Run it as `python -m benchmarks.served`, on TensorFlow.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import kgrad
from benchmarks.large_networks import resnet

THREADS, ROUNDS = 2, 15


def server(kind, path):
    if kind == "litert":
        runner = Interpreter(str(path), num_threads=THREADS).get_signature_runner()
        return lambda x: runner(**dict.fromkeys(runner.get_input_details(), x))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # Two sessions take turns.
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})


def seconds(serve, x):
    serve(x)
    started = time.perf_counter()
    serve(x)
    return time.perf_counter() - started


if __name__ == "__main__":
    model, x = resnet(), np.random.default_rng(0).standard_normal((1, 224, 224, 3), "float32")
    model(x)
    print("| format | forward, ms | time over forward | size over forward | export, s |")
    print("|---|--:|--:|--:|--:|")
    for kind, suffix in (("onnx", "onnx"), ("litert", "tflite")):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{name}.{suffix}") for name in ("forward", "gradient")]
            with contextlib.redirect_stdout(io.StringIO()):
                model.export(str(paths[0]), format=kind)
            started = time.perf_counter()
            kgrad.export(model, paths[1], format=kind, target="predicted")
            took, servers = time.perf_counter() - started, [server(kind, path) for path in paths]
            forward, both = np.array([[seconds(s, x) for s in servers] for _ in range(ROUNDS)]).T
            size = paths[1].stat().st_size / paths[0].stat().st_size
        print(
            f"| {kind} | {1e3 * np.median(forward):.0f} | {np.median(both / forward):.2f} "
            f"| {size:.2f} | {took:.0f} |",
            flush=True,
        )
