"""Explain DistilBERT's verdict on a review. It downloads the network (270 MB).

It needs keras-hub, `huggingface_hub` and `safetensors`.
"""

import sys

import huggingface_hub
import keras_hub
import matplotlib.pyplot as plt
import numpy as np
import safetensors.numpy

import kgrad

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def load():
    classifier = keras_hub.models.TextClassifier.from_preset(f"hf://{NAME}", num_classes=2)
    # keras-hub loads only the backbone of this checkpoint, and leaves the head random.
    saved = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(NAME, "model.safetensors"))
    for layer, name in (("pooled_dense", "pre_classifier"), ("logits", "classifier")):
        classifier.get_layer(layer).set_weights([saved[f"{name}.weight"].T, saved[f"{name}.bias"]])
    return classifier


if __name__ == "__main__":
    reviews = ["a fine film, though a little slow", "the cast is wasted on a dull script"]
    shares = kgrad.integrated_gradients(load(), reviews, steps="auto")
    print("points:", shares.steps, "completeness errors:", shares.delta)

    # A notebook shows `shares` as coloured words. This draws the same into a file.
    figure, axes = plt.subplots(len(reviews), figsize=(7.5, 1.5))
    for ax, tokens, scores in zip(axes, shares.tokens, shares.scores):
        end = tokens.index("[SEP]")
        words, limit = tokens[1:end], abs(scores).max()
        edges = np.cumsum([0, *(len(word) + 2 for word in words)])
        ax.pcolormesh(edges, [0, 1], [scores[1:end]], cmap="coolwarm", vmin=-limit, vmax=limit)
        for word, middle in zip(words, (edges[1:] + edges[:-1]) / 2):
            ax.text(middle, 0.5, word, ha="center", va="center", size=14, parse_math=False)
        ax.set_axis_off()
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "pretrained_text.png", dpi=80)
