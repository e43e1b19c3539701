"""A query's first runs are not compiled in full, and a stock model needs no trial pullback."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._backend import native
from kgrad._engine import loop, programs
from kgrad._structure import paths
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND


@pytest.fixture
def compilations(monkeypatch):
    """The programs that were compiled in full and have run."""
    used, make = [], programs.program_for
    monkeypatch.setattr(native, "brief_runs", 4)

    def noting(program):
        def run(*given):
            if program not in used:
                used.append(program)
            return program(*given)

        return run

    for module in (loop, programs):
        monkeypatch.setattr(module, "program_for", lambda *given: noting(make(*given)))
    return used


def cnn():
    stack = [layers.Conv2D(3, 2, activation="tanh", name="maps"), layers.BatchNormalization()]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(2)]
    return keras.Sequential([keras.Input((4, 5, 2)), *stack])


QUESTIONS = {
    "gradient": lambda model, x: kgrad.gradient(model, x, target=1, wrt="maps"),
    "loss_gradient": lambda model, x: kgrad.loss_gradient(model, x, x[:, 0, 0], loss="mse"),
    "grad_cam": lambda model, x: kgrad.grad_cam(model, x, target=1).values,
    "integrated": lambda model, x: kgrad.integrated_gradients(model, x, target=1, steps=4).values,
    "smoothgrad": lambda model, x: kgrad.smoothgrad(model, x, target=1, samples=2, seed=0).values,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_is_compiled_once_it_is_repeated_and_its_answer_stays(compilations, name):
    model, x = cnn(), normal(3, 4, 5, 2)
    first, *brief = (QUESTIONS[name](model, x) for _ in range(4))
    assert not compilations
    close([*brief, QUESTIONS[name](model, x)], [first] * 4, atol=1e-6)
    assert len(compilations) == 1


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only its first runs are eager")
def test_texts_of_twenty_lengths_are_not_compiled(compilations):
    ids = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(9, 4, name="embed")(ids)
    mixed = layers.MultiHeadAttention(2, 2)(embedded, embedded)
    model = keras.Model(ids, layers.Dense(1)(layers.GlobalAveragePooling1D()(mixed)))
    rest = keras.Model(embedded, model.output)
    for length in range(2, 22):
        x = np.arange(length, dtype="int32")[None] % 9
        expected = native_gradient(rest, model.get_layer("embed")(x))
        close(kgrad.gradient(model, x, wrt="embed"), expected)
    assert not compilations


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, x: kgrad.gradient(model, x, batch_size=1),
        lambda model, x: kgrad.gradient(model, x, jit_compile=False),
        lambda model, x: kgrad.gradient(model, x, target=lambda y: y * y),
        lambda model, x: model.fit(x, x[:, 0, 0], callbacks=[kgrad.InputGradient(x)], verbose=0),
    ],
    ids=["many batches", "asked", "own code", "callback"],
)
def test_what_is_compiled_at_once(compilations, ask, monkeypatch):
    model, brief = cnn(), []
    model.compile("sgd", "mse")
    monkeypatch.setattr(programs.Tiers, "next_for", _noting_brief(programs.Tiers.next_for, brief))
    ask(model, normal(6, 4, 5, 2))
    assert len(compilations) == 1 and not brief


def _noting_brief(next_for, brief):
    def noting(tiers, shape, batches):
        program = next_for(tiers, shape, batches)
        brief.extend([shape] * (tiers.lasting_for(shape) is None))
        return program

    return noting


def test_the_output_of_an_inner_model_with_two_inputs_is_reached_only_from_inside():
    first, second, a, b = (keras.Input((3,), name=name) for name in ("first", "second", *"ab"))
    inner, lost = layers.Dense(3), layers.Dense(3)
    tower = keras.Model({"a": a, "b": b}, inner(a) + ops.stop_gradient(lost(b)))
    model = keras.Model([first, second], tower({"b": first, "a": second}))
    reached = [paths.outputs_reached(model, source) for source in (inner, lost, first)]
    assert reached == [[True], [False], [False]]


def test_a_stock_model_is_pulled_back_only_for_its_answer(monkeypatch):
    passes, vjp = [], native.vjp
    monkeypatch.setattr(native, "vjp", lambda *given: passes.append(1) or vjp(*given))
    kgrad.gradient(cnn(), normal(1, 4, 5, 2), target=0)
    kgrad.grad_cam(cnn(), normal(1, 4, 5, 2), target=0)
    assert len(passes) == 2


CUTS = {
    "stop": ops.stop_gradient,
    "floor": ops.floor,
    "comparison": lambda x: ops.cast(x > 0, "float32"),
    "integers": lambda x: ops.cast(ops.cast(x, "int32"), "float32"),
    "argmax": lambda x: ops.cast(ops.argmax(x, 1, keepdims=True), "float32"),
    "condition": lambda x: ops.where(x, 1.0, 2.0),
    "ids": lambda x: layers.Flatten()(layers.Embedding(4, 1)(x)),
    "ids by step": lambda x: layers.TimeDistributed(layers.Embedding(4, 1))(x[..., None])[
        ..., 0, 0
    ],
    "nested": lambda x: keras.Sequential([layers.Embedding(4, 1), layers.Flatten()])(x),
}


@pytest.mark.parametrize("name", CUTS)
def test_the_graph_shows_no_derivative_through_a_cut(name):
    cut, kept, unused = (keras.Input((3,)) for _ in range(3))
    early, late = layers.Identity(), layers.Dense(2)
    y = late(layers.Concatenate()([CUTS[name](early(cut)), ops.tanh(kept)]))
    model = keras.Model([cut, kept, unused], [y, 2 * unused])
    reached = [paths.outputs_reached(model, source) for source in (cut, early, kept, late, unused)]
    assert reached == [[False, False]] * 2 + [[True, False]] * 2 + [[False, True]]
