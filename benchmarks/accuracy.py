"""Integrated gradients to a stated accuracy: `steps="auto"` against fixed numbers of points.

It downloads DistilBERT and ResNet-18. Run it as `python -m benchmarks.accuracy`. A row's error is
the distance of its scores from those of a converged result, over the norm of the latter.
"""

import functools
import time

import keras
import keras_hub
import numpy as np
import torch
from captum import attr
from skimage import data

import kgrad
from benchmarks import timing
from benchmarks.pretrained import RESNET, weights_of
from benchmarks.torch_networks import torch_distilbert, torch_resnet
from examples.pretrained import text

CONVERGED, COUNTS = 320, (8, 12, 16, 24, 32, 40, 50, 64, 80, 100, 120, 140, 170, 200, 240)
REVIEWS = [
    "a gripping tale with a weak finish",
    "the director has lost his touch",
    "funny, sad and very true",
    "i could not wait for it to end",
    "far better than the book",
    "a waste of a good idea",
    "the children in the audience loved it",
    "nothing here is new, but it works",
    "loud, long and empty",
    "her performance alone is worth the ticket",
    "it never quite comes to life",
    "a quiet film that stays with you",
    "the plot makes no sense at all",
    "not the worst way to spend an evening",
    "beautifully shot and badly written",
    "i would gladly see it again",
    "the sequel that nobody asked for",
    "an odd mix of charm and boredom",
    "every scene is a small delight",
    "too clever for its own good",
]


def error(scores, converged):
    return np.linalg.norm(scores - converged) / np.linalg.norm(converged)


def fewest_points(scores_of, converged, allowed):
    """The first of `COUNTS` at which every row is within `allowed`."""
    rows = list(range(len(converged)))
    for count in COUNTS:
        failed = next((r for r in rows if error(scores_of(r, count), converged[r]) > allowed), None)
        if failed is None:
            return count
        rows.insert(0, rows.pop(rows.index(failed)))  # It is the likeliest to fail again.
    raise AssertionError(f"No count up to {COUNTS[-1]} is within {allowed:.1%}")


def timed(run):
    started = time.perf_counter()
    return run(), time.perf_counter() - started


def race(title, explain, scores_of, rows, allowed=None):
    """Without `allowed`, the fixed counts must reach the error that "auto" has."""
    converged = [scores_of(row, CONVERGED) for row in range(rows)]

    def worst(scores):
        return max(error(s[: len(c)], c) for s, c in zip(scores, converged))

    def report(name, points, first, run):
        scores, seconds = timed(run)
        timing.row(title, name, points, f"{worst(scores):.2%}", first, f"{seconds:.1f}")

    found, first = timed(functools.partial(explain, "auto"))
    explain("auto")  # On TensorFlow, XLA sets in only once enough work has been done.
    count = fewest_points(scores_of, converged, allowed or worst(found.scores))
    points = f"{found.steps.min()} to {found.steps.max()}, mean {found.steps.mean():.0f}"
    report('kgrad, `"auto"`', points, f"{first:.1f}", lambda: explain("auto").scores)
    report("Captum", count, "", lambda: [scores_of(row, count) for row in range(rows)])
    if allowed is None:
        first = timed(lambda: explain(count))[1]
        report("kgrad, fixed", count, f"{first:.1f}", lambda: explain(count).scores)


def texts():
    task, weights = text.load(), weights_of(text.NAME)
    table = weights["distilbert.embeddings.word_embeddings.weight"]
    forward = torch_distilbert(weights)
    tokens = keras.tree.map_structure(keras.ops.convert_to_numpy, task.preprocessor(REVIEWS))

    def scores_of(row, count):
        ids = torch.tensor(tokens["token_ids"][row : row + 1, : tokens["padding_mask"][row].sum()])
        blank = torch.cat([ids[:, :1], 0 * ids[:, 1:-1], ids[:, -1:]], 1)
        x, baseline = table[ids.long()], table[blank.long()]
        shares = attr.IntegratedGradients(forward).attribute(
            x, baseline, int(forward(x).argmax()), n_steps=count, internal_batch_size=32
        )
        return shares[0].sum(-1).numpy()

    def explain(steps):
        return kgrad.integrated_gradients(task, REVIEWS, steps=steps, verbose=0)

    race("DistilBERT, 20 reviews", explain, scores_of, len(REVIEWS), allowed=0.01)


def images():
    task = keras_hub.models.ImageClassifier.from_preset(f"hf://{RESNET}")
    network = torch_resnet(weights_of(RESNET), torch.nn.Identity())
    crops = data.chelsea()[40:264, 100:324], data.coffee()[60:284, 170:394]
    photos = keras.ops.convert_to_numpy(task.preprocessor(np.stack(crops).astype("float32")))

    def scores_of(row, count):
        x = torch.tensor(photos[row : row + 1]).permute(0, 3, 1, 2)
        shares = attr.IntegratedGradients(network).attribute(
            x, target=int(network(x).argmax()), n_steps=count, internal_batch_size=4
        )
        return shares[0].sum(0).numpy()

    def explain(steps):
        # Its ReLUs make the path so rough that the default tolerance is out of reach.
        options = {"tolerance": 0.1, "preprocess": False, "verbose": 0}
        return kgrad.integrated_gradients(task, photos, steps=steps, **options)

    race("ResNet-18, 2 photographs", explain, scores_of, len(photos))


if __name__ == "__main__":
    print(timing.settings())
    timing.header("work", "way", "points", "worst error", "first call, s", "later call, s")
    texts()
    images()
