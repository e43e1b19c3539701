"""A compiled program is reused for as long as it is the model, and no longer."""

import gc
import weakref

import keras
from keras import layers

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Counter, mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND

X = normal(11, 3)


def test_one_compilation_serves_other_data_weights_and_targets():
    counter = Counter()
    model = keras.Sequential([keras.Input((3,)), counter, *mlp().layers])
    queries = [
        lambda x, k: kgrad.gradient(model, x, target=k, batch_size=4),
        lambda x, k: kgrad.hessian(model, x, target=k),
        lambda x, k: kgrad.jvp(model, x, x + k),
        lambda x, k: kgrad.gradient(model, x, wrt="hidden"),
        lambda x, k: kgrad.integrated_gradients(model, x, baseline=k, target=lambda y: y[:, 0]),
    ]
    for query in queries:
        query(X[:8], 0)
    traces = counter.calls
    model.set_weights([2 * weight for weight in model.get_weights()])
    results = [query(normal(23, 3), 1) for query in queries]
    assert counter.calls == traces or BACKEND == "torch"  # torch does not trace.
    close(results[0], mlp_derivatives(model, normal(23, 3))[0][:, 1])


def test_a_changed_model_is_traced_again():
    model = mlp(head="sigmoid")
    kgrad.gradient(model, X)
    model.layers[-1].activation = keras.activations.linear
    close(kgrad.gradient(model, X), mlp_derivatives(model, X)[0].sum(1))
    model.add(layers.Rescaling(3.0))
    close(kgrad.gradient(model, X), 3 * mlp_derivatives(model, X)[0].sum(1))


def test_the_cache_does_not_keep_a_model_alive():
    model = mlp()
    kgrad.gradient(model, X)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
