"""A compiled program is reused for as long as it is the model, and no longer."""

import gc
import types
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._analysis.cache import ModelCache
from kgrad._core.attachments import attachments
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Counter, Subclassed, ending, mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND

X = normal(11, 3)


def test_one_compilation_serves_other_data_weights_and_targets():
    counter = Counter()
    model = keras.Sequential([keras.Input((3,)), counter, *mlp().layers])
    queries = [
        lambda x, k: kgrad.gradient(model, x, target=k, batch_size=4),
        lambda x, k: kgrad.hessian(model, x, target=k),
        lambda x, k: kgrad.jvp(model, x, x + k),
        lambda x, k: kgrad.gradient(model, x, wrt="hidden"),
        lambda x, k: kgrad.integrated_gradients(model, x, baseline=k, target=lambda y: y[:, 0]),
    ]
    for query in queries:
        query(X[:8], 0)
    traces = counter.calls
    model.set_weights([2 * weight for weight in model.get_weights()])
    results = [query(normal(23, 3), 1) for query in queries]
    assert counter.calls == traces or BACKEND == "torch"  # torch does not trace.
    close(results[0], mlp_derivatives(model, normal(23, 3))[0][:, 1])


def test_a_changed_model_is_traced_again():
    model = mlp(head="sigmoid")
    kgrad.gradient(model, X)
    model.layers[-1].activation = keras.activations.linear
    close(kgrad.gradient(model, X), mlp_derivatives(model, X)[0].sum(1))
    model.add(layers.Rescaling(3.0))
    close(kgrad.gradient(model, X), 3 * mlp_derivatives(model, X)[0].sum(1))


def test_the_cache_does_not_keep_a_model_alive():
    model = mlp()
    kgrad.gradient(model, X)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


CLASS, SETTINGS = 0, types.SimpleNamespace(gain=1.0)


def pick(y):
    return y[:, CLASS]


class Picker:
    __slots__ = ("index",)

    def __call__(self, y):
        return y[:, self.index]


def test_a_target_is_followed_through_globals_objects_and_other_models(monkeypatch):
    model, picker, array = mlp(3, 3), Picker(), np.zeros(3, "float32")
    other = keras.Sequential([keras.Input((3,)), layers.Dense(1, use_bias=False)])
    jacobian = mlp_derivatives(model, X)[0]
    for k in range(3):
        monkeypatch.setitem(globals(), "CLASS", k)
        picker.index, array[:] = k, np.eye(3)[k]
        other.set_weights([array[:, None]])
        for target in (
            lambda y: pick(y),
            picker,
            lambda y: ops.multiply(y, array),
            lambda y: other(y),
        ):
            close(kgrad.gradient(model, X, target=target), jacobian[:, k])


class Gain(keras.Layer):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self._gain, self.table, self.array = 1.0, {"gains": [1.0]}, np.ones(1, "float32")
        self.settings = types.SimpleNamespace(inner=types.SimpleNamespace(gain=1.0))

    def call(self, x):
        held = self._gain * self.table["gains"][0] * float(self.array[0]) * self.settings.inner.gain
        return x * (held * self.shared * SETTINGS.gain)


def test_whatever_a_layer_holds_or_reads_is_seen(monkeypatch):
    layer = Gain()
    model = keras.Sequential([keras.Input((3,)), layer])
    changes = [
        lambda: None,
        lambda: setattr(layer, "_gain", 2.0),
        lambda: layer.table["gains"].insert(0, 2.0),
        lambda: layer.array.fill(2),
        lambda: setattr(layer.settings.inner, "gain", 2.0),
        lambda: monkeypatch.setattr(Gain, "shared", 2.0),
        lambda: monkeypatch.setattr(SETTINGS, "gain", 2.0),
    ]
    for count, change in enumerate(changes):
        change()
        close(kgrad.gradient(model, X), 2.0**count)


def test_a_variable_from_outside_the_model_is_read_afresh():
    gain = keras.Variable(2.0)
    model = Subclassed(layers.Identity(), lambda y: y * gain)
    close(kgrad.gradient(model, X), 2)
    gain.assign(5.0)
    close(kgrad.gradient(model, X), 5)


