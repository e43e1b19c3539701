"""Fine-tune DistilGPT-2 with LoRA, with and without `ChunkedHead`, and explain a next token.

It needs keras-hub, `huggingface_hub` and `safetensors`, and downloads the network (350 MB).
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import sys

import keras
import numpy as np
from language import CAPITALS, load

import kgrad


def fine_tune(is_chunked, quick):
    """Each step's loss, the peak memory of this process in MB, and an explanation."""
    model = load(quick, length=48 if quick else 128)
    model.backbone.enable_lora(8)
    trainer = kgrad.ChunkedHead(model) if is_chunked else model
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer.compile(keras.optimizers.AdamW(5e-3), loss, weighted_metrics=["accuracy"])

    facts = [f"The capital of {country} is {city}." for country, city in CAPITALS.items()]
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(facts, 18)) for _ in range(16)]
    losses = trainer.fit(texts, batch_size=16, epochs=3 if quick else 8, verbose=0).history["loss"]
    # Linux counts in kilobytes, and macOS in bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        20 if sys.platform == "darwin" else 10
    )
    if not is_chunked:
        return losses, peak, ""
    shares = kgrad.integrated_gradients(model, ["The capital of Norway is"], verbose=0)
    words = (f"{token} {score:+.2f}" for token, score in zip(shares.tokens[0], shares.scores[0]))
    return losses, peak, f"next token: {shares.next_tokens[0]}\n{', '.join(words)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a tiny random model")
    quick = parser.parse_args().quick
    for name in ("stock", "chunked"):
        # Each has a process of its own, so that each has its own peak.
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            losses, peak, explanation = pool.submit(fine_tune, name == "chunked", quick).result()
        print(f"{name:8} peak {peak:6,.0f} MB, losses", *(f"{loss:.4f}" for loss in losses))
    print(explanation.replace("Ġ", ""))
