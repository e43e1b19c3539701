"""Comparing tensors, structures and a model's state."""

import numpy as np
from keras import ops, tree


def to_numpy(structure):
    return tree.map_structure(lambda x: x if x is None else ops.convert_to_numpy(x), structure)


def _on_host(value):
    return ops.convert_to_numpy(value) if ops.is_tensor(value) else value


def close(actual, expected, rtol=1e-4, atol=1e-5):
    """Equal in structure, shape and value."""
    if isinstance(actual, dict | list | tuple):
        assert len(actual) == len(expected)
        for key in actual if isinstance(actual, dict) else range(len(actual)):
            close(actual[key], expected[key], rtol, atol)
    elif expected is None or actual is None:
        assert actual is expected
    else:
        actual, expected = (
            np.asarray(
                tree.map_structure(_on_host, v) if isinstance(v, list | tuple) else _on_host(v),
                "float64",
            )
            for v in (actual, expected)
        )
        assert expected.shape in (actual.shape, ())
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def state_of(model):
    return [variable.numpy() for variable in model.variables]


def assert_state(model, before):
    assert len(model.variables) == len(before)
    for now, then in zip(state_of(model), before):
        np.testing.assert_array_equal(now, then)
