"""Each mistake is named, and leaves a model that has its weights and can be trained."""

import signal

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import on_host
from tests.helpers.models import mlp
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import QUIET, Plain, Stepping, X, Y, descend, squared_error, twins


def right(self, data):
    return {"loss": self.update(squared_error(self.net, *data))}


def outside(self, data):
    loss = squared_error(self.net, *data)()
    return {"loss": self.update(lambda: loss)}


def own_optimizer(self, data):
    _, gradients = self.compute_gradients(squared_error(self.net, *data))
    self.extra.apply(gradients, self.net.trainable_weights)
    return {}


def through_a_list(self, data):
    kept = []
    self.update(lambda: kept.append(squared_error(self.net, *data)()) or kept[0])
    return {"loss": kept[0] * 1}


def python_if(self, data):
    return right(self, data) if ops.sum(data[0]) < 99 else {}


def through_numpy(self, data):
    def loss():
        y = self.net(data[0])
        return ops.mean(y + on_host(np.sin, y, stop=False))

    return {"loss": self.update(loss)}


MISTAKES = {
    "not a scalar": (lambda s, d: s.update(lambda: s.net(d[0])), "must be a scalar.*ops.mean"),
    "a pair": (lambda s, d: s.update(lambda: (ops.sum(s.net(d[0])), 1)), "pass `has_aux=True`"),
    "a tensor": (lambda s, d: s.update(ops.sum(s.net(d[0]))), "computed outside"),
    "computed outside": (outside, "depends on none of the weights"),
    "a part": (lambda s, d: s.update(squared_error(s.net), "nett"), "part='nett'"),
    "no dict": (lambda s, d: s.update(squared_error(s.net)), "must return a dict"),
    "a vector as a log": (lambda s, d: {"y": d[1]}, "scalars.*'y'"),
    "too few gradients": (lambda s, d: s.apply_gradients([d[0]]), "each of the part's 4"),
    "an optimizer as an attribute": (own_optimizer, "(?s)'second' by hand.*`compile`"),
    "a step in a step": (
        lambda s, d: {"a": s.update(lambda: right(s, d)["loss"])},
        "cannot step in",
    ),
    "NumPy": (through_numpy, "NumPy|Python"),
    "if": (python_if, "reads one in Python.*ops.cond"),
    "a list": (through_a_list, "taken out of the function.*has_aux"),
}
#: These are no mistakes where the code runs as it reads.
HARMLESS = {"tensorflow": ["a list"], "jax": [], "torch": ["a list", "if"]}[BACKEND]


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_and_loses_nothing(name):
    (step, message), (net, twin) = MISTAKES[name], twins()
    model = Stepping(step, net=net, extra=SGD(name="second"))
    model.compile(SGD(0.1))
    if name not in HARMLESS:
        with pytest.raises((TypeError, ValueError), match=message):
            model.fit(X, Y, **QUIET)
        assert_state(net, state_of(twin))
        model.step = right
        model.compile(SGD(0.1))
    logs = model.fit(X, Y, **QUIET).history
    close(logs["loss"], [descend(twin, squared_error(twin), 0.1)])
    close(net.get_weights(), twin.get_weights())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"nett": "sgd"}, "must name an attribute.*'nett'"),
        ({"step": "sgd"}, "must name an attribute.*'step'"),
        (dict.fromkeys(["net", "other"], SGD()), "an optimizer of its own"),
    ],
)
def test_the_keys_are_checked_by_compile(optimizer, message):
    with pytest.raises(ValueError, match=message):
        Stepping(right, net=mlp(), other=mlp()).compile(optimizer)


def test_several_optimizers_need_a_part():
    model = Stepping(right, net=mlp(), other=mlp())
    model.compile({"net": "sgd", "other": "sgd"})
    with pytest.raises(ValueError, match=r"one of the keys.*\['net', 'other'\].*part=None"):
        model.fit(X, Y, **QUIET)


def test_the_step_of_one_back_end_is_refused():
    with pytest.raises(TypeError, match="define `training_step"):
        type("Ported", (kgrad.Trainer,), {"train_step": right})


def test_without_a_call_validation_fails_at_once_and_predict_loses_nothing():
    model = Stepping(right, net=mlp())
    model.compile("sgd")
    before = state_of(model)
    with pytest.raises(NotImplementedError, match="must define `evaluation_step"):
        model.fit(X, Y, validation_split=0.2, **QUIET)
    with pytest.raises(NotImplementedError, match="call"):
        model.predict(X, verbose=0)
    assert_state(model, before)


def test_an_error_in_the_last_batch_of_an_execution_keeps_the_steps_before_it():
    def step(self, data):
        if data[0].shape[0] == 3:
            raise KeyError("short")
        return right(self, data)

    net, twin = twins()
    model = Stepping(step, net=net)
    model.compile(SGD(0.1), steps_per_execution=4, run_eagerly=BACKEND == "tensorflow")
    with pytest.raises(KeyError, match="short"):
        model.fit(X, Y, batch_size=4, **QUIET)
    for rows in (slice(4), slice(4, 8)):
        descend(twin, squared_error(twin, X[rows], Y[rows]), 0.1)
    close(net.get_weights(), twin.get_weights())


@pytest.fixture
def ctrl_c():
    """A shell has its background jobs ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("wrap", [Plain, lambda net: kgrad.Regularized(net, [])])
def test_ctrl_c_as_a_step_returns(wrap, monkeypatch, ctrl_c):
    """On JAX the step has used the old weights up by then, and `fit` does not have the new ones."""
    net, twin = twins()
    model, stock = wrap(net), keras.Model.make_train_function

    def interrupting(self, force=False):
        stock(self, force)
        step = self.train_function
        self.train_function = lambda *args: (step(*args), signal.raise_signal(signal.SIGINT))[0]

    model.compile(SGD(0.1), "mse")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(keras.Model, "make_train_function", interrupting)
        model.fit(X, Y, epochs=5, **QUIET)
    model.make_train_function(force=True)
    model.fit(X, Y, **QUIET)
    for _ in range(2):
        descend(twin, squared_error(twin), 0.1)
    close(net.get_weights(), twin.get_weights())


@pytest.mark.skipif(BACKEND == "tensorflow", reason="A graph refuses new variables by itself")
def test_a_layer_that_is_made_in_each_step_is_refused():
    def step(self, data):
        return {"loss": self.update(lambda: ops.mean(layers.Dense(1)(self.net(data[0]))))}

    model = Stepping(step, net=mlp())
    model.compile("sgd")
    with pytest.raises(ValueError, match="kernel.*Create them once"):
        model.fit(X, Y, **QUIET)
