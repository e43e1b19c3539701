"""Write `docs/operators.md` from the list of faults and the results of a whole run."""

import collections
import importlib.metadata

from tests.helpers.runtime import ROOT
from tests.operator_table.cases import CASES, NO_DERIVATIVE
from tests.operator_table.faults import FAULTS

PAGE = ROOT / "docs" / "operators.md"
_BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "torch"}
_RUNS = {
    ("tensorflow", "eager"): "TensorFlow, eager",
    ("tensorflow", "graph"): "TensorFlow, graph",
    ("tensorflow", "xla"): "TensorFlow, XLA",
    ("onednn", "graph"): "TensorFlow, graph with oneDNN",
    ("jax", "xla"): "JAX",
    ("torch", "eager"): "torch",
    ("files", "onnx"): "ONNX",
    ("files", "litert"): "LiteRT",
}
#: A case counts under the first of these that any of its orders has.
_OUTCOMES = ("wrong", "NaN", "error", "refused", "no forward pass", "no graph", "unclear", "right")
_COLUMNS = {
    "right": ["right"],
    "right as far as differences can tell": ["unclear"],
    "refused": ["refused"],
    "not in this mode": ["no forward pass", "no graph"],
    "another error": ["error"],
    "NaN": ["NaN"],
    "wrong": ["wrong"],
}

_TEXT = """\
<!-- Made by `python -m tests.operator_table FOLDER`. Edit tests/operator_table/page.py. -->
# Every op, checked

The frameworks get some derivatives wrong, and lack others. kgrad checks all that Keras offers, and
corrects or refuses what it finds. This page says which ops those are.

A correction acts inside kgrad's queries, `kgrad.ops`, penalties and `Derivatives`, and in the
weight gradient that `fit` takes through them. Your other code keeps the framework's own gradients.
A refusal is a `ValueError` that names the op and the order. To get past one, give that step
[a rule of your own](custom-gradients.md).

## What was checked

{cases} cases cover {names} functions, layers, activations and losses. Another {others} names have
nothing to differentiate. Each case is checked at orders 1 to 3 in all of its float arguments and
weights, mixed derivatives included, at ordinary points, zeros, ties and far from zero. The
reference is differences of the forward pass, in float64 where the op has it. ONNX and LiteRT files
of `keras.ops` are compared with TensorFlow's graph, up to order 2. TensorFlow runs with oneDNN off,
and again with it on for the kinds of op that it has kernels for.

The versions are {versions}, on a CPU.

{counts}

In float32, differences cannot always settle the second or third order. A case is "not in this mode"
if Keras cannot compute even its value there. For a file, "another error" is one of its converter or
runtime, which `kgrad.export` turns into a refusal. In eager TensorFlow it is a convolution with
channels first, whose gradient TensorFlow refuses on a CPU without oneDNN.

The cases of NaN are refusals that depend on the values; see [Limits](#limits).

{faults}

## Limits

- A refusal that depends on the values, such as that of a singular matrix, comes from TensorFlow as
  an `InvalidArgumentError` with kgrad's message. Under XLA the result is NaN instead.
- A function that you compiled yourself, with `tf.function` or `jax.jit`, keeps the ops that it was
  first traced with.
- On JAX, a float power of 0 inside a loop can give NaN, as can `det` of a matrix whose rank is
  short by two or more.
- At a kink, such as ReLU's at 0, the frameworks choose different slopes, and any of them passes.
  Entries that tie for a maximum must share a gradient of one.
"""


def _table(header, rows, alignment="---"):
    rule = ["---", *[alignment] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, rule, *rows])


def faults_section():
    sections = []
    for backend, title in _BACKENDS.items():
        rows = [
            (fault.ops, fault.order, fault.symptom, _remedy(fault))
            for fault in FAULTS
            if fault.backend == backend
        ]
        table = _table(["op", "from order", f"what {title} gives", "kgrad"], rows)
        sections.append(f"## {title}\n\n{table}")
    return "\n\n".join(sections)


def _remedy(fault):
    if fault.refused_from is None:
        return "corrects it"
    return "refuses" + f" from order {fault.refused_from}" * (fault.refused_from != fault.order)


def _counts(results):
    rows = []
    for (run, mode), title in _RUNS.items():
        found = [modes[mode]["orders"] for label, modes in results[run].items() if label in CASES]
        counts = collections.Counter(min(orders, key=_OUTCOMES.index) for orders in found)
        sums = [sum(counts[outcome] for outcome in each) for each in _COLUMNS.values()]
        rows.append([title, len(found), *sums])
    return _table(["mode", "cases run", *_COLUMNS], rows, "--:")


def write_page(results):
    """`results` holds, by run and then by label, what each mode gave."""
    titles = {"keras": "Keras", **_BACKENDS}
    versions = [f"{t} {importlib.metadata.version(n).partition('+')[0]}" for n, t in titles.items()]
    PAGE.write_text(
        _TEXT.format(
            cases=len(CASES),
            names=len({case.name for case in CASES.values()}),
            others=len(NO_DERIVATIVE),
            versions=", ".join(versions),
            counts=_counts(results),
            faults=faults_section(),
        )
    )
