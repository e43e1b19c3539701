"""Which cases of a long sweep `.ci/run` has time for."""

import pytest


def case(*values, is_extra, name):
    """An extra case runs only in the GitHub workflow, or with `-m exhaustive`."""
    return pytest.param(*values, marks=[pytest.mark.exhaustive] * is_extra, id=name)
