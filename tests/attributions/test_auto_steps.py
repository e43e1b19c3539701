"""`integrated_gradients(steps="auto")`, against shares that are known in closed form."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._attributions import adaptive, paths
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_integrated_gradients
from tests.helpers.data import normal

pytestmark = pytest.mark.filterwarnings("error:In .* rows the integrated")


def summed(function, inputs=2):
    """The share of each input is then the change of its own term."""
    term = layers.Lambda(lambda x: ops.sum(function(x), 1, keepdims=True), output_shape=(1,))
    return keras.Sequential([keras.Input((inputs,)), term])


def auto(model, x, **options):
    return kgrad.integrated_gradients(model, np.asarray(x, "float32"), steps="auto", **options)


def turn(x, tanh=ops.tanh):
    return tanh(60 * (x - 0.37))


@pytest.mark.parametrize("tolerance", [1e-2, 1e-4])
def test_each_row_gets_the_points_that_it_needs(tolerance):
    x = np.array([[0.0, 0.0], [1.0, 0.0], [3.0, 0.7], [9.0, 0.5]])
    found, expected = auto(summed(turn), x, tolerance=tolerance), turn(x, np.tanh) + 1
    assert (np.abs(found.values - expected).max(1) <= tolerance * expected.sum(1) + 1e-6).all()
    close(found.delta, found.values.sum(1) - expected.sum(1))
    assert found.steps.dtype.kind == "i" and found.steps[0] == 17 < found.steps[1] < found.steps[3]


def test_errors_of_opposite_sign_do_not_cancel():
    # Along the path the two terms cancel exactly, so the completeness error is always zero.
    together = summed(lambda x: turn(x) * ops.array([1.0, -1.0]))
    close(auto(together, [[1, 1]]).values, [[2, -2]], rtol=1e-2)
    # These two turn at mirrored places, so the errors of their panels are opposite.
    mirrored = summed(
        lambda x: ops.tanh(60 * (x - ops.array([0.37, 0.63]))) * ops.array([1.0, -1.0])
    )
    close(auto(mirrored, [[1, 1]]).values, [[2, -2]], rtol=1e-2)


@pytest.mark.parametrize("floor", [0, 1e-12])
def test_a_singular_gradient_at_the_baseline(floor):
    found = auto(summed(lambda x: ops.sqrt(x + floor), 3), [[4, 9, 0]])
    close(found.values, [[2, 3, 0]], rtol=1e-2)
    assert found.steps[0] < 150


def test_an_input_that_rests_on_a_singular_point_has_no_share_with_fixed_steps():
    model, x = summed(ops.sqrt), [[4.0, 0.0]]
    close(kgrad.integrated_gradients(model, x, steps=256).values, [[2, 0]], rtol=1e-2)


def test_a_jump_or_a_wrong_rule_ends_with_a_warning():
    with pytest.warns(UserWarning, match="In 1 of 2 rows .* not within `tolerance`"):
        found = auto(summed(lambda x: x + ops.floor(x)), [[1.3, 0], [0.5, 0.5]])
    close(found.delta, [-1, 0], atol=1e-4)
    doubled = summed(kgrad.custom_gradient(lambda x: (x, lambda upstream: 2 * upstream)))
    with pytest.warns(UserWarning, match="not within `tolerance`"):
        assert 500 < auto(doubled, [[1, 2]]).steps[0] <= 513


def test_a_row_of_nan_stops_at_once_and_spoils_no_other():
    with pytest.warns(RuntimeWarning, match="not finite in 1 of 2 rows"):
        found = auto(summed(ops.square), [[np.nan, 1], [2, 3]])
    assert np.isnan(found.values[0]).all() and found.steps[0] < 30
    close(found.values[1], [4, 9])


def test_fixed_steps_report_their_number_and_stay_fixed():
    with pytest.warns(UserWarning, match="Leave `steps` out"):
        assert kgrad.integrated_gradients(summed(turn), [[1.0, 0]], steps=4).steps.tolist() == [4]


def test_a_trained_classifier_with_ids_and_numbers_in_any_batches():
    ids, numbers = keras.Input((3,), dtype="int32", name="ids"), keras.Input((2,), name="numbers")
    embedded = layers.Embedding(5, 4, "he_normal", name="embed")(ids)
    words = layers.Flatten()(embedded)
    hidden = layers.Dense(6, "tanh")(layers.Concatenate()([words, 5 * numbers]))
    model = keras.Model({"ids": ids, "numbers": numbers}, layers.Dense(3, "softmax")(hidden))
    x = {"ids": np.random.default_rng(0).integers(1, 5, size=(7, 3)), "numbers": normal(7, 2)}
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    model.fit(x, np.arange(7) % 3, epochs=5, verbose=0)
    start = {"ids": np.zeros(3, int), "numbers": np.ones(2)}
    options = {"wrt": ["embed", "numbers"], "baseline_input": start}
    table, rest = (
        to_numpy(model.get_layer("embed").embeddings),
        keras.Model([embedded, numbers], model.output),
    )
    classes = np.eye(3)[model.predict(x, verbose=0).argmax(1)]
    ends = [table[x["ids"]], x["numbers"]]
    shares = native_integrated_gradients(
        rest, [table[start["ids"]], start["numbers"]], ends, classes
    )
    expected = dict(zip(options["wrt"], shares))
    stream = ({name: value[at : at + 4] for name, value in x.items()} for at in (0, 4))
    for data, size in ((x, None), (x, 3), (stream, None)):
        found = kgrad.integrated_gradients(
            model, data, steps="auto", tolerance=1e-3, batch_size=size, **options
        )
        close(found.values, expected, atol=1e-3)


def test_rows_keep_their_place_in_a_model_that_takes_one_batch_size():
    gains = np.array([[1.0], [2.0], [3.0]], "float32")
    scale = layers.Lambda(
        lambda x: ops.multiply(ops.sum(turn(x), 1, keepdims=True), gains), output_shape=(1,)
    )
    model, x = (
        keras.Sequential([keras.Input((2,), batch_size=3), scale]),
        np.c_[[1, 0, 3, 2, 1], [0] * 5],
    )
    close(auto(model, x).values, (turn(x, np.tanh) + 1) * np.resize(gains, (5, 1)), rtol=1e-2)


def test_batches_have_one_size_and_a_row_holds_few_points(monkeypatch):
    sizes, held, part, add = set(), [], adaptive._part, paths.Path.add
    monkeypatch.setattr(adaptive, "_part", lambda *given: sizes.add(given[2]) or part(*given))
    monkeypatch.setattr(paths, "MAX_HELD", 8)
    monkeypatch.setattr(
        paths.Path, "add", lambda self, *given: held.append(len(self._points)) or add(self, *given)
    )
    x = np.array([[4.0, 1.0], [5.0, 2.0]])
    found = auto(summed(lambda x: ops.sin(5 * x)), x, tolerance=1e-3)
    close(found.values, np.sin(5 * x), atol=2e-3)
    assert sizes == {4} and max(held) <= 18 < found.steps.min() / 4


@pytest.mark.parametrize("options", [{"steps": "many"}, {"steps": "auto", "tolerance": 0}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"`{list(options)[-1]}` must"):
        kgrad.integrated_gradients(summed(turn), [[1.0, 0]], **options)


def test_by_default_only_the_rows_that_need_it_are_refined():
    def steep(x):
        return ops.tanh(150 * ops.subtract(x, np.float32([0.13, 0.52])))

    x = np.float32([[1, 1], [0.14, 0.53], [0.01, 0.02], [3, 0.9]])
    found = kgrad.integrated_gradients(summed(steep), x, batch_size=128)
    close(found.values, steep(x) + 1, atol=0.05)
    assert found.steps[1:3].tolist() == [64, 64] and found.steps[0] > 64


def test_a_turn_beside_a_large_output_in_mixed_precision():
    first = layers.Dense(2, "tanh", dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((2,)), first, layers.Dense(1)])
    model.set_weights([np.diag([100.0, 1]), np.array([-28.0, 0]), np.ones((2, 1)), np.full(1, 100)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = auto(model, [[1, 1]]).values[0]
    is_said = any("not within `tolerance`" in str(each.message) for each in caught)
    assert is_said or np.abs(found - [2, np.tanh(1)]).max() < 0.03
    assert abs(found[0] - 2) < 0.2  # The turn is found, though rounding may blur its size.
