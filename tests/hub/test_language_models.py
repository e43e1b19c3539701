"""Tiny random language models: training without the logits, and the next token."""

import keras
import numpy as np
import pytest
from keras import ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import (
    native_gradient,
    native_integrated_gradients,
    native_weight_gradients,
    plain_attention,
)
from tests.helpers.data import dataset, normal

hub = pytest.importorskip("keras_hub", exc_type=ImportError)

LETTERS = ["!", *"abc<", "Ġ", "Ġa", "<|endoftext|>"]
TEXTS = ["ab a<", "c", "a b c a", "ba"]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def randomised(task):
    task.set_weights([normal(*weight.shape, seed=at) / 2 for at, weight in enumerate(task.weights)])
    return task


def gpt2(length=12):
    vocabulary = {token: at for at, token in enumerate(LETTERS)}
    tokenizer = hub.tokenizers.GPT2Tokenizer(vocabulary, ["Ġ a"])
    preprocessor = hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=length)
    backbone = hub.models.GPT2Backbone(len(LETTERS), 1, 2, 4, 8, 0.0, max_sequence_length=24)
    return randomised(hub.models.GPT2CausalLM(backbone, preprocessor))


def gemma():
    backbone = hub.models.GemmaBackbone(8, 1, 2, 1, 4, 8, 2, final_logit_soft_cap=0.8)
    backbone.enable_lora(2)
    return randomised(hub.models.GemmaCausalLM(backbone, None))


def bert():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc"]
    tokenizer = hub.tokenizers.BertTokenizer(vocabulary=words)
    # Every word is masked, so that both runs see the same data.
    preprocessor = hub.models.BertMaskedLMPreprocessor(
        tokenizer,
        8,
        mask_selection_rate=1.0,
        mask_selection_length=5,
        mask_token_rate=1.0,
        random_token_rate=0.0,
    )
    backbone = hub.models.BertBackbone(len(words), 1, 2, 4, 8, 0.0, max_sequence_length=8)
    return randomised(hub.models.BertMaskedLM(backbone, preprocessor))


@pytest.mark.parametrize("make", [gpt2, gemma, bert])
def test_the_weights_and_logs_of_the_tasks_own_fit(make):
    def outcome(model):
        metrics = [keras.metrics.SparseCategoricalAccuracy()]
        model.compile(keras.optimizers.SGD(0.3), LOSS, weighted_metrics=metrics)
        history = model.fit(*data, epochs=2, verbose=0, shuffle=False).history
        return history, model.evaluate(*data, verbose=0, return_dict=True), model.get_weights()

    data = [TEXTS]
    if make is gemma:
        x, y, weights = to_numpy(gpt2().preprocessor(TEXTS))
        data = [dataset(x, y, weights * 1.0)]
    close(outcome(kgrad.ChunkedHead(make(), chunk_size=7)), outcome(make()))


def test_the_task_still_generates_and_the_trainer_resumes(tmp_path):
    trainer = kgrad.ChunkedHead(task := gpt2())
    task.backbone.enable_lora(2)
    task.compile(sampler="greedy")
    trainer.compile("adam", LOSS)
    trainer.fit(TEXTS, verbose=0)
    trainer.save(tmp_path / "trainer.keras")
    task.save_to_preset(str(tmp_path / "preset"))
    preset = hub.models.CausalLM.from_preset(str(tmp_path / "preset"))
    preset.compile(sampler="greedy")
    close(preset.predict(TEXTS, verbose=0), trainer.predict(TEXTS, verbose=0))
    assert task.generate("ab", 6) == preset.generate("ab", 6)
    # Keras merges LoRA into the saved kernels, so the optimizer's state has no weights to go with.
    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    close(loaded.evaluate(TEXTS, verbose=0), trainer.evaluate(TEXTS, verbose=0))
    loaded.fit(TEXTS, verbose=0)
    loaded.save(tmp_path / "trainer.keras")
    again = keras.saving.load_model(tmp_path / "trainer.keras")
    close(
        *(
            [m.fit(TEXTS, verbose=0, shuffle=False).history, m.get_weights()]
            for m in (again, loaded)
        ),
        atol=1e-4,
    )


def by_hand(task, prompt):
    """The prompt's ids, and its last logits as a function of their embeddings."""
    ids, backbone = np.array([[7, *to_numpy(task.preprocessor.tokenizer(prompt))]]), task.backbone

    def logits(embedded):
        (embedded,) = keras.tree.flatten(embedded)
        x = ops.add(embedded, backbone.position_embedding(embedded))
        hidden = backbone.layer_norm(backbone.transformer_layers[0](x))
        return backbone.token_embedding(hidden, reverse=True)[:, -1]

    return ids, logits


