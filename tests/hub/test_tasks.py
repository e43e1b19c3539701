"""Tiny random keras-hub tasks. `.ci/hub` runs these, on a Keras that keras-hub imports on."""

import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from keras import ops

import kgrad
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.paths import outputs_reached
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import (
    native_gradient,
    native_integrated_gradients,
    native_weight_gradients,
    plain_attention,
    sgd_step,
)
from tests.helpers.data import dataset, normal
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import Plain

hub = pytest.importorskip("keras_hub", exc_type=ImportError)

PHOTOS = np.random.default_rng(0).integers(0, 256, (3, 20, 28, 3), "uint8")
LABELS = np.array([0, 2, 1])
TEXTS = ["a fine film", "$x$ <script>"]
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "a",
    "fine",
    "film",
    "$",
    "x",
    "<",
    ">",
    "script",
]


def resnet(**converter):
    backbone = hub.models.ResNetBackbone([64], [3], [64, 4], [1, 1], [1, 2], "basic_block")
    options = {"image_size": (16, 16), "scale": [0.01, 0.02, 0.03], "offset": -1.0, **converter}
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(
        hub.layers.ResNetImageConverter(**options)
    )
    return hub.models.ResNetImageClassifier(backbone, num_classes=3, preprocessor=preprocessor)


def bert():
    tokenizer = hub.tokenizers.DistilBertTokenizer(vocabulary=WORDS)
    preprocessor = hub.models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=24)
    backbone = hub.models.DistilBertBackbone(len(WORDS), 1, 2, 4, 8, max_sequence_length=24)
    task = hub.models.DistilBertTextClassifier(backbone, num_classes=3, preprocessor=preprocessor)
    task.set_weights([normal(*weight.shape, seed=at) / 2 for at, weight in enumerate(task.weights)])
    return task


def raw_gradient(task, upstream):
    return native_gradient(lambda x: task(task.preprocessor(x)), PHOTOS.astype("float32"), upstream)


def test_raw_pixels_go_through_the_preprocessor():
    task = resnet()
    predicted = np.eye(3)[task.predict(PHOTOS, verbose=0).argmax(1)]
    expected, ready = (
        raw_gradient(task, predicted),
        to_numpy(task.preprocessor(PHOTOS.astype("float32"))),
    )
    close(kgrad.gradient(task, PHOTOS, target="predicted"), expected, atol=1e-7)
    close(
        kgrad.smoothgrad(task, PHOTOS * 1.0, noise=0, samples=1, preprocess=True).values,
        expected,
        atol=1e-7,
    )
    task.trainable = False
    close(kgrad.Derivatives(task, target="predicted")(PHOTOS)["gradient"], expected, atol=1e-7)
    errors = to_numpy(ops.softmax(task(ready))) - np.eye(3)[LABELS]
    close(kgrad.loss_gradient(task, PHOTOS, LABELS), raw_gradient(task, errors), atol=1e-7)
    close(kgrad.gradient(task, PHOTOS * 1.0, target="predicted"), expected, atol=1e-7)
    found = kgrad.gradient(task, ready, target="predicted", preprocess=False)
    close(found, native_gradient(task, ready, predicted))
    with pytest.raises(ValueError, match=r"4 axes.*x\[None\]"):
        kgrad.gradient(task, PHOTOS[0])
    with pytest.raises(ValueError, match="has no tokenizer"):
        kgrad.gradient(task, TEXTS)


def test_grad_cam_lies_over_the_part_that_the_network_saw():
    task = resnet()
    task.output_dense.kernel.assign(np.abs(task.output_dense.kernel.numpy()))
    features = to_numpy(task.backbone(task.preprocessor(PHOTOS.astype("float32"))))
    predicted = task.predict(PHOTOS, verbose=0).argmax(1)
    coarse = np.einsum("nhwc,cn->nhw", features, task.output_dense.kernel.numpy()[:, predicted]) / 4
    result = kgrad.grad_cam(task, PHOTOS)
    assert not result.values[:, :, :4].any() and not result.values[:, :, 24:].any()
    close(result.values[:, ::19, 4::19], coarse)
    assert result.plot(1).get_title() == f"class {predicted[1]}"
    plt.close("all")


