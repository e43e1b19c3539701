"""A run that is saved goes on as the unbroken one, and callbacks work or say why not."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from keras.optimizers import SGD, Adam

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.models import mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND, run_python
from tests.helpers.trainers import QUIET, Plain, Stepping, X, Y, gan, squared_error

pytestmark = pytest.mark.filterwarnings("error:Skipping")


def compiled_gan(built=True, order=1):
    model = gan(built)
    model.compile(dict([("generator", Adam(0.01)), ("critic", SGD(0.1, momentum=0.5))][::order]))
    return model


def everything(model):
    return state_of(model) + [variable.numpy() for variable in model.optimizer.variables]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with the run after one epoch, saved in each way, and its state then and later."""
    folder, model = tmp_path_factory.mktemp("run"), compiled_gan(built=False)
    backup = callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False)
    model.fit(X, callbacks=[backup], **QUIET)
    model.save(folder / "gan.keras")
    model.save_weights(folder / "gan.weights.h5")
    saved = everything(model)
    model.fit(X, **QUIET)
    return folder, saved, everything(model)


@pytest.mark.slow
def test_a_keras_file(run):
    model = keras.saving.load_model(run[0] / "gan.keras")
    model.fit(X, **QUIET)
    close(everything(model), run[2])


def test_weights_with_the_optimizers_in_another_order(run):
    model = compiled_gan(order=-1)
    model.load_weights(run[0] / "gan.weights.h5")
    close(everything(model), run[1], rtol=0, atol=0)


def test_a_backup_into_networks_that_are_not_built(run):
    model = compiled_gan(built=False)
    backup = callbacks.BackupAndRestore(run[0] / "backup")
    assert model.fit(X, epochs=2, callbacks=[backup], **QUIET).epoch == [1]
    close(everything(model), run[2])


def test_without_compiling(run):
    model = keras.saving.load_model(run[0] / "gan.keras", compile=False)
    assert_state(model, run[1][: len(model.variables)])


OPEN = """
import sys, keras, numpy as np, tests.helpers.trainers as helpers
model = keras.saving.load_model(sys.argv[1])
np.savez(sys.argv[2], *[v.numpy() for v in model.variables + model.optimizer.variables])
model.fit(helpers.X, verbose=0)
print(int(model.optimizers["critic"].iterations.numpy()))
"""


@pytest.mark.slow
def test_the_file_opens_on_another_back_end(run):
    other = {"tensorflow": "torch", "torch": "jax", "jax": "torch"}[BACKEND]
    assert run_python(OPEN, run[0] / "gan.keras", run[0] / "found", backend=other).strip() == "4"
    close(list(np.load(run[0] / "found.npz").values()), run[1], rtol=0, atol=0)


@keras.saving.register_keras_serializable("tests")
class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.dropout = layers.Dense(2), layers.Dropout(0.5, seed=1)

    def call(self, x, training=None):
        return self.dense(self.dropout(x, training=training))


@keras.saving.register_keras_serializable("tests")
class MakesItsLayers(kgrad.Trainer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.net = keras.Sequential([layers.Dense(units)])
        self.block, self.gain = Block(), self.add_weight((), "ones")

    def training_step(self, x):
        def loss():
            return self.gain * squared_error(self.block, self.net(x), training=True)()

        return {"loss": self.update(loss)}


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_layers_that_the_step_has_built(policy, tmp_path):
    model = MakesItsLayers(4, dtype=policy, name="maker")
    model.compile("adam")
    model.fit(X, **QUIET)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.name, loaded.dtype_policy.name) == ("maker", policy)
    close(loaded.fit(X, **QUIET).history, model.fit(X, **QUIET).history)
    close(everything(loaded), everything(model))


def test_a_compiled_loss_and_metrics(tmp_path):
    model = Plain(mlp())
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(X, Y, validation_data=(X, Y), **QUIET)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    close(loaded.fit(X, Y, **QUIET).history, model.fit(X, Y, **QUIET).history)
    close(everything(loaded), everything(model))


def pair(*optimizers):
    def step(self, data):
        return {p: self.update(squared_error(getattr(self, p), *data), p) for p in "ab"}

    model = Stepping(step, a=mlp(), b=mlp())
    model.compile(dict(zip("ab", optimizers)))
    return model


def test_stock_callbacks_act_on_every_optimizer(tmp_path):
    options = {"use_ema": True, "ema_momentum": 0.5}
    model, rates = pair(SGD(0.1, **options), SGD(0.1, **options)), [0.2, 0.05, 0.1]
    starts = [model.a.get_weights(), model.b.get_weights()]

    def stock_ones(monitor):
        return [
            callbacks.LearningRateScheduler(lambda epoch: rates[epoch]),
            callbacks.SwapEMAWeights(),
            callbacks.EarlyStopping(monitor, min_delta=9, patience=1, mode="min"),
            callbacks.ModelCheckpoint(tmp_path / "best.weights.h5", save_weights_only=True),
            callbacks.CSVLogger(tmp_path / "log.csv"),
        ]

    logs = model.fit(X, Y, epochs=3, callbacks=stock_ones("a"), **QUIET).history
    close([values for name, values in logs.items() if "rate" in name][-1], rates[:2])
    assert (tmp_path / "log.csv").read_text().startswith("epoch,a,b,learning_rate")
    for net, start in zip((model.a, model.b), starts):
        twin = mlp()
        twin.set_weights(start)
        twin.compile(SGD(0.1, **options), "mse")
        twin.fit(X, Y, epochs=3, callbacks=stock_ones("loss"), **QUIET)
        close(net.get_weights(), twin.get_weights())


