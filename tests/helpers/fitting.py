"""A short `fit`, for the tests of callbacks."""

from tests.helpers.data import normal

FIT_X, FIT_Y = normal(11, 3), normal(11, 2)


def fit(model, *callbacks, data=(FIT_X, FIT_Y), **options):
    if not model.compiled:
        model.compile("sgd", "mse")
    return model.fit(*data, callbacks=list(callbacks), verbose=0, **options).history