def vit():
    backbone = hub.models.ViTBackbone((16, 16, 3), 4, 2, 2, 8, 8)
    converter = hub.layers.ViTImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = hub.models.ViTImageClassifierPreprocessor(converter)
    return hub.models.ViTImageClassifier(backbone, 3, preprocessor)


@pytest.mark.parametrize(("make", "raw"), [(vit, PHOTOS * 1.0), (bert, [*TEXTS, "film a"])])
def test_the_listed_encoders_need_no_probe_and_do_keep_their_rows_apart(make, raw, monkeypatch):
    task = make()
    x = to_numpy(task.preprocessor(raw))
    with monkeypatch.context() as patches:
        patches.setattr("kgrad._analysis.analysis.probe_rows", None)
        found = kgrad.weight_gradients(task, x, target=1, preprocess=False)
    for row in range(3):
        alone = keras.tree.map_structure(lambda leaf, row=row: leaf[row : row + 1], x)
        with plain_attention():
            expected = native_weight_gradients(task, lambda alone=alone: task(alone)[0, 1])
        close([each[row] for each in found.values()], expected, rtol=1e-3, atol=1e-4)


def test_a_vits_places_have_no_rows():
    task = vit()
    name = task.backbone.get_layer("vit_patching_and_embedding").position_embedding.name
    with pytest.raises(ValueError, match="one row for each example"):
        kgrad.gradient(task, PHOTOS, target=0, wrt=name)


def test_grad_cam_on_a_vision_transformer():
    task, x = vit(), PHOTOS[:, :16, :16]
    block = task.backbone.get_layer("vit_encoder").encoder_layers[-1]
    maps = kgrad.grad_cam(task, x).values
    assert maps.any()
    close(
        maps,
        kgrad.grad_cam(
            task, x, wrt=f"{block.name}/{block.layer_norm_1.name}", target="predicted"
        ).values,
        atol=0,
    )


def test_text_is_explained_from_the_padding_token():
    task = bert()
    result, tokens = kgrad.integrated_gradients(task, TEXTS), to_numpy(task.preprocessor(TEXTS))
    assert result.tokens[0][:6] == ["[CLS]", "a", "fine", "film", "[SEP]", "[PAD]"]
    blank = {
        **tokens,
        "token_ids": np.where(np.isin(tokens["token_ids"], [2, 3]), tokens["token_ids"], 0),
    }
    ends = task.predict(TEXTS, verbose=0)
    change = (ends - to_numpy(task(blank)))[[0, 1], ends.argmax(1)]
    close(result.scores.sum(1), change, atol=1e-4)
    assert result.values.shape == (2, 24, 4) and not result.scores[0, [0, 4, 5]].any()
    close(kgrad.integrated_gradients(task, tokens, baseline_input=blank).values, result.values)
    for x in (pd.Series(TEXTS), dataset(TEXTS)):
        close(kgrad.integrated_gradients(task, x).values, result.values)
    page = result._repr_html_()
    assert ">fine<" in page and "&lt;" in page and "[PAD]" not in page


