"""Explain DistilBERT's verdict on a review. It downloads the network (270 MB).

It needs keras-hub, `huggingface_hub` and `safetensors`.
"""

import sys

import huggingface_hub
import keras_hub
import matplotlib.pyplot as plt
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
    shares = kgrad.integrated_gradients(
        load(), reviews
    )  # In a notebook, this shows coloured words.
    print("completeness errors:", shares.delta)

    figure, axes = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    for row, ax in enumerate(axes):
        shares.plot(row, ax=ax, class_names=["negative", "positive"])
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "pretrained_text.png", dpi=80)
