"""A query never disturbs another thread's training."""

import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, mlp
from tests.helpers.runtime import BACKEND

X = normal(64, 3)


def train(extra, beside=None):
    """The kernel after training while `beside(model)` is repeated, and the errors of that."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), extra(), layers.Dense(1)])
    model.compile("sgd", "mse")
    stop, errors = threading.Event(), []

    def repeat():
        while beside and not stop.is_set():
            try:
                beside(model)
            except Exception as error:
                errors.append(repr(error))
                stop.wait(0.01)

    beside and beside(model)
    (thread := threading.Thread(target=repeat)).start()
    try:
        model.fit(X, X[:, :1], epochs=5, batch_size=4, shuffle=False, verbose=0)
    finally:
        stop.set()
        thread.join()
    return model.get_weights()[0], errors


def test_queries_of_other_models_leave_the_dropout_masks_alone():
    stock, noise = mlp(), layers.Dropout(0.5)
    sampling = Subclassed(mlp(), lambda y: noise(y, training=True))
    sampling.noise = noise
    kernel, errors = train(
        lambda: layers.Dropout(0.3), lambda _: [kgrad.gradient(e, X) for e in (stock, sampling)]
    )
    close(kernel, train(lambda: layers.Dropout(0.3))[0], rtol=0, atol=0)
    assert not errors


def test_a_query_of_the_model_in_training_works_or_says_why_not():
    def extra():
        return layers.ActivityRegularization(l2=0.1)

    kernel, errors = train(extra, lambda model: kgrad.gradient(model, X))
    close(kernel, train(extra)[0], rtol=0, atol=0)
    assert [each for each in errors if "while `fit` is training" not in each] == []
    assert not errors or BACKEND != "tensorflow"


def test_a_query_leaves_the_losses_of_the_last_call():
    model = keras.Sequential([keras.Input((3,)), layers.ActivityRegularization(l1=1.0)])
    model(np.ones((1, 3)))
    kgrad.gradient(model, X)
    close(model.losses, [3])


@pytest.mark.skipif(BACKEND != "torch", reason="The others have no generator of their own")
def test_a_private_generator_draws_what_torch_would_have():
    import torch

    from kgrad._backend import native

    def draw():
        x = torch.ones(5, 40)
        made = torch.randn(3), torch.rand_like(x), torch.randint(9, (4,)), torch.randperm(6)
        return [*made, torch.nn.functional.dropout(x), torch.bernoulli(x / 2), x.normal_()]

    before = torch.get_rng_state()
    with native.freeze_randomness()():
        private = draw()
        assert torch.equal(torch.get_rng_state(), before)
    close(private, draw(), rtol=0, atol=0)


def test_one_threads_pass_does_not_hold_up_anothers():
    found = []

    def waiting(x):
        other = threading.Thread(target=lambda: found.append(kgrad.ops.gradient(ops.square, 3.0)))
        other.start()
        other.join(20)
        assert found
        return x * 2

    close([kgrad.ops.gradient(waiting, 1.0), found[0]], [2, 6])
