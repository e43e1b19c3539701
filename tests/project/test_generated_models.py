"""On any model, kgrad agrees with native autodiff or raises one of its own errors."""

import collections

import pytest

from tests.helpers.generated_checks import check
from tests.helpers.generated_traps import check_trap


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 12])
def test_generated_models(start):
    outcomes = sum(map(check, range(start, start + 12)), collections.Counter())
    assert outcomes["refused"] <= 0.1 * outcomes["agreed"], outcomes


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 8])
def test_generated_traps_before_and_after_training(start):
    outcomes = sum(map(check_trap, range(start, start + 8)), collections.Counter())
    assert outcomes["agreed"] + outcomes["refused"] == 16 and outcomes["agreed"] >= 8, outcomes


@pytest.mark.parametrize("seed", [483, 643])
def test_traps_that_expect_inputs_far_from_invented_rows(seed):
    assert check_trap(seed) == {"refused": 2}
