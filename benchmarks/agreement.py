"""Every row against Captum, on data with no near tie in a ReLU or a pooling window.

The races allow for such ties, and a few wrong rows could hide in that allowance. ResNet-18 has too
many units for any image to be free of them, so it runs with softplus and average pooling. Run it as
`python -m benchmarks.agreement`, on TensorFlow.
"""

import warnings

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks import large, native_torch, networks, speed

TOLERANCE, MARGIN = 2e-3, 1e-6


class Margins(TorchFunctionMode):
    """For each row, the least change of a unit that would move a kink."""

    least = torch.tensor(np.inf)

    def __torch_function__(self, function, _, args=(), kwargs=None):
        gaps = None
        if function in (torch.relu, torch.Tensor.relu):
            gaps = args[0].abs()
        elif function is functional.max_pool2d:
            windows = args[0].unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
            top, second = windows.topk(2).values.unbind(-1)
            gaps = torch.where(top > 0, top - second, np.inf)
        if gaps is not None:
            self.least = torch.minimum(self.least, gaps.flatten(1).amin(1))
        return function(*args, **(kwargs or {}))


def without_ties(weights, x, scales):
    weights, free = [torch.tensor(weight).double() for weight in weights], True
    for scale in scales:
        with Margins() as margins:
            native_torch.forward(weights, torch.tensor(x) * scale)
        free &= margins.least.numpy() > MARGIN * scale
    return x[free]


def compare(title, field, weights, x):
    ours, theirs = (
        next(each for each in field if each.name.startswith(name)).prepare(weights, x)()()
        for name in ("kgrad", "Captum")
    )
    errors, sizes = (
        np.linalg.norm(each.reshape(len(x), -1), axis=1) for each in (ours - theirs, theirs)
    )
    worst = (errors / sizes).max()
    print(f"| {title} | {len(x)} | {worst:.0e} |", flush=True)
    assert worst <= TOLERANCE


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    random = np.random.default_rng(0)
    path = (np.polynomial.legendre.leggauss(networks.IG_STEPS)[0] + 1) / 2
    print("| work | rows | worst row's relative error |\n|---|--:|--:|")
    for name in ("mlp", "cnn"):
        for title, (field, _), scales in (
            ("dy/dx", speed.input_gradient(name, 1024), [1.0]),
            ("integrated gradients", speed.integrated(name, ""), path),
        ):
            weights, x = speed.drawer(getattr(networks, name)(), 512)(random)
            # Near the baseline, larger biases would drown what tells two pixels apart.
            weights = [w * 1e-2 if w.ndim == 1 and len(scales) > 1 else w for w in weights]
            x = without_ties(weights, x.astype("float64"), scales).astype("float32")
            compare(f"{name.upper()}, {title}", field, weights, x)
    for title, field, draw in (*large.image_cases(smooth=True), *large.text_cases()):
        compare(title, field, *draw(random))
