"""A rule covers its arguments. A differentiated tensor that comes another way is refused."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled, native_gradient
from tests.helpers.data import normal

X = normal(2, 3)


def times(factor, v):
    return v * factor, lambda upstream: upstream * factor


class Holder:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, v):
        return times(self.factor, v)


def by_list(factor):
    held = [{"factor": factor}]
    return lambda v: times(held[0]["factor"], v)


WAYS = {
    "closure": lambda factor: lambda v: times(factor, v),
    "partial": lambda factor: functools.partial(times, factor),
    "method": lambda factor: Holder(factor).apply,
    "container": by_list,
}


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("gradient", [kgrad.ops.gradient, native_gradient])
@pytest.mark.parametrize("way", WAYS)
def test_a_differentiated_tensor_is_refused_and_a_constant_is_not(way, gradient, wrap):
    def scaled(factor):
        return wrap(lambda x: gradient(lambda x: kgrad.custom_gradient(WAYS[way](factor(x)))(x), x))

    with pytest.raises(NotImplementedError, match="Pass it by position"):
        scaled(ops.sin)(ops.convert_to_tensor(X))
    close(scaled(lambda x: ops.stop_gradient(ops.sin(x)))(ops.convert_to_tensor(X)), np.sin(X))


def test_values_need_no_derivative():
    def square(x):
        return kgrad.custom_gradient(lambda v: times(x, v))(x)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(square, (3,))])
    close(model.predict(X, verbose=0), X * X)
