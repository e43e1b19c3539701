"""On any model, kgrad agrees with native autodiff or raises one of its own errors."""

import collections

import pytest

from tests.helpers.generated_checks import check


@pytest.mark.parametrize("start", [0, 12])
def test_generated_models(start):
    outcomes = sum(map(check, range(start, start + 12)), collections.Counter())
    assert outcomes["refused"] <= 0.1 * outcomes["agreed"], outcomes
