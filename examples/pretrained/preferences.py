"""Direct preference optimisation (Rafailov and others, 2023) of DistilGPT-2, as a `Trainer`.

It needs keras-hub, `huggingface_hub` and `safetensors`, and downloads the network (350 MB).
"""

import argparse

import keras
import numpy as np
from keras import ops
from language import CAPITALS, load

import kgrad


def log_probability(backbone, answers, training=False):
    """That of each answer given its prompt. No logits are kept."""
    ids = answers["token_ids"]
    inputs = {"token_ids": ids[:, :-1], "padding_mask": answers["padding_mask"][:, :-1]}
    losses = kgrad.ops.linear_cross_entropy(
        backbone(inputs, training=training),
        ops.transpose(backbone.token_embedding.embeddings),
        ids[:, 1:],
    )
    return -ops.sum(ops.where(answers["is_answer"][:, 1:], losses, 0), axis=1)


class DPO(kgrad.Trainer):
    def __init__(self, policy, reference, beta=0.1, **kwargs):
        super().__init__(**kwargs)
        self.policy, self.reference, self.beta = policy, reference, beta
        reference.trainable = False

    def training_step(self, data):
        pair = data["chosen"], data["rejected"]
        before = [log_probability(self.reference, each) for each in pair]

        def loss():
            now = [log_probability(self.policy, each, training=True) for each in pair]
            margin = self.beta * ((now[0] - before[0]) - (now[1] - before[1]))
            return -ops.mean(ops.log_sigmoid(margin)), margin

        value, margin = self.update(loss, has_aux=True)
        return {"loss": value, "margin": ops.mean(margin)}


def pairs(preprocessor):
    """For each country, the right capital as the chosen answer, and another's as the rejected."""
    prompts, cities = [f"The capital of {country} is" for country in CAPITALS], [*CAPITALS.values()]

    def tokenised(texts):
        return keras.tree.map_structure(
            ops.convert_to_numpy, preprocessor.generate_preprocess(texts)
        )

    def answers(cities):
        whole = tokenised([f"{prompt} {city}." for prompt, city in zip(prompts, cities)])
        return {**whole, "is_answer": whole["padding_mask"] & ~tokenised(prompts)["padding_mask"]}

    return {"chosen": answers(cities), "rejected": answers(np.roll(cities, 1))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a tiny random model")
    quick = parser.parse_args().quick
    model, reference = (load(quick, length=40 if quick else 12) for _ in range(2))
    model.backbone.enable_lora(8)
    trainer = DPO(model.backbone, reference.backbone)
    trainer.compile(keras.optimizers.Adam(3e-3))
    history = trainer.fit(pairs(model.preprocessor), epochs=10, verbose=0).history
    for name, values in history.items():
        print(f"{name}: {values[0]:.3f} at first, {values[-1]:.3f} at last")
