"""kgrad on keras-hub's ResNet-18 and DistilBERT, against Captum on the same weights in torch.

It downloads both networks. Run it as `python -m benchmarks.pretrained`.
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
from benchmarks.torch_networks import torch_distilbert, torch_resnet
from examples.pretrained import text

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
    # Near black, neighbours tie in max pooling, and rounding decides which one gets the gradient.
    noise = np.random.default_rng(1).uniform(0, 255, photo.shape).astype("float32")
    for name, start in (("noise", noise), ("black", 0 * noise)):
        ours = kgrad.integrated_gradients(
            task, photo, baseline=start, steps=STEPS, **options
        ).values
        theirs = attr.IntegratedGradients(forward).attribute(
            x, torch.tensor(start), target, n_steps=STEPS
        )
        report(f"ResNet-18, integrated gradients from {name}", ours, theirs)
    precise = torch_resnet({name: w.double() for name, w in weights_of(RESNET).items()}, features)
    exact = attr.IntegratedGradients(lambda x: precise((x * scale + offset).permute(0, 3, 1, 2)))
    exact = exact.attribute(x.double(), target=target, n_steps=STEPS, internal_batch_size=8)
    report("the same, Captum in float32 from itself in float64", theirs.detach().numpy(), exact)
    coarse = attr.LayerGradCam(forward, features).attribute(x, target, relu_attributions=True)
    report(
        "ResNet-18, Grad-CAM",
        kgrad.grad_cam(task, photo, **options).values,
        attr.LayerAttribution.interpolate(coarse, (224, 224), "bilinear")[:, 0],
    )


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


if __name__ == "__main__":
    print("| result | relative difference from Captum |\n|---|--:|")
    images()
    texts()
