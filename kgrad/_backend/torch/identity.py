"""An identity that carries a rule, and one that refuses a derivative."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from kgrad._backend.interface import FlatRule, Tensor


class Identity(torch.autograd.Function):
    """Returns the tensors that follow the first `count`, with `rule` as their backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: FlatRule, count: int, kept_from: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[count:])

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        context.rule = inputs[0]
        context.save_for_backward(*output[inputs[2] :])

    @staticmethod
    def backward(context: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.rule(list(upstreams), list(context.saved_tensors))
        return None, None, None, *gradients, *[None] * len(upstreams)


# torch looks the signature up in each call, which is slow unless it is stored.
vars(Identity.forward)["__signature__"] = inspect.signature(Identity.forward)


class PlainIdentity(torch.autograd.Function):
    """The same in torch's older form, which is called faster but cannot serve `torch.func`."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = Identity.forward(*inputs)
        Identity.setup_context(context, inputs, output)
        return output

    backward = staticmethod(Identity.backward)


def attach(
    primals: list[Tensor], outputs: list[Tensor], rule: FlatRule, kept_from: int = 0
) -> list[Tensor]:
    detached = [output.detach() for output in outputs]
    kind = Identity if torch._C._are_functorch_transforms_active() else PlainIdentity
    return list(kind.apply(rule, len(primals), kept_from, *primals, *detached))


def limited(
    tensor: Tensor, orders: int, error: Callable[[], Exception], sources: list[Tensor]
) -> Tensor:
    """`tensor`, which can be differentiated that many more times in itself or the `sources`."""

    def rule(upstreams: list[Tensor], _: list[Tensor]) -> list[Tensor | None]:
        if not orders:
            raise error()
        return [limited(upstreams[0], orders - 1, error, sources), *[None] * len(sources)]

    return attach([tensor, *sources], [tensor], rule)[0]
