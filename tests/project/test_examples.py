"""Runs every example in its short form, and checks what it prints."""

import re
import runpy
import sys

import matplotlib.pyplot as plt
import pytest

from tests.helpers.noise import ignoring, last_bias_untrained
from tests.helpers.runtime import BACKEND, ROOT

SERVED = BACKEND != "torch"
# What each must print, and the files that it must write.
EXAMPLES = {
    "attributions": (r"test accuracy: \d", ["attributions.png"]),
    "bessel_fit": (r"k from fit: (2\.\d+); from SciPy's curve_fit: \1", []),
    "dead_relu": (
        r"plain: slope -1.00.*\nsurrogate(: slope 2.00, intercept 1.00\n)least squares\1",
        [],
    ),
    "burgers": (r"relative L2 error: \d\.\d\de-0[1-9]", ["burgers.png"]),
    "domain_adversarial": (r"\nreversal: \d.* on faded ones", []),
    "equilibrium": (r"worst residual in the last batch: \d\.\de-0[4-9]", []),
    "feedback_alignment": (r"wrong: \['inputs'\]\n.*passed: True", []),
    "forces": (r"force error, relative: 0\.[0-6]", []),
    "kdv": (r"a = -?\d.*, b = -?\d", []),
    "poisson": (r"relative L2 error: \d\.\de-0[67]", ["poisson.png"]),
    "monotone": (r"factor 100: .* violations [01]?\d\.\d%", ["monotone.png"]),
    "pushforward": (r"rises most: 8; falls most: 3", []),
    "quantization": (
        r"2 bits, trained: (\d+\.\d)" + r".*\n.*exported: \1%" * SERVED,
        ["saved"] * SERVED,
    ),
    "quickstart": (r"bmi +(-?\d\.\d+)" + r" +\1\n" * SERVED, ["saved"] * SERVED),
    "reversible": (r"right: True\ntest accuracy: [6-9]\d", []),
    "robustness": (r"adversarial +\d", ["robustness.png"]),
    "sensitivity_report": (r"per std\n-.*\n(\w+ .*\n){10}", ["sensitivity.png"]),
    "vanishing": (
        r"sigmoid: .* vanish at layer 'sigmoid/hidden_\d'.*\ntanh: accuracy [\d.]+%\.\n",
        ["vanishing.png"],
    ),
    "serving": (r"imported: \[\]\n.*\n.* by \de-0[5-9]", ["digits.onnx", "images.npy", "maps.npy"]),
    "sharpness": (r"(epoch .* by \de-0[5-9]\n){2}", []),
    "wrong_labels": (r"labels: (0\.9[7-9]|1\.00)", ["wrong_labels.png"]),
    "wgan_gp": (r"untrained: 3\.\d+\n  trained: [12]\.", ["wgan_gp.png"]),
    "maml": (r"after one step [1-4]\.\d+; untrained [3-5]\.", []),
    "actor_critic": (r"untrained: \d\d steps.*\ntrained: (\d{3}|[4-9]\d) steps", []),
    "preferred_images": (
        r"0\.[0-3] at first, ([1-9]\d*\.\d|0\.[4-9]) at last",
        ["preferred_images.png"],
    ),
    "flat_minima": (r"adaptive, rho 2 +1 +\d.* \d+\.\d ± 0\.0\n", []),
    "helmholtz": (r"(?s)fixed weights +\d\.\de.*\nnorm +\d\.\de", []),
    "wrong_rule": (r"(?s)wrong/w .*WRONG.*trained to w = 0\.00.*trained to w = 1\.710", []),
}


def test_no_example_is_left_out():
    # `test_distribution.py` runs `multi_worker.py`, in two processes.
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {
        *EXAMPLES,
        "__init__",
        "common",
        "multi_worker",
    }


@ignoring("Epoch .* gradients vanish")
@last_bias_untrained
@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch, capsys):
    if name == "serving" and BACKEND != "tensorflow":
        pytest.skip("Only TensorFlow's graphs convert to ONNX")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    plt.close("all")
    pattern, files = EXAMPLES[name]
    printed = capsys.readouterr().out
    assert re.search(pattern, printed), printed
    assert sorted(path.name for path in tmp_path.iterdir()) == files
