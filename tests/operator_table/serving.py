"""Compare an ONNX or LiteRT file of one case with the TensorFlow graph that it was made from."""

import importlib

import keras
import numpy as np

from tests.operator_table.subject import Subject, derivatives, describe

FORMATS, ORDERS = ("onnx", "litert"), 2


def check_file(case, kind):
    """As `Check.run`. The export's own check of its file is left out, so it can hide nothing."""
    from kgrad._export.lowering.measuring import UnsupportedOperator
    from kgrad._export.lowering.rewriting import lower, trace

    subject, file = Subject(case), importlib.import_module(f"kgrad._export.{kind}_file")
    points = {name: np.tile(x, (3, 1)) for name, x in subject.points.items()}
    direction = case.random("directions").uniform(-1, 1, (1, subject.size)).astype("float32")
    orders, details = [], []
    for order in range(ORDERS, 0, -1):

        def function(rows, order=order):
            gradients = derivatives(subject.scalar, order, rows[0], direction)
            return [each[None] for each in (subject.outputs(rows[0]), *gradients)]

        try:
            traced = trace(function, [keras.InputSpec("float32", (None, subject.size))], [])
            traced(points["ordinary"])
        except Exception:  # The check of the graph itself says why.
            orders.insert(0, "no graph")
            continue
        names = {name: name for name in ("input_0", "output_0", "output_1", "output_2")}
        try:
            served = file.load(file.serialize(lower(traced, [points["ordinary"]]), names))
            results = {name: served({"input_0": x}) for name, x in points.items()}
        except Exception as error:
            orders.insert(0, "refused" if isinstance(error, UnsupportedOperator) else "error")
            details.insert(0, f"order {order}: {describe(error)}")
            continue
        wrong = {}
        for name, x in points.items():
            live = [each.numpy() for each in traced(x)]
            for at, expected in enumerate(live if (abs(live[0]) < 1e6).all() else ()):
                actual, finite = results[name][f"output_{at}"], np.isfinite(expected)
                allowed = 1e-3 * abs(expected) + 1e-4 * abs(expected[finite]).max(initial=1e-2)
                is_close = actual.shape == expected.shape and abs(actual - expected) <= allowed
                if not np.all(is_close | ~finite):
                    wrong.setdefault(max(at, 1), f"order {at}, {name}")
        orders = ["wrong" if at + 1 in wrong else "right" for at in range(order)] + orders
        return {"orders": orders, "details": [*wrong.values(), *details]}
    return {"orders": orders, "details": details}
