"""On torch, attention stays fused until a backward pass needs its plain form."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.models import Applied
from tests.helpers.runtime import BACKEND

if BACKEND != "torch":
    pytest.skip("Only torch has a fused kernel for the CPU.", allow_module_level=True)

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_by_name

from tests.helpers.kernels import Results


def step(model, x):
    trainer = kgrad.SharpnessAware(model)
    trainer.compile("sgd", "mse")
    trainer.train_on_batch(x, x)


@pytest.mark.parametrize(
    "ask",
    [
        kgrad.gradient,
        kgrad.ops.gradient,
        lambda net, x: kgrad.ops.value_and_weight_gradient(lambda: ops.sum(net(x)), net),
        lambda net, x: kgrad.weight_gradient_norms(net, x, x, loss="mse"),
        step,
    ],
)
def test_a_first_derivative_makes_no_square_matrix(ask):
    x = keras.Input((256, 4))
    model = keras.Model(x, layers.MultiHeadAttention(2, 4)(x, x))
    with Results() as results:
        ask(model, normal(1, 256, 4))
    assert max(results.sizes) < 256**2


def test_a_mask_makes_no_float64():
    """Apple's GPUs refuse it."""
    mask = ops.ones((1, 1, 2, 2), "bool")
    with Results() as results:
        kgrad.ops.gradient(
            lambda x: ops.dot_product_attention(x, x, x, mask=mask), normal(1, 2, 1, 2)
        )
    assert torch.float64 not in results.dtypes


FORMS = {
    "causal": lambda x: ops.dot_product_attention(x, 2 * x, x * x, is_causal=True),
    "a bias with a gradient": lambda x: ops.dot_product_attention(
        x, x, x, bias=ops.sin(x[:, None, :, 0, :3])
    ),
    "a constant key": lambda x: ops.dot_product_attention(x, ops.stop_gradient(x), x),
    "imported by name": lambda x: imported_by_name(x, x, x, ops.tril(ops.ones((2, 2), "bool"))),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_order_is_that_of_the_plain_kernel(name):
    f, x = FORMS[name], ops.convert_to_tensor(normal(1, 3, 2, 4))

    def native(g):
        return lambda v: torch.autograd.grad(torch.sin(g(v)).sum(), v, create_graph=True)[0]

    def ours(g):
        return lambda v: kgrad.ops.gradient(lambda u: ops.sin(g(u)), v)

    expected, actual = f, f
    for _ in range(3):
        expected, actual = native(expected), ours(actual)
        with sdpa_kernel(SDPBackend.MATH):
            wanted = expected(x.clone().requires_grad_())
        close(actual(x), wanted, 1e-3, 1e-3)
    model = keras.Sequential([keras.Input((3, 2, 4)), Applied(lambda v: f(v)[:, 1, 0])])
    with sdpa_kernel(SDPBackend.MATH):
        wanted = torch.autograd.functional.hessian(lambda v: model(v)[0, 2], x)
    close(np.ravel(kgrad.hessian(model, x, target=2)), wanted.ravel(), 1e-3, 1e-4)


def test_a_layer_may_differentiate_attention_with_torch_s_own_autograd():
    def slope(x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.clone().requires_grad_()
            return torch.autograd.grad(FORMS["causal"](x).sum(), x, create_graph=True)[0]

    x = ops.convert_to_tensor(normal(1, 3, 2, 4)).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (expected,) = torch.autograd.grad(slope(x).sum(), x)
    model = keras.Sequential([keras.Input((3, 2, 4)), layers.Lambda(slope, (3, 2, 4))])
    close(kgrad.gradient(model, x), expected, 1e-3, 1e-4)
