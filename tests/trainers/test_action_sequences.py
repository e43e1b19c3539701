"""Whatever was done before, each action gives what plain Python gives."""

import pytest

from tests.helpers.action_sequences import run_sequence


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_of_actions_agrees_with_a_plain_twin(seed):
    run_sequence(seed, length=10)
