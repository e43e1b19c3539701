"""Marks for tests in which a warning comes by the way. One that is the point is asserted."""

import pytest


def ignoring(start):
    return pytest.mark.filterwarnings(f"ignore:{start}")


#: A loss on derivatives alone never reaches the last bias, and Keras says so on TensorFlow.
last_bias_untrained = ignoring("Gradients do not exist for variables")
#: Keras says this of a Sequential or a recurrent layer that does use its mask.
mask_not_passed_on = ignoring("Layer .* was passed an input with a mask")
#: Whether differences can resolve a kink or a saturated layer depends on the back end.
maybe_inconclusive = ignoring("The check of .* is inconclusive")
#: JAX says this when a test asks for float64 on purpose, without enabling it.
float64_truncated = ignoring("Explicitly requested dtype")