def test_a_tied_embedding():
    backbone = hub.models.GPT2Backbone(9, 1, 2, 4, 8, max_sequence_length=4)
    task = hub.models.GPT2CausalLM(backbone, preprocessor=None)
    x = {"token_ids": np.array([[1, 5, 2]]), "padding_mask": np.ones((1, 3), "int32")}
    with pytest.raises(ValueError, match="token_embedding:0"):
        kgrad.gradient(task, x, wrt="token_embedding", target=3)
    gradient = kgrad.gradient(task, x, wrt="token_embedding:0", target=3)
    # Token 3 is not in the text, so the rows of the others get their gradient from the input alone.
    of_table = native_weight_gradients(backbone.token_embedding, lambda: task(x)[0, -1, 3])[0]
    close(gradient[0], of_table[[1, 5, 2]], atol=1e-4)
    close(kgrad.smoothgrad(task, x, target=3, samples=1, noise=0).values, gradient, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "x", "wrt"),
    [(resnet, PHOTOS, None), (bert, TEXTS, "token_embedding")],
    ids=["images", "text"],
)
def test_regularized_has_the_loss_of_the_task(make, x, wrt, tmp_path):
    task, y = make(), LABELS[: len(x)]
    loss = task.evaluate(x, y, verbose=0, return_dict=True)["loss"]
    gradient = kgrad.gradient(task, x, target=0, wrt=wrt)
    penalty = np.square(gradient).sum() / len(x)
    model = kgrad.Regularized(task, kgrad.GradientPenalty(1.0, target_norm=0, target=0, wrt=wrt))
    model.compile(keras.optimizers.SGD(0.0), task.loss)
    logs = model.evaluate(x, y, verbose=0, return_dict=True)
    close([logs["gradient_penalty"], logs["loss"]], [penalty, loss + penalty], atol=0, rtol=1e-3)
    close(model.predict(x, verbose=0), task.predict(x, verbose=0))
    seen, given = (kgrad.InputGradient(rows, target=0, wrt=wrt) for rows in (None, x))
    model.fit(x, y, validation_data=(x, y), shuffle=False, callbacks=[seen, given], verbose=0)
    close(
        [seen.gradients, given.gradients],
        [kgrad.gradient(task, x, target=0, wrt=wrt)] * 2,
        atol=1e-7,
    )


def test_training_on_raw_pixels_updates_as_the_task_does():
    task = resnet()
    task.backbone.trainable = False
    before, monitor = task.get_weights(), kgrad.GradientMonitor(PHOTOS, LABELS)
    model = kgrad.Regularized(task, kgrad.JacobianNorm(0.0), preprocess=True)
    ours = sgd_step(model, PHOTOS * 1.0, LABELS, loss=task.loss)[0]
    task.set_weights(before)
    task.compile(keras.optimizers.SGD(0.0), task.loss)
    history = task.fit(PHOTOS, LABELS, callbacks=[monitor], shuffle=False, verbose=0).history
    close(
        history["gradient_norm"][0], np.linalg.norm(np.concatenate([each.ravel() for each in ours]))
    )
    task.compile(keras.optimizers.SGD(0.1), task.loss)
    task.fit(PHOTOS, LABELS, shuffle=False, verbose=0)
    close(ours, [(old - new) / 0.1 for old, new in zip(before, task.get_weights())][-2:])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow's graphs convert")
def test_tasks_are_served_from_onnx_files(tmp_path):
    import onnxruntime

    def served(task, name, inputs, **keywords):
        kgrad.export(task, tmp_path / "file", format="onnx", derivatives=name, **keywords)
        return onnxruntime.InferenceSession(tmp_path / "file").run([name], inputs)[0]

    task, spec = resnet(), keras.InputSpec("float32", (None, 20, 28, 3), name="photos")
    options, photos = {"preprocess": True, "target": 1}, PHOTOS.astype("float32")
    found = served(task, "gradient", {"photos": photos}, input_signature=[spec], **options)
    close(found, raw_gradient(task, np.eye(3)[[1] * 3]), atol=1e-7)

    task = bert()
    tokens = {
        name: each.astype("int32") for name, each in to_numpy(task.preprocessor(TEXTS)).items()
    }
    specs = {name: keras.InputSpec("int32", (None, 24), name=name) for name in tokens}
    found = served(task, "integrated_gradients", tokens, input_signature=[specs], steps=8)
    close(found, kgrad.integrated_gradients(task, tokens, steps=8).values, atol=1e-4)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("make", "x"), [(resnet, PHOTOS), (bert, [*TEXTS, "film"])])
