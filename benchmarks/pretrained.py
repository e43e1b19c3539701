"""kgrad on keras-hub's ResNet-18, DistilBERT and DistilGPT-2, against Captum on the same weights.

It downloads the networks. Run it as `python -m benchmarks.pretrained`.
"""

import huggingface_hub
import keras
import keras_hub
import numpy as np
import safetensors.torch
import torch
from captum import attr
from keras import ops
from skimage import data

import kgrad
from benchmarks.torch_networks import torch_distilbert, torch_distilgpt2, torch_resnet
from examples.pretrained import language, text

RESNET, STEPS = "timm/resnet18.a1_in1k", 32


def weights_of(name):
    return safetensors.torch.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))


def report(name, ours, theirs):
    theirs = theirs.detach().numpy()
    print(f"| {name} | {np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.1e} |", flush=True)


def images():
    task, features = (
        keras_hub.models.ImageClassifier.from_preset(f"hf://{RESNET}"),
        torch.nn.Identity(),
    )
    network, converter = (
        torch_resnet(weights_of(RESNET), features),
        task.preprocessor.image_converter,
    )
    scale, offset = (
        torch.tensor(each, dtype=torch.float32) for each in (converter.scale, converter.offset)
    )

    def forward(x):
        return network((x * scale + offset).permute(0, 3, 1, 2))

    # At the network's own size, as the frameworks do not resize alike. The fractions break ties.
    photo = data.chelsea()[None, 40:264, 100:324] + np.random.default_rng(0).random(
        (1, 224, 224, 3)
    )
    photo, options = photo.astype("float32"), {"preprocess": True, "verbose": 0}
    x, target = (
        torch.tensor(photo, requires_grad=True),
        int(task.predict(photo, verbose=0).argmax()),
    )
    report(
        "ResNet-18, gradient",
        kgrad.gradient(task, photo, target="predicted", **options),
        attr.Saliency(forward).attribute(x, target, abs=False),
    )
    ours = kgrad.integrated_gradients(task, photo, steps=STEPS, **options).values
    theirs = attr.IntegratedGradients(forward).attribute(x, target=target, n_steps=STEPS)
    report("ResNet-18, integrated gradients", ours, theirs)
    coarse = attr.LayerGradCam(forward, features).attribute(x, target, relu_attributions=True)
    report(
        "ResNet-18, Grad-CAM",
        kgrad.grad_cam(task, photo, **options).values,
        attr.LayerAttribution.interpolate(coarse, (224, 224), "bilinear")[:, 0],
    )


def images_in_float64():
    """In float32, rounding flips a few of the ReLUs on the path, in Captum as in kgrad."""
    task = keras_hub.models.ImageClassifier.from_preset(f"hf://{RESNET}", dtype="float64")
    weights = {name: weight.double() for name, weight in weights_of(RESNET).items()}
    network = torch_resnet(weights, torch.nn.Identity())
    x = (
        data.chelsea()[None, 40:264, 100:324] / 64
        - 2
        + np.random.default_rng(0).random((1, 224, 224, 3)) / 64
    )
    ours = kgrad.integrated_gradients(task, x, steps=STEPS, target=285, preprocess=False, verbose=0)
    method = attr.IntegratedGradients(lambda x: network(x.permute(0, 3, 1, 2)))
    theirs = method.attribute(torch.tensor(x), target=285, n_steps=STEPS, internal_batch_size=4)
    report("the same in float64", ours.values, theirs)


def texts():
    task, weights, review = (
        text.load(),
        weights_of(text.NAME),
        ["a fine film, though a little slow"],
    )
    tokens = keras.tree.map_structure(ops.convert_to_numpy, task.preprocessor(review))
    ids = torch.tensor(tokens["token_ids"][:, : tokens["padding_mask"].sum()]).long()
    blank = torch.cat([ids[:, :1], 0 * ids[:, 1:-1], ids[:, -1:]], 1)
    table, forward = (
        weights["distilbert.embeddings.word_embeddings.weight"],
        torch_distilbert(weights),
    )
    x, length = table[ids].requires_grad_(), ids.shape[1]
    target = int(forward(x).argmax())
    gradient = kgrad.gradient(task, review, target="predicted", wrt="token_embedding")
    report(
        "DistilBERT, gradient",
        gradient[:, :length],
        attr.Saliency(forward).attribute(x, target, abs=False),
    )
    shares = kgrad.integrated_gradients(task, review, steps=STEPS, verbose=0).values
    report(
        "DistilBERT, integrated gradients",
        shares[:, :length],
        attr.IntegratedGradients(forward).attribute(x, table[blank], target, n_steps=STEPS),
    )


def next_token():
    """The prompts share a batch in kgrad, and go through Captum one by one."""
    task, weights = language.load(quick=False, length=64), weights_of(language.NAME)
    prompts = ["The capital of France is", "She opened the door and saw a large, friendly"]
    shares = kgrad.integrated_gradients(task, prompts, steps=STEPS, verbose=0)
    table, forward = weights["transformer.wte.weight"], torch_distilgpt2(weights)
    for tokens, values in zip(shares.tokens, shares.values):
        ids = torch.tensor([list(map(task.preprocessor.tokenizer.token_to_id, tokens))])
        blank, target = torch.cat([ids[:, :1], 0 * ids[:, 1:]], 1), forward(table[ids]).argmax()
        theirs = attr.IntegratedGradients(forward).attribute(
            table[ids], table[blank], int(target), n_steps=STEPS
        )
        report("DistilGPT-2, integrated gradients", values[: len(tokens)], theirs[0])


if __name__ == "__main__":
    print("| result | relative difference from Captum |\n|---|--:|")
    images()
    images_in_float64()
    texts()
    next_token()