def test_using_a_model_does_not_empty_its_cache_and_any_attribute_does(tmp_path):
    model = mlp()
    kgrad.gradient(model, X)
    first = attachments(model)[ModelCache]
    model(X)
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(X, X[:, :2], validation_data=(X, X[:, :2]), verbose=0)
    model.predict(X, verbose=0)
    model.save(tmp_path / "model.keras")
    ending(model, layers.Identity())
    close(kgrad.gradient(model, X), mlp_derivatives(model, X)[0].sum(1))
    assert attachments(model)[ModelCache] is first
    model.revision = 2
    kgrad.gradient(model, X)
    assert attachments(model)[ModelCache] is not first


@pytest.mark.parametrize("dense", [layers.Dense, kgrad.Linear])
def test_a_target_that_reaches_a_model_does_not_keep_it_alive(dense):
    survivor = mlp()

    def ask():
        model = mlp(dense=dense)

        def scale():
            return model.layers[0].units

        kgrad.gradient(model, X, target=lambda y: y * scale())
        kgrad.gradient(survivor, X, target=lambda y: y * scale())
        return weakref.ref(model), weakref.ref(model.layers[0])

    references = ask()
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_an_old_operator_keeps_its_loss_and_spoils_no_new_one():
    model, ones = (
        keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False)]),
        np.ones((4, 1)),
    )
    model.compile(loss="mse")
    old = kgrad.curvature(model, ones, ones)
    model.compile(loss="mse", loss_weights=5.0)
    close(old @ np.ones(1), 2)
    model.compile(loss="mse")
    close(kgrad.curvature(model, ones, ones) @ np.ones(1), 2)


@pytest.mark.parametrize("changed_back", [False, True])
def test_a_change_made_while_a_query_runs_is_seen_by_the_next(changed_back):
    model = keras.Sequential([keras.Input((None,)), layers.Rescaling(1.0)])

    def batches():  # This stands for another thread. The second length is traced after the change.
        for count, length in enumerate([2, 2, 3, 3, 4]):
            model.layers[0].scale = 1.0 if count < 2 else 5.0
            yield (np.ones((16, length), "float32"),)

    kgrad.gradient(model, batches(), batch_size=16)
    model.layers[0].scale = 1.0 if changed_back else 5.0
    for length in (2, 3):
        close(kgrad.gradient(model, np.ones((16, length)), batch_size=16), model.layers[0].scale)


def test_what_a_model_writes_on_itself_hides_no_other_change():
    class Logging(keras.Layer):
        def __init__(self):
            super().__init__()
            self.notes = types.SimpleNamespace(calls=0, gain=1.0)

        def call(self, x):
            self.notes.calls += 1
            return x * (self.notes.gain if self.notes.calls < 1000 else -1.0)

    layer = Logging()
    model = keras.Sequential([keras.Input((3,)), layer])
    kgrad.gradient(model, X)
    cache = attachments(model)[ModelCache]
    model(X)
    close(kgrad.gradient(model, X), 1)
    assert attachments(model)[ModelCache] is cache
    layer.notes.gain = 2.0
    close(kgrad.gradient(model, X), 2)
    layer.notes.calls = 1000
    close(kgrad.gradient(model, X), -1)


@pytest.mark.parametrize("which", ["model", "part", "wrapper", "all"])
def test_clear_cache_covers_what_cannot_be_seen(which, tmp_path):
    file = tmp_path / "gain"
    file.write_text("2")
    part, other = layers.Lambda(lambda x: x * float(file.read_text())), mlp()
    model = keras.Sequential([keras.Input((3,)), part])
    close(kgrad.gradient(model, X), 2)
    kgrad.gradient(other, X)
    kept = attachments(other)[ModelCache]
    file.write_text("3")
    wrapper = kgrad.Regularized(model, [])
    kgrad.clear_cache({"model": model, "part": part, "wrapper": wrapper, "all": None}[which])
    close(kgrad.gradient(model, X), 3)
    assert kept.is_current() == (which != "all")
    with pytest.raises(TypeError, match="Keras model or layer"):
        kgrad.clear_cache("model")
