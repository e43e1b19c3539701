"""The examples on language models, with a tiny random one."""

import importlib
import re
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import ops

from tests.helpers.assertions import close
from tests.helpers.autodiff import native_weight_gradients
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND, ROOT, environment

pytest.importorskip("keras_hub", exc_type=ImportError)
FOLDER = ROOT / "examples" / "pretrained"


@pytest.fixture(autouse=True)
def _as_a_script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["example", "--quick"])


def test_both_ways_of_fine_tuning_have_the_same_losses():
    script = [sys.executable, FOLDER / "fine_tune.py", "--quick"]
    printed = subprocess.run(
        script, env=environment(BACKEND), capture_output=True, text=True, check=True
    ).stdout
    stock, chunked = (np.array(each.split(), float) for each in re.findall("losses (.*)", printed))
    close(chunked, stock, atol=2e-4)
    assert len(set(stock)) == 3 and re.search(
        r"next token: .*\n<\|endoftext\|> [+-]0\.00, T", printed
    )


def test_the_script_of_preferences(capsys):
    runpy.run_path(str(FOLDER / "preferences.py"), run_name="__main__")
    assert "loss: 0.693 at first" in capsys.readouterr().out  # The two models start alike.


def test_a_step_of_preferences_is_that_of_autodiff_on_whole_logits():
    example = importlib.import_module("preferences")
    model, reference = (example.load(True, 40) for _ in range(2))
    model.set_weights([normal(*each.shape, seed=at) / 2 for at, each in enumerate(model.weights)])
    data = example.pairs(model.preprocessor)

    def log_probability(task, answers):
        x = {name: answers[name] for name in ("token_ids", "padding_mask")}
        table, ids = ops.log_softmax(task(x))[:, :-1], answers["token_ids"][:, 1:, None]
        picked = ops.take_along_axis(table, ops.convert_to_tensor(ids), 2)[..., 0]
        return ops.sum(ops.where(answers["is_answer"][:, 1:], picked, 0), 1)

    def loss():
        chosen, rejected = (
            log_probability(model, each) - log_probability(reference, each)
            for each in data.values()
        )
        return ops.mean(ops.softplus(0.1 * (rejected - chosen)))

    gradients = native_weight_gradients(model, loss)
    expected = [w.numpy() - 0.5 * g for w, g in zip(model.trainable_weights, gradients)]
    trainer = example.DPO(model.backbone, reference.backbone)
    trainer.compile(keras.optimizers.SGD(0.5))
    trainer.fit(data, verbose=0)
    assert max(np.abs(each).max() for each in gradients) > 0.01
    close([weight.numpy() for weight in model.trainable_weights], expected, atol=1e-4)
