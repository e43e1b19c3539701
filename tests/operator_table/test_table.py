"""A seeded slice of the table, every case that was ever wrong, and a pin for each fault."""

import itertools

import pytest

from tests.helpers.autodiff import native_gradient
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND
from tests.operator_table.checking import ORDERS, Check
from tests.operator_table.faults import FAULTS
from tests.operator_table.page import PAGE, faults_section
from tests.operator_table.serving import FORMATS, check_file
from tests.operator_table.subject import MODES
from tests.operator_table.table import CASES, missing_names

# The oracle switches to float64 and back, on which Keras remarks.
pytestmark = ignoring("`jax.config.jax_explicit_x64_dtypes` is")
OURS = [fault for fault in FAULTS if fault.backend == BACKEND]
PINNED = [fault for fault in OURS if fault.is_steady]
EVER_WRONG = [(label, fault) for fault in OURS for label in fault.labels]
# Each case draws its own number, so a new case does not reshuffle the slice.
SLICE = sorted(
    CASES.keys() - dict(EVER_WRONG).keys(), key=lambda label: CASES[label].random("slice").random()
)[:6]


def mode_of(fault):
    return fault.mode if BACKEND == "tensorflow" else MODES[0]


def test_the_table_has_every_name_of_keras():
    assert missing_names() == []


def test_the_docs_list_every_fault():
    assert faults_section() in PAGE.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("label", SLICE)
def test_a_slice(label):
    found = Check(CASES[label]).run(MODES[SLICE.index(label) % len(MODES)])
    assert found["orders"][0] == "right" and set(found["orders"]) <= {"right", "unclear"}, found


@pytest.mark.slow
@pytest.mark.parametrize(("label", "fault"), EVER_WRONG, ids=[label for label, _ in EVER_WRONG])
def test_a_fault_is_corrected_or_refused(label, fault):
    highest = ORDERS if fault.needs_third else fault.order
    found = Check(CASES[label]).run(mode_of(fault), highest)
    given = (fault.refused_from or highest + 1) - 1
    assert found["orders"][given:] == ["refused"] * (highest - given), found
    assert set(found["orders"][:given]) <= {"right", "unclear"}, found
    assert not given or found["orders"][0] == "right", found


@pytest.mark.slow
@pytest.mark.parametrize("fault", PINNED, ids=lambda fault: fault.labels[0])
def test_the_framework_still_has_the_fault(fault):
    """When this fails, the correction can go."""
    found = Check(CASES[fault.labels[0]], native_gradient).run(mode_of(fault), fault.order)
    assert found["orders"][-1] in ("wrong", "NaN", "error"), found


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only its XLA drops assertions")
def test_under_xla_a_refusal_is_nan_at_each_order():
    assert Check(CASES["ops.pinv(the identity)"]).run("xla", 2)["orders"] == ["NaN", "NaN"]


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="The files are written from TensorFlow")
@pytest.mark.parametrize(
    ("label", "kind"),
    [
        *itertools.product(["ops.softplus"], FORMATS),
        *itertools.product(["ops.arctan2", "ops.scatter", "ops.roll(axis=1)"], ["onnx"]),
    ],
)
def test_a_lowering(label, kind):
    found = check_file(CASES[label], kind)
    assert found["orders"] == ["right", "right"], found