def test_the_next_token_of_each_prompt_whatever_the_padding():
    task = gpt2()
    table, wrt = task.backbone.token_embedding.embeddings.numpy(), "token_embedding:0"
    found = kgrad.gradient(task, TEXTS, wrt=wrt)
    of_index = kgrad.gradient(task, TEXTS, wrt=wrt, target=[1, 2, 3, 4])
    shares = kgrad.integrated_gradients(task, TEXTS, steps=128)
    close(kgrad.gradient(gpt2(20), TEXTS, wrt=wrt, target="predicted", logits=True), found)
    close(kgrad.smoothgrad(task, TEXTS, samples=1, noise=0).values, found)
    tokens = to_numpy(task.preprocessor.generate_preprocess(TEXTS))
    close(kgrad.gradient(task, tokens, wrt=wrt)[:, : found.shape[1]], found)
    for row, prompt in enumerate(TEXTS[:2]):
        ids, logits = by_hand(task, prompt)
        length, best = ids.shape[1], to_numpy(logits(table[ids])).argmax()
        flags = np.eye(len(LETTERS), dtype="float32")
        close(found[row, :length], native_gradient(logits, table[ids], flags[[best]])[0])
        close(of_index[row, :length], native_gradient(logits, table[ids], flags[[row + 1]])[0])
        assert not found[row, length:].any()
        begins = table[np.where(ids == 7, 7, 0)]
        (expected,) = native_integrated_gradients(logits, [begins], [table[ids]], flags[[best]])
        close(shares.values[row, :length], expected[0], atol=1e-3)
        assert shares.next_tokens[row] == LETTERS[best]
        assert shares.tokens[row] == [LETTERS[at] for at in ids[0]]
    page = shares._repr_html_()
    assert page.count("next token: ") == 4 and ">&lt;<" in page and ">!<" not in page


def test_only_the_last_position_gets_logits(monkeypatch):
    task, lengths = gpt2(), set()
    call = type(task.backbone.token_embedding).call

    def watched(layer, inputs, reverse=False):
        lengths.update(inputs.shape[1:2] if reverse else ())
        return call(layer, inputs, reverse)

    monkeypatch.setattr(type(task.backbone.token_embedding), "call", watched)
    assert kgrad.grad_cam(task, TEXTS).next_tokens == kgrad.smoothgrad(task, TEXTS).next_tokens
    assert lengths == {1}


def test_a_sum_leaves_padding_out_and_a_function_gets_all_positions():
    task, wrt = gpt2(), "token_embedding:0"
    together = kgrad.gradient(task, TEXTS, wrt=wrt, target="sum")
    alone = kgrad.gradient(task, ["c"], wrt=wrt, target=lambda y: ops.sum(y, (1, 2)))
    close(together[1, :2], alone[0])
    assert not together[1, 2:].any()
    from_text = kgrad.integrated_gradients(task, TEXTS, baseline_input="c")
    close(from_text.values[1], 0)


def test_an_upstream_weights_all_positions():
    task, wrt, upstream = gpt2(), "token_embedding:0", normal(1, 2, len(LETTERS))
    expected = kgrad.gradient(task, ["c"], wrt=wrt, target=lambda y: ops.multiply(y, upstream))
    close(kgrad.gradient(task, ["c"], wrt=wrt, upstream=upstream), expected)


def test_the_next_token_behind_wrappers_in_a_stream_and_in_the_weights():
    task = gpt2()
    expected = kgrad.smoothgrad(task, TEXTS, samples=1, noise=0)
    same = kgrad.Overridden(task, by_layer={"layer_norm": lambda up, x, y: 0 * up})
    for model, x in [(kgrad.ChunkedHead(task), TEXTS), (task, iter([TEXTS[:2], TEXTS[2:]]))]:
        found = kgrad.smoothgrad(model, x, samples=1, noise=0)
        close(found.values, expected.values)
        assert found.next_tokens == expected.next_tokens
    assert not kgrad.smoothgrad(same, TEXTS, samples=1, noise=0).values.any()

    x = {"token_ids": np.array([[7, 3]]), "padding_mask": np.ones((1, 2), bool)}
    with plain_attention():
        slopes = native_weight_gradients(task, lambda: ops.max(task(x)[0, -1]))
    close([each[1] for each in kgrad.weight_gradients(task, TEXTS).values()], slopes, atol=1e-4)
