import json
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, mlp, mlp_derivatives, text_model
from tests.helpers.runtime import BACKEND, run_python

X = normal(5, 3)
exports = pytest.mark.skipif(BACKEND == "torch", reason="Keras exports no SavedModel from torch")


WITHOUT_KGRAD = """
import sys
sys.modules["kgrad"] = None
import json, keras, numpy as np, tensorflow as tf

folder, x = sys.argv[1], tf.constant(json.loads(sys.argv[2]))
stock, ours = (tf.saved_model.load(f"{folder}/{name}") for name in ("stock", "ours"))
with tf.GradientTape() as tape:
    tape.watch(x)
    y = stock.serve(x)
results = {"taped": tape.gradient(y, x), "one row": ours.gradient(x[:1])}
for name in ("serve", "gradient", "jacobian", "hessian", "laplacian", "divergence"):
    (results[name],) = ours.signatures[name](x).values()
results.update(jvp=ours.jvp(x, x), hvp=ours.hvp(x, x))
tuned = keras.Sequential([keras.layers.TFSMLayer(f"{folder}/stock")])
tuned.compile(keras.optimizers.SGD(1.0), lambda _, y: keras.ops.sum(y, axis=-1))
before = tuned.layers[0].trainable_weights[-1].numpy()
tuned.fit(x, x, verbose=0)
results["bias gradient"] = before - tuned.layers[0].trainable_weights[-1].numpy()
print(json.dumps({name: np.asarray(value).tolist() for name, value in results.items()}))
"""


@pytest.mark.slow
@exports
def test_exports_keep_the_rules_and_serve_derivatives_without_kgrad(tmp_path):
    net = mlp(3, 3, dense=kgrad.Linear)
    model = kgrad.Regularized(
        keras.Sequential([keras.Input((3,)), net, kgrad.GradientReversal(2.0)]),
        [kgrad.JacobianNorm(1.0)],
    )
    model.export(tmp_path / "stock", verbose=False)
    names = ("gradient", "jacobian", "hessian", "laplacian", "divergence", "jvp", "hvp")
    kgrad.export(model, tmp_path / "ours", derivatives=names)
    results = json.loads(run_python(WITHOUT_KGRAD, tmp_path, X.tolist(), backend="tensorflow"))
    jacobian, hessian = (-2 * each for each in mlp_derivatives(net, X))
    expected = {
        "taped": jacobian.sum(1),
        "one row": jacobian.sum(1)[:1],
        "serve": net.predict(X, verbose=0),
        "gradient": jacobian.sum(1),
        "jacobian": jacobian,
        "hessian": hessian,
        "laplacian": np.einsum("nkii->nk", hessian),
        "divergence": np.einsum("nii->n", jacobian),
        "jvp": np.einsum("nki,ni->nk", jacobian, X),
        "hvp": np.einsum("nkij,nj->ni", hessian, X),
        "bias gradient": np.full(3, -2),
    }
    close({name: np.array(value) for name, value in results.items()}, expected)


@exports
def test_keywords_dicts_and_subclassed_models_export(tmp_path):
    import tensorflow as tf

    def served(model, x, name="gradient", **keywords):
        kgrad.export(model, tmp_path / "saved", derivatives=name, **keywords)
        loaded = tf.saved_model.load(tmp_path / "saved")
        return tf.nest.map_structure(np.asarray, getattr(loaded, name)(x))

    net = mlp(3, 4, head="softmax")
    model = Subclassed(net)
    best = model.predict(X, verbose=0).argmax(1)
    close(served(model, X, logits=True), mlp_derivatives(net, X)[0][np.arange(5), best])
    plain = mlp()
    close(served(plain, X, "laplacian"), np.einsum("nkii->nk", mlp_derivatives(plain, X)[1]))

    text, ids = text_model(), np.array([[1, 2, 0]], "int32")
    close(served(text, ids, wrt="embed"), kgrad.gradient(text, ids, wrt="embed"))

    tokens, size = keras.Input((3,), dtype="int32", name="ids"), keras.Input((1,), name="size")
    both = keras.Model(
        {"ids": tokens, "size": size}, layers.Embedding(4, 1)(tokens)[:, 0] + 2 * size
    )
    close(served(both, {"ids": ids, "size": X[:1, :1]}), {"size": np.full((1, 1), 2)})


