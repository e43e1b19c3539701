"""Compare kgrad with native autodiff, one example at a time, on a generated model.

For a long run: `python -m tests.helpers.generated_checks FIRST_SEED LAST_SEED`.
"""

import collections
import contextlib
import functools
import gc
import math
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import (
    compiled_on_jax,
    native_gradient,
    native_jacobian,
    plain_attention,
)
from tests.helpers.data import normal
from tests.helpers.generated_models import generate
from tests.helpers.generated_traps import check_trap
from tests.helpers.runtime import BACKEND, ROOT

ROWS = 3
QUERIES = ("gradient", "jacobian", "jvp", "hvp", "hessian", "laplacian", "integrated", "layer")


class Case:
    """A model, its data, and a random choice of what to differentiate."""

    def __init__(self, seed):
        self.model, self.recipe = _, recipe = generate(seed)
        self.original, self.leaves = self.model, recipe.data(ROWS)
        self.x = recipe.pack(self.leaves)
        self.output = int(recipe.random.integers(len(recipe.outputs)))
        self.keywords = {"output": self.output} if len(recipe.outputs) > 1 else {}
        self.floats = [at for at, kind in enumerate(recipe.kinds) if kind != "tokens"]
        self.inner = None
        if not self.floats or recipe.chance(0.25):
            # A layer that feeds the chosen output, and is no part of a head.
            names = {n: at for n, at in recipe.layers_run_once().items() if at <= self._body_end()}
            if names:
                self.keywords["wrt"] = recipe.pick(list(names))
                self.inner = names[self.keywords["wrt"]]
        self.reloaded = recipe.chance(0.25)
        if self.reloaded:
            with tempfile.TemporaryDirectory() as folder:
                self.model.save(f"{folder}/model.keras")
                self.model = keras.saving.load_model(f"{folder}/model.keras")
        shapes = [
            recipe.tensors[at].shape[1:] for at in ([self.inner] if self.inner else self.floats)
        ]
        self.shapes, self.size = shapes, sum(map(math.prod, shapes))
        self.width = recipe.tensors[recipe.outputs[self.output]].shape[-1]
        self._slopes = compiled_on_jax(self._native_slopes)
        self.y, self.jacobian = self.reference(self._slopes, np.zeros((ROWS, self.size)))
        #: The weights of the outputs in "the gradient".
        self.upstream = (
            np.eye(self.width)[self.y.argmax(1)]
            if recipe.distributions[self.output]
            else np.ones_like(self.y)
        )
        self.gradient = np.einsum("nk,nki->ni", self.upstream, self.jacobian)

    def _body_end(self):
        at = self.recipe.outputs[0]
        while True:
            function, arguments = self.recipe.steps[at - len(self.leaves)]
            at = arguments[0]
            if type(function) is layers.Dense:
                return at

    def reference(self, function, *per_row):
        arrays = [*self.leaves, *(np.asarray(each, "float32") for each in per_row)]
        rows = ([ops.convert_to_tensor(a[row : row + 1]) for a in arrays] for row in range(ROWS))
        results = [
            to_numpy(function(row[: len(self.leaves)], *row[len(self.leaves) :])) for row in rows
        ]
        return [np.concatenate(parts) for parts in zip(*results)]

    def forward(self, leaves, offset):
        """The chosen output, with the flat `offset` added to what is differentiated."""
        pieces = self.split(offset)
        if self.inner:
            return self.recipe.run(leaves, (self.inner, pieces[0]))[self.output]
        moved = dict(zip(self.floats, pieces))
        return self.recipe.run(
            [x + moved[at] if at in moved else x for at, x in enumerate(leaves)]
        )[self.output]

    def _native_slopes(self, leaves, offset):
        f = functools.partial(self.forward, leaves)
        if BACKEND == "jax":  # One pass to compile, and not one for each output.
            import jax

            y, pull = jax.vjp(f, offset)
            return y, jax.vmap(pull, out_axes=1)(np.eye(self.width, dtype="float32")[:, None])[0]
        with plain_attention():
            return f(offset), native_jacobian(f, offset, self.width)

    def hvp(self, vectors):
        def product(leaves, upstream, vector):
            def slope(offset):
                return native_gradient(functools.partial(self.forward, leaves), offset, upstream)

            with plain_attention():
                return [native_gradient(slope, 0 * vector, vector)]

        if "_product" not in vars(self):
            self._product = compiled_on_jax(product)
        return self.reference(self._product, self.upstream, vectors)[0]

    def split(self, flat):
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        reshape = np.reshape if isinstance(flat, np.ndarray) else ops.reshape
        return [
            reshape(flat[:, a:b], (-1, *shape)) for a, b, shape in zip(ends, ends[1:], self.shapes)
        ]

    def like_point(self, flat):
        pieces = self.split(flat)
        moved = dict(zip(self.floats, pieces))
        return (
            pieces[0]
            if self.inner
            else self.recipe.pack([moved.get(at) for at in range(len(self.leaves))])
        )

    def parts(self, result):
        """The blocks of a result, in the recipe's order."""
        if self.inner or len(self.leaves) == 1:
            return [result]
        listed = (
            [result.get(spec.name) for spec in self.recipe.inputs]
            if self.recipe.by_name
            else result
        )
        return [part for part in listed if part is not None]

    def flat(self, result, *leading):
        return np.concatenate(
            [np.reshape(part, (ROWS, *leading, -1)) for part in self.parts(result)], -1
        )

    def ask(self, name):
        """kgrad's answer, and the reference."""
        model, x, keywords, v = self.model, self.x, self.keywords, normal(ROWS, self.size)
        batched = {**keywords, "batch_size": self.recipe.pick([None, 2])}
        if name == "laplacian" and self.size > 4:
            name = "hvp"
        if name == "hessian" and (self.size > 12 or len(self.shapes) > 1):
            name = "jacobian"
        if name == "integrated" and self.inner:
            name = "gradient"
        if name == "gradient":
            return self.flat(kgrad.gradient(model, x, **batched)), self.gradient
        if name == "jacobian":
            return self.flat(kgrad.jacobian(model, x, **batched), self.width), self.jacobian
        if name == "jvp":
            return kgrad.jvp(model, x, self.like_point(v), **batched), np.einsum(
                "nki,ni->nk", self.jacobian, v
            )
        if name == "hvp":
            return self.flat(kgrad.hvp(model, x, self.like_point(v), **batched)), self.hvp(v)
        if name == "hessian":
            (block,) = self.parts(self.parts(kgrad.hessian(model, x, **batched))[0])
            hessian = block.reshape(ROWS, self.width, self.size, self.size)
            return np.einsum("nk,nkij,ni->nj", self.upstream, hessian, v), self.hvp(v)
        if name == "laplacian":
            trace = sum(self.hvp(np.tile(e, (ROWS, 1))) @ e for e in np.eye(self.size))
            return (kgrad.laplacian(model, x, **batched) * self.upstream).sum(1), trace
        if name == "integrated":
            point = np.concatenate([self.leaves[at].reshape(ROWS, -1) for at in self.floats], 1)
            path = [self.reference(self._slopes, -(0.5 + s * 12**-0.5) * point)[1] for s in (1, -1)]
            batched["batch_size"] = self.recipe.pick([None, 1, 2])
            values = kgrad.integrated_gradients(model, x, steps=2, **batched).values
            return self.flat(values), point * np.einsum("nk,snki->ni", self.upstream, path) / 2
        layer = kgrad.Derivatives(model, "gradient", **keywords)
        return self.flat(to_numpy(compiled_on_jax(layer)(x)["gradient"])), self.gradient

    def penalty(self):
        squares = np.square(self.jacobian).sum((1, 2))
        spread = np.square(self.jacobian - self.jacobian.mean(1, keepdims=True)).sum((1, 2))
        choices = [
            (kgrad.GradientPenalty, np.square(np.linalg.norm(self.gradient, axis=1) - 1)),
            (kgrad.JacobianNorm, squares / 2),
            (kgrad.CrossLipschitz, 2 / self.width * spread),
        ]
        kind, expected = self.recipe.pick(choices[: 2 + (self.width > 1)])
        penalty = kind(1.0, **self.keywords)
        return compiled_on_jax(lambda x: penalty(self.model, x))(self.x), expected.mean()

    def weights(self):
        """The weight gradients of "the gradient's" sum of outputs."""
        variables = self.original.trainable_weights

        def slopes(leaves, upstream):
            def f(values):
                with keras.StatelessScope(list(zip(variables, values))):
                    return self.recipe.run(leaves)[self.output]

            with plain_attention():
                found = native_gradient(
                    f, [ops.convert_to_tensor(w.numpy()) for w in variables], upstream
                )
            return [ops.concatenate([ops.reshape(each, (1, -1)) for each in found], axis=1)]

        (expected,) = self.reference(compiled_on_jax(slopes), self.upstream)
        keywords = {key: value for key, value in self.keywords.items() if key != "wrt"}
        if self.recipe.chance(0.5):
            return kgrad.weight_gradient_norms(self.model, self.x, **keywords), np.linalg.norm(
                expected, axis=1
            )
        found = kgrad.weight_gradients(self.model, self.x, **keywords).values()
        filled = [np.zeros((ROWS, *w.shape)) if g is None else g for g, w in zip(found, variables)]
        return np.concatenate([each.reshape(ROWS, -1) for each in filled], axis=1), expected