def test_the_one_learning_rate_is_that_of_all_or_an_error():
    model = pair(SGD(0.1), SGD(0.2))
    with pytest.raises(ValueError, match=r"different learning rates.*optimizers\[part\]"):
        _ = model.optimizer.learning_rate
    plateau = callbacks.ReduceLROnPlateau("a", 0.5, patience=1, min_delta=9, mode="min")
    model.fit(X, Y, epochs=2, callbacks=[plateau], **QUIET)
    close([each.learning_rate.numpy() for each in model.optimizers.values()], [0.05, 0.1])
    model.optimizer.learning_rate = 0.3
    close(
        [model.optimizer.learning_rate.numpy(), model.optimizers["b"].learning_rate.numpy()],
        [0.3] * 2,
    )


def test_queries_and_input_gradient_read_the_call():
    model, callback = Plain(mlp()), kgrad.InputGradient()
    model.compile("sgd", "mse")
    model.fit(X, Y, callbacks=[callback], **QUIET)
    expected = mlp_derivatives(model.net, X)[0].sum(1)
    close([callback.gradients, kgrad.gradient(model, X)], [expected] * 2)


REFUSED = {
    "SelfInfluence": lambda model: model.fit(X, Y, callbacks=[kgrad.SelfInfluence(X, Y)], **QUIET),
    "minimize": lambda model: kgrad.minimize(model, X, Y, verbose=0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_the_loss_of_the_step_refuses_at_the_start(name):
    model = Plain(mlp())
    model.compile("sgd", "mse")
    before = state_of(model)
    with pytest.raises(ValueError, match=f"{name}.*its own `training_step`"):
        REFUSED[name](model)
    assert_state(model, before)


def test_input_gradient_needs_a_call():
    model = pair("sgd", "sgd")
    before = state_of(model)
    with pytest.raises(ValueError, match="has no `call`"):
        model.fit(X, Y, callbacks=[kgrad.InputGradient()], **QUIET)
    assert_state(model, before)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_what_was_set_after_construction_is_saved(tmp_path):
    model = Plain(mlp())
    model.net, model.teacher = keras.Sequential([mlp(), keras.layers.Softmax()]), mlp(3, 4)
    model.compile("adam", "mse")
    model.fit(X, Y, **QUIET)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    close([loaded(X), loaded.teacher(X)], [model(X), model.teacher(X)])
    assert_state(loaded.optimizer, state_of(model.optimizer))


@keras.saving.register_keras_serializable("tests")
class Ensemble(kgrad.Trainer):
    def __init__(self):
        super().__init__()
        self.nets, self.beta = [mlp()], 0.0


def test_a_changed_number_is_saved_and_a_list_that_grew_is_refused(tmp_path):
    model = Ensemble()
    model.beta = 0.5
    model.save(tmp_path / "m.keras")
    model.nets.append(mlp())
    with pytest.raises(NotImplementedError, match="`nets`.*`get_config`"):
        model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras").beta == 0.5


@pytest.mark.parametrize("kind", ["wrapper", "several optimizers"])
def test_a_state_tree_restores_weights_and_optimizers(kind):
    def make():
        model = kgrad.SharpnessAware(mlp()) if kind == "wrapper" else gan()
        twice = {part: keras.optimizers.Adam(name="adam") for part in ("critic", "generator")}
        model.compile(*(("adam", "mse") if kind == "wrapper" else [twice]))
        return model

    model = make()
    model.fit(*((X, Y) if kind == "wrapper" else [X]), **QUIET)
    config = keras.saving.serialize_keras_object(model)
    for other in (make(), keras.saving.deserialize_keras_object(config)):
        other.set_state_tree(model.get_state_tree("numpy_array"))
        assert_state(other, state_of(model))
        assert_state(other.optimizer, state_of(model.optimizer))
    other = Plain(mlp(3, 5))
    with pytest.raises(ValueError, match="do not fit"):
        other.set_state_tree(model.get_state_tree())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="an older Keras")
@pytest.mark.filterwarnings("ignore:Sharding info")
def test_an_orbax_checkpoint(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    model = gan()
    model.compile({"critic": "adam", "generator": "adam"})
    saver = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    model.fit(X, callbacks=[saver], **QUIET)
    loaded = keras.saving.load_model(str(tmp_path))
    assert_state(loaded, state_of(model))
    assert_state(loaded.optimizer, state_of(model.optimizer))
