"""What a release promised: its files open, and its programs run."""

import json
import zipfile

import keras
import numpy as np
import pytest

import kgrad
from tests.fixtures.make_fixture import X as FIXTURE_X
from tests.fixtures.make_fixture import behaviour, every_class, every_model, public_signatures
from tests.helpers.assertions import close
from tests.helpers.runtime import ROOT, run_python

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("*.keras"))


@pytest.mark.slow
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_files_of_earlier_releases_open_whole(path):
    model = keras.saving.load_model(path)
    model.reset_metrics()
    close(behaviour(model), dict(np.load(path.with_suffix(".npz"))))


def test_every_saved_class_is_in_a_fixture_or_will_be_in_the_next():
    configs = "".join(zipfile.ZipFile(path).read("config.json").decode() for path in FIXTURES)
    configs += json.dumps(keras.saving.serialize_keras_object(every_model()))
    saved = {*kgrad.layers.__all__, *kgrad.regularizers.__all__, *kgrad.trainers.__all__}
    saved -= {"GradientRegularizer", "Trainer"}  # Only their subclasses are of use.
    assert {name for name in saved if f'"kgrad>{name}"' not in configs} == set()


@pytest.mark.slow
def test_a_file_crosses_back_ends_after_a_bare_import(tmp_path):
    model = every_class()
    model.save(tmp_path / "model.keras")
    code = (
        "import sys, json, keras, kgrad, numpy\n"
        "model, x = keras.saving.load_model(sys.argv[1]), numpy.array(json.loads(sys.argv[2]))\n"
        "print(kgrad.gradient(model, x, wrt='last').tolist())"
    )
    # The fixtures go the other way, from TensorFlow to each back end.
    printed = run_python(code, tmp_path / "model.keras", FIXTURE_X.tolist(), backend="tensorflow")
    close(np.array(json.loads(printed)), kgrad.gradient(model, FIXTURE_X, wrt="last"))


#: By function and argument, the defaults that have changed. The changelog has the upgrade steps.
NEW_DEFAULTS = {
    ("kgrad.integrated_gradients", "baseline"): "None",
    ("kgrad.integrated_gradients", "steps"): "None",
    ("kgrad.FixedPoint.__init__", "on_failure"): "'nan'",
    ("kgrad.layers.FixedPoint.__init__", "on_failure"): "'nan'",
}


@pytest.mark.parametrize("path", sorted(FIXTURES[0].parent.glob("*.json")), ids=lambda p: p.stem)
def test_every_released_name_and_signature_stands(path):
    now = public_signatures()
    for name, released in json.loads(path.read_text()).items():
        assert name in now
        released = [[*each[:2], NEW_DEFAULTS.get((name, each[0]), each[2])] for each in released]
        positional = [each for each in released if "POSITIONAL" in each[1]]
        assert now[name][: len(positional)] == positional, name
        assert [each for each in released if each not in now[name]] == [], name
        added = [each for each in now[name] if each not in released]
        assert [each for each in added if each[2] is None and "VAR" not in each[1]] == [], name