def is_refusal(error):
    """Whether kgrad itself raised it, on purpose."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return Path(last.filename).is_relative_to(ROOT / "kgrad") and last.line.startswith("raise")


def tuned_at_any_size(on):
    """The generated models are too small for TensorFlow's tuning to apply by itself."""
    stack = contextlib.ExitStack()
    if on and BACKEND == "tensorflow":
        stack.enter_context(mock.patch("kgrad._backend.tensorflow.xla.MIN_MULTIPLICATIONS", 1))
    return stack


def check(seed):
    """Count what agreed and what was refused. Anything else raises."""
    outcomes = collections.Counter()
    with warnings.catch_warnings(), tuned_at_any_size(seed % 3 == 1):
        warnings.simplefilter("ignore")
        case = Case(seed)
        outcomes["reloaded"] += case.reloaded
        questions = [functools.partial(case.ask, QUERIES[seed % len(QUERIES)]), case.penalty]
        questions += [case.weights] * (seed % 3 == 0)
        if (
            case.recipe.coupled
        ):  # One example alone is no reference, and a Jacobian must be refused.
            questions = [functools.partial(case.ask, "jacobian")]
        for question in questions:
            try:
                actual, expected = question()
            except (NotImplementedError, ValueError) as error:
                if not is_refusal(error):
                    raise
                outcomes["refused"] += 1
                outcomes[f"refused: {str(error)[:40]}"] += 1
            else:
                close(actual, expected, rtol=1e-3, atol=1e-5 + 1e-4 * np.abs(expected).max())
                outcomes["agreed"] += 1
    return outcomes


if __name__ == "__main__":
    gc.freeze()  # As in `conftest.py`.
    gc.set_threshold(50_000)
    total = collections.Counter()
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            total += (check_trap if "traps" in sys.argv else check)(seed)
        except Exception:
            total["failed"] += 1
            print(f"Seed {seed}:", traceback.format_exc(limit=-3), flush=True)
        total["models"] += 1
    print(dict(total))
    sys.exit(total["failed"] > 0)
