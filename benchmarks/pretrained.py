"""kgrad on keras-hub's ResNet-18 and DistilBERT, against Captum on the same weights in torch.

It downloads both networks. Run it as `python -m benchmarks.pretrained`.
"""

import itertools

import huggingface_hub
import keras
import keras_hub
import numpy as np
import safetensors.torch
import torch
from captum import attr
from keras import ops
from skimage import data
from torch.nn import functional

import kgrad
from examples.pretrained import text

RESNET, STEPS = "timm/resnet18.a1_in1k", 32


def weights_of(name):
    return safetensors.torch.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))


def torch_resnet(w, features):
    def convolve(x, name, norm, stride=1):
        kernel = w[f"{name}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(w[f"{norm}.{part}"] for part in parts))

    def forward(x):
        x = functional.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for stack, block in itertools.product(range(1, 5), range(2)):
            at, stride = f"layer{stack}.{block}", 2 if stack > 1 and not block else 1
            y = convolve(
                convolve(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2"
            )
            x = (
                y
                + (x if stride == 1 else convolve(x, f"{at}.downsample.0", f"{at}.downsample.1", 2))
            ).relu()
        return functional.linear(features(x).mean((2, 3)), w["fc.weight"], w["fc.bias"])

    return forward


def torch_distilbert(w):
    """From the token embeddings of texts without padding to the logits."""

    def dense(x, name):
        return functional.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name):
        return functional.layer_norm(x, (768,), w[f"{name}.weight"], w[f"{name}.bias"], 1e-12)

    def forward(x):
        places = w["distilbert.embeddings.position_embeddings.weight"][: x.shape[1]]
        x = norm(x + places, "distilbert.embeddings.LayerNorm")
        for at in (f"distilbert.transformer.layer.{block}" for block in range(6)):
            heads = (
                dense(x, f"{at}.attention.{k}_lin").unflatten(2, (12, 64)).transpose(1, 2)
                for k in "qkv"
            )
            mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = norm(x + dense(mixed, f"{at}.attention.out_lin"), f"{at}.sa_layer_norm")
            x = norm(
                x + dense(functional.gelu(dense(x, f"{at}.ffn.lin1")), f"{at}.ffn.lin2"),
                f"{at}.output_layer_norm",
            )
        return dense(dense(x[:, 0], "pre_classifier").relu(), "classifier")

    return forward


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
