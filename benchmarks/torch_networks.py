"""ResNet-18 and DistilBERT's encoder in torch, as functions of a dict of weights."""

import itertools

import torch
from torch.nn import functional


def torch_resnet(w, features, smooth=False):
    activate = functional.softplus if smooth else torch.relu
    pool = functional.avg_pool2d if smooth else functional.max_pool2d

    def convolve(x, name, norm, stride=1):
        kernel = w[f"{name}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(w[f"{norm}.{part}"] for part in parts))

    def forward(x):
        x = pool(activate(convolve(x, "conv1", "bn1", 2)), 3, 2, 1)
        for stack, block in itertools.product(range(1, 5), range(2)):
            at, stride = f"layer{stack}.{block}", 2 if stack > 1 and not block else 1
            y = activate(convolve(x, f"{at}.conv1", f"{at}.bn1", stride))
            if stride > 1:
                x = convolve(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
            x = activate(x + convolve(y, f"{at}.conv2", f"{at}.bn2"))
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


def torch_distilgpt2(w):
    """From the token embeddings of prompts without padding to the next token's logits."""

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        return functional.layer_norm(x, (768,), w[f"{name}.weight"], w[f"{name}.bias"], 1e-5)

    def forward(x):
        x = x + w["transformer.wpe.weight"][: x.shape[1]]
        for at in (f"transformer.h.{block}" for block in range(6)):
            packed = dense(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn").unflatten(2, (3, 12, 64))
            mixed = functional.scaled_dot_product_attention(
                *packed.permute(2, 0, 3, 1, 4), is_causal=True
            )
            x = x + dense(mixed.transpose(1, 2).flatten(2), f"{at}.attn.c_proj")
            wide = dense(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
            x = x + dense(functional.gelu(wide, approximate="tanh"), f"{at}.mlp.c_proj")
        return norm(x[:, -1], "transformer.ln_f") @ w["transformer.wte.weight"].T

    return forward
