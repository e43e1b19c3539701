import json

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_gradient, native_weight_gradients, sgd_step
from tests.helpers.data import normal
from tests.helpers.models import Counter, Subclassed, mlp, mlp_derivatives
from tests.helpers.runtime import MODES

X = normal(4, 3)
NAMES = ("value", "gradient", "jacobian", "hessian", "laplacian", "divergence")


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [NAMES, NAMES[:3], ("laplacian", "gradient", "jacobian"), ("divergence",)]
)
def test_every_derivative_in_a_functional_model(names):
    net, inputs = mlp(3, 3), keras.Input((3,))
    columns = {"laplacian": [1, 2]} if "laplacian" in names else None
    model = keras.Model(inputs, kgrad.Derivatives(net, names, columns=columns)(inputs))
    jacobian, hessian = mlp_derivatives(net, X)
    expected = {
        "value": net.predict(X, verbose=0),
        "gradient": jacobian.sum(1),
        "jacobian": jacobian,
        "hessian": hessian,
        "laplacian": hessian[..., 1, 1] + hessian[..., 2, 2],
        "divergence": np.einsum("nii->n", jacobian),
    }
    close(model.predict(X, batch_size=3, verbose=0), {name: expected[name] for name in names})
    assert {name: model.output[name].shape[1:] for name in names} == {
        name: expected[name].shape[1:] for name in names
    }


def test_one_pass_serves_all_and_the_keywords_apply():
    counter, net = Counter(), mlp(3, 4, head="softmax")
    layer = kgrad.Derivatives(keras.Sequential([counter, net]), NAMES[:5], target=2, logits=True)
    layer(X)
    calls = counter.calls
    results = layer(X)
    assert counter.calls == calls + 1
    close(
        [results["gradient"], results["hessian"]], [each[:, 2] for each in mlp_derivatives(net, X)]
    )
    close(
        kgrad.Derivatives(net, "gradient", wrt="hidden", target=0, logits=True)(X)["gradient"],
        np.tile(net.get_weights()[2][:, 0], (4, 1)),
    )


def test_a_softmax_that_no_layer_shows_is_still_recognised():
    net = mlp(3, 4)
    gradient = kgrad.Derivatives(Subclassed(net, ops.softmax), "gradient")(X)["gradient"]
    close(gradient, native_gradient(lambda x: ops.max(ops.softmax(net(x)), axis=1), X))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("general", [False, True])
def test_a_physics_loss_makes_the_right_update(mode, general):
    net, inputs, y = mlp(3, 1), keras.Input((3,)), normal(4, 1)
    found = kgrad.Derivatives(
        Subclassed(net) if general else net, ("value", "gradient", "laplacian"), columns=[1]
    )(inputs)
    model = keras.Model(inputs, found["gradient"][:, :1] * found["value"] - found["laplacian"])

    def loss():
        curvature = native_gradient(lambda x: native_gradient(net, x)[:, 1], X)[:, 1:2]
        return ops.mean(ops.subtract(native_gradient(net, X)[:, :1] * net(X) - curvature, y) ** 2)

    expected = native_weight_gradients(net, loss)
    close(sgd_step(model, X, y, **MODES[mode])[0], expected)


@pytest.mark.parametrize("direct_first", [False, True])
def test_a_network_used_twice_is_still_shared_after_loading(direct_first, tmp_path):
    net, inputs = mlp(3, 3), keras.Input((3,))
    steps = [net, lambda x: kgrad.Derivatives(net)(x)["gradient"]][:: 1 if direct_first else -1]
    model = keras.Model(inputs, steps[1](steps[0](inputs)))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert len(loaded.weights) == 4
    close(sgd_step(loaded, X, X)[0], sgd_step(model, X, X)[0])


def test_bad_input():
    net = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(name="norm")])
    with pytest.raises(ValueError, match="'norm' is a trainable BatchNormalization"):
        kgrad.Derivatives(net)
    net.trainable = False
    layer = kgrad.Derivatives(net)
    close(layer(X, training=True)["gradient"], np.full((4, 3), 1.001**-0.5))
    net.trainable = True
    with pytest.raises(ValueError, match="BatchNormalization"):
        layer(X)
    with pytest.raises(ValueError, match="derivatives=.*curl"):
        kgrad.Derivatives(mlp(), ["curl"])


def test_the_columns_of_a_divergence():
    field = keras.Sequential([keras.Input((3,)), layers.Dense(3, use_bias=False)])
    field.set_weights([np.diag([1.0, -1, 7]) + np.eye(3, k=-2) * 5])
    with pytest.raises(ValueError, match="`columns` must be a dict"):
        kgrad.Derivatives(field, "divergence", columns=[0, 1])
    # In a stored config, a list means what it did when it could be stored.
    stored = kgrad.Derivatives(field, ["divergence", "laplacian"]).get_config() | {"columns": [1]}
    layer = kgrad.Derivatives.from_config(stored)
    layer.model.set_weights(field.get_weights())
    close(layer(X)["divergence"], 7)
    assert list(layer.columns["laplacian"]) == [1]
    for names in (["divergence"], ["divergence", "jacobian"]):
        layer = kgrad.Derivatives(field, names, columns={"divergence": [0, 1]})
        layer = kgrad.Derivatives.from_config(json.loads(json.dumps(layer.get_config())))
        layer.model.set_weights(field.get_weights())
        close(layer(X)["divergence"], 0)
    close(kgrad.ops.divergence(field, X, columns=[2, 1]), 4)
    with pytest.raises(ValueError, match="keys of `columns`"):
        kgrad.Derivatives(field, "divergence", columns={"curl": [0]})
