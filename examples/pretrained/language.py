"""What the examples on language models share: DistilGPT-2, or a tiny random model in its place."""

import string

import keras
import keras_hub

NAME = "distilbert/distilgpt2"
CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Egypt": "Cairo",
}


def load(quick, length):
    """A causal model without dropout, so that two runs can be compared."""
    keras.utils.set_random_seed(0)
    if not quick:
        backbone = keras_hub.models.Backbone.from_preset(f"hf://{NAME}", dropout=0.0)
        tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(f"hf://{NAME}")
    else:
        tokens = [*".,?", *string.ascii_letters, "Ġ", "is", "<|endoftext|>"]
        tokenizer = keras_hub.tokenizers.GPT2Tokenizer(
            {t: at for at, t in enumerate(tokens)}, ["i s"]
        )
        backbone = keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 8, 16, 0.0, length)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=length)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor)