def test_minimize_has_the_loss_of_the_task(make, x, wrapped):
    task = make()
    model = kgrad.Regularized(task, []) if wrapped else task
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for each in (task, model):
        each.compile(loss=loss, metrics=["accuracy"])
    start = task.evaluate(x, LABELS, verbose=0)[0]
    logs = kgrad.minimize(
        model, x, LABELS, validation_data=(x, LABELS), max_iterations=2, batch_size=2, verbose=0
    ).history
    expected = task.evaluate(x, LABELS, verbose=0)
    close(
        [logs[name][-1] for name in ("loss", "accuracy", "val_loss", "val_accuracy")], expected * 2
    )
    assert expected[0] < start


@pytest.mark.parametrize(
    ("make", "x", "wrt"), [(resnet, PHOTOS, None), (bert, TEXTS, "token_embedding")]
)
def test_trainers_step_as_the_task_does(make, x, wrt):
    task, y = make(), LABELS[: len(x)]
    for layer in all_layers(task):  # Each fit would draw other masks.
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    start, loss = task.get_weights(), task.loss
    expected = sgd_step(task, x, y, loss=loss)[0]
    idle = kgrad.Regularized(task, kgrad.Adversarial(0.0, epsilon=0.1, wrt=wrt))
    for model in (kgrad.SharpnessAware(task, rho=0), kgrad.MultiTask(idle)):
        task.set_weights(start)
        found, logs = sgd_step(model, x, y, loss=loss)
        close(found[: len(expected)], expected, rtol=1e-3, atol=1e-4)
    assert "adversarial" in logs


def test_texts_of_several_lengths_to_a_tolerance(monkeypatch):
    # The six of ten tokens are cut to just that length, and the others to a power of two.
    task, texts = bert(), [*TEXTS, *["a film " * 4] * 6, "film", "a fine film " * 6]
    found = kgrad.integrated_gradients(task, texts, steps="auto", tolerance=1e-3)
    tokens, embedding = to_numpy(task.preprocessor(texts)), task.backbone.token_embedding
    ids, table = tokens["token_ids"], to_numpy(embedding.embeddings)
    classes = np.eye(3)[task.predict(texts, verbose=0).argmax(1)]

    def of_embedded(embedded):
        monkeypatch.setitem(vars(embedding), "call", lambda _: embedded[0])
        return task({name: np.tile(leaf, (128, 1)) for name, leaf in tokens.items()})

    blank = table[np.where(np.isin(ids, [2, 3]), ids, 0)]
    (expected,) = native_integrated_gradients(of_embedded, [blank], [table[ids]], classes)
    close(found.values, expected, atol=5e-3 * np.abs(expected.sum(-1)).max())
    assert found.tokens[-2][:4] == ["[CLS]", "film", "[SEP]", "[PAD]"]


@pytest.mark.parametrize(("make", "raw"), [(vit, PHOTOS * 1.0), (bert, TEXTS)])
def test_the_inner_layers_of_an_encoder_do_reach_its_output(make, raw):
    task = make()
    x = to_numpy(task.preprocessor(raw))
    layers = [each for each in all_layers(task) if each.weights and outputs_reached(task, each)[0]]
    assert any(isinstance(layer, keras.layers.EinsumDense) for layer in layers)
    with plain_attention():
        gradients = native_weight_gradients(task, lambda: task(x)[0, 1])
    moved = {id(w) for w, g in zip(task.trainable_weights, gradients) if to_numpy(g).any()}
    assert all(moved.intersection(map(id, layer.weights)) for layer in layers)


def test_raw_text_for_a_task_inside_a_trainer_names_its_preprocessor():
    model = Plain(bert())
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for data in ([TEXTS, LABELS[:2]], [np.array(TEXTS), LABELS[:2]], [dataset(TEXTS, LABELS[:2])]):
        with pytest.raises(ValueError, match="`preprocessor`, a DistilBertTextClassifierPrep"):
            model.fit(*data, verbose=0)
    model.fit(to_numpy(model.net.preprocessor(TEXTS)), LABELS[:2], verbose=0)