@exports
@pytest.mark.parametrize("failure", ["argument", "writing", "swapping"])
def test_a_failed_export_leaves_the_earlier_one_whole(failure, tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    kgrad.export(mlp(), tmp_path / "saved")
    (tmp_path / "saved" / "notes.txt").write_text("mine")
    before, rename = contents(), type(tmp_path).rename

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    def fail_on_variables(source, target):
        return (
            full_disk() if source.parts[-3:-1] == ("new", "variables") else rename(source, target)
        )

    with monkeypatch.context() as patch, pytest.raises((OSError, ValueError)):
        if failure == "writing":
            patch.setattr("tensorflow.saved_model.save", full_disk)
        patch.setattr(type(tmp_path), "rename", fail_on_variables)
        kgrad.export(mlp(), tmp_path / "saved", target=9 if failure == "argument" else 0)
    assert contents() == before
    kgrad.export(mlp(), tmp_path / "saved")
    assert contents() != before and (tmp_path / "saved" / "notes.txt").read_text() == "mine"


def test_what_cannot_be_exported_is_explained(tmp_path):
    if BACKEND == "torch":
        with pytest.raises(NotImplementedError, match="KERAS_BACKEND=tensorflow"):
            kgrad.export(mlp(), tmp_path)
        return
    (tmp_path / "assets").mkdir()
    for model, keywords, message in [
        (mlp(), {"derivatives": ["curl"]}, "one or more of"),
        (keras.Sequential([layers.Dense(1)]), {}, "must be built"),
        (mlp(), {}, "not a SavedModel"),
    ]:
        with pytest.raises(ValueError, match=message):
            kgrad.export(model, tmp_path, **keywords)
    assert [path.name for path in tmp_path.iterdir()] == ["assets"]


@exports
def test_a_second_export_keeps_the_users_files_and_stays_inside_the_folder(tmp_path, monkeypatch):
    import tensorflow as tf

    folder, model, rename = tmp_path / "mounted", mlp(), Path.rename
    kgrad.export(mlp(), folder)
    mine = [folder / "assets" / "labels.txt", folder / "variables" / "notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    def within_one_device(source, target):
        assert folder in source.parents and folder in target.parents
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", within_one_device)
    kgrad.export(model, folder)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    loaded = tf.saved_model.load(folder)
    close(np.asarray(loaded.gradient(X)), mlp_derivatives(model, X)[0].sum(1))


@exports
def test_a_uri(tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.chdir(tmp_path)
    model = mlp()
    kgrad.export(model, "ram://kgrad")
    loaded = tf.saved_model.load("ram://kgrad")
    close(
        np.asarray(loaded.gradient(X)),
        mlp_derivatives(model, X)[0].sum(1),
    )
    assert not list(tmp_path.iterdir())


@exports
def test_a_direction_has_any_length_that_the_input_has(tmp_path):
    import tensorflow as tf

    model = keras.Sequential([keras.Input((None, 1)), layers.Lambda(lambda x: x * x)])
    kgrad.export(model, tmp_path, derivatives=["jvp", "hvp"])
    loaded, x, v = tf.saved_model.load(tmp_path), normal(2, 5, 1), normal(2, 5, 1, seed=1)
    close([np.asarray(loaded.jvp(x, v)), np.asarray(loaded.hvp(x, v))], [2 * x * v, 2 * v])


@exports
def test_attributions_are_endpoints(tmp_path):
    import tensorflow as tf

    convolution, dense = (
        keras.layers.Conv2D(3, 1, use_bias=False),
        keras.layers.Dense(2, use_bias=False),
    )
    pool = keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential([keras.Input((4, 5, 2)), convolution, pool, dense])
    names, x = ("grad_cam", "integrated_gradients"), normal(3, 4, 5, 2)
    kgrad.export(model, tmp_path, derivatives=names, target=1, steps=2)
    loaded = tf.saved_model.load(tmp_path)
    shares = x * (convolution.kernel.numpy()[0, 0] @ dense.kernel.numpy()[:, 1]) / 20
    close(loaded.integrated_gradients(x).numpy(), shares)
    close(loaded.grad_cam(x).numpy(), np.maximum(shares.sum(-1), 0))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="`TFSMLayer` runs only there")
def test_a_loop_in_a_loaded_saved_model_is_named(tmp_path):
    net, x = keras.Sequential([keras.Input((4, 2)), keras.layers.LSTM(3)]), normal(5, 4, 2)
    net(x)
    net.export(tmp_path, verbose=False)
    model = keras.Sequential([keras.Input((4, 2)), keras.layers.TFSMLayer(tmp_path)])
    with pytest.raises(ValueError, match="a loop in a loaded SavedModel.*`.keras` file"):
        kgrad.gradient(model, x)
