"""Derivatives that torch gets wrong or lacks.

Inside kgrad's passes, and on their thread alone, each such op is computed in another way. Each
correction takes the original function and its arguments.
"""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kgrad._backend import forms
from kgrad._backend.interface import Tensor
from kgrad._backend.missing import missing_derivative
from kgrad._backend.patches import Patches, Table
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced
from kgrad._backend.torch.attention import AnyOrder, attend
from kgrad._backend.torch.foreign_rules import followed
from kgrad._backend.torch.identity import Identity, PlainIdentity, attach, limited

_LN2 = math.log(2)
_OWN_FUNCTIONS = (Identity, PlainIdentity, AnyOrder)


class _Thread(threading.local):
    #: Whether the gradients of the running pass may be differentiated in turn.
    is_repeated = False


_thread = _Thread()


def _attention(original: Any, *args: Any, **kwargs: Any) -> Tensor:
    return attend(original, *args, **kwargs, is_repeated=_thread.is_repeated)


def _bincount(original: Any, ids: Tensor, weights: Tensor = None, minlength: int = 0) -> Tensor:
    if weights is None or not weights.requires_grad:
        return original(ids, weights, minlength)
    return torch.zeros_like(original(ids, weights.detach(), minlength)).index_add(0, ids, weights)


def _full(original: Any, size: Any, fill_value: Any, **kwargs: Any) -> Tensor:
    if getattr(fill_value, "requires_grad", False):
        return original(size, 1, **{"dtype": fill_value.dtype, **kwargs}) * fill_value
    return original(size, fill_value, **kwargs)


def _vander(_: Any, x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    count = len(x) if N is None else N
    powers = torch.linalg.vander(x, N=max(count, 2))[:, :count]
    return powers if increasing else powers.flip(1)


def _ldexp(original: Any, input: Tensor, other: Tensor) -> Tensor:
    """torch's gradient takes 2 ** n in integers, which is 0 for a negative n."""
    return original(input, other.to(input.dtype) if input.is_floating_point() else other)


def _standardized(x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centered = wide - wide.mean(axes, keepdim=True)
    return centered * torch.rsqrt((centered * centered).mean(axes, keepdim=True) + epsilon)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    x = x if weight is None else x * weight[(..., *[None] * trailing)]
    return x if bias is None else x + bias[(..., *[None] * trailing)]


def _layer_norm(
    _: Any, x: Tensor, shape: Any, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5
) -> Tensor:
    """From the third order, the fused kernel takes its mean and variance for constants."""
    axes = list(range(-len(shape), 0))
    return _scaled(_standardized(x, axes, eps), weight, bias).to(x.dtype)


def _batch_norm(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The same fault, in torch's own modules. The original keeps their running statistics."""
    result = original(x, *args, **kwargs)
    if not kwargs.get("training", kwargs.get("use_input_stats")):
        return result
    axes = [*([0] if original is functional.batch_norm else []), *range(2, x.ndim)]
    standardized = _standardized(x, axes, kwargs["eps"])
    return _scaled(standardized, kwargs["weight"], kwargs["bias"], x.ndim - 2).to(x.dtype)


def _gelu(original: Any, x: Tensor, approximate: str = "none") -> Tensor:
    """Far from zero, the third derivative of the approximation overflows."""
    if approximate == "none":
        return original(x)
    near = x.clamp(-10, 10)
    inner = math.sqrt(2 / math.pi) * near * (1 + 0.044715 * near * near)
    return 0.5 * x * (1 + torch.tanh(inner))


def _logaddexp(_: Any, input: Tensor, other: Tensor) -> Tensor:
    return torch.logsumexp(torch.stack(torch.broadcast_tensors(input, other)), 0)


def _power(original: Any, x: Any, y: Any) -> Tensor:
    """With a tensor for the exponent, torch is wrong where that is 0, as it becomes in the end."""
    result = original(x, y)
    if not (torch.is_tensor(x) and torch.is_tensor(y) and result.is_floating_point()):
        return result

    def rule(upstreams: list[Tensor], outputs: list[Tensor]) -> list[Tensor | None]:
        of_x = of_y = None
        if x.requires_grad:
            slope = forms.power_slope(functools.partial(_power, torch.pow), x, y.to(result.dtype))
            of_x = (upstreams[0] * slope).sum_to_size(x.shape)
        if y.requires_grad:
            slope = forms.exponent_slope(x.to(result.dtype), outputs[0])
            of_y = (upstreams[0] * slope).sum_to_size(y.shape)
        return [of_x, of_y]

    return attach([x, y], [result], rule)[0] if result.requires_grad else result


def _up_to(order: int, op: str, x: Tensor) -> Tensor:
    """`x`, as the argument of an op that has derivatives up to that order."""
    return limited(x, order, functools.partial(missing_derivative, op, order + 1), [x])


def _ctc_loss(original: Any, log_probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return original(_up_to(1, "`ctc_loss`", log_probs), *args, **kwargs)


def _det(original: Any, x: Tensor) -> Tensor:
    is_singular = not x.is_meta and bool((original(x.detach()) == 0).any())
    return original(_up_to(2, "`det` of a singular matrix", x) if is_singular else x)


def _scatter_reduce(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 4 and args[3] == "prod" and not x.is_meta:
        axis, ids, values, _ = args
        zeros = torch.zeros_like(x).scatter_add(axis, ids, (values == 0).to(x.dtype))
        if bool((zeros > 1).any()):
            args = axis, ids, _up_to(1, "`segment_prod` of several zeros", values), "prod"
    return original(x, *args, **kwargs)


def _apply(original: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
    is_foreign = issubclass(kind, torch.autograd.Function) and kind not in _OWN_FUNCTIONS
    # Up to torch 2.11, `checkpoint` keeps its inputs in a function that has no backward pass.
    is_foreign &= kind.__name__ != "_NoopSaveInputs"
    if is_foreign and _thread.is_repeated and torch.is_grad_enabled():
        return followed(original, kind, *args, **kwargs)
    return original(kind, *args, **kwargs)


def _checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass runs `function` again, and must meet the same ops."""
    return original(corrected(_thread.is_repeated)(function), *args, **kwargs)


#: By its owner and name, each function that is replaced in every pass.
_OF_ANY_ORDER: dict[tuple[Any, str], Callable[..., Any]] = {
    (functional, "scaled_dot_product_attention"): _attention,
    # Forward mode needs the derivative of its gradient, which torch lacks.
    (functional, "hardsigmoid"): lambda _, x, inplace=False: functional.relu6(x + 3) / 6,
    (torch, "bincount"): _bincount,
    (torch, "floor_divide"): lambda _, input, other: torch.div(input, other, rounding_mode="floor"),
    (torch, "full"): _full,
    (torch, "heaviside"): lambda _, input, values: torch.where(input == 0, values, input > 0),
    (torch, "ldexp"): _ldexp,
    (torch, "vander"): _vander,
    (torch.utils.checkpoint, "checkpoint"): _checkpoint,
}
#: These go through a mode, which sees operators too but slows every op. A first derivative alone
#: does without it, and keeps torch's fused kernels.
_OF_HIGHER_ORDERS: dict[Any, Callable[..., Any]] = {
    # Code that has imported this one by name gets past its patch.
    functional.scaled_dot_product_attention: _attention,
    functional.layer_norm: _layer_norm,
    **dict.fromkeys((functional.batch_norm, functional.instance_norm), _batch_norm),
    functional.gelu: _gelu,
    functional.ctc_loss: _ctc_loss,
    **dict.fromkeys((torch.det, torch.linalg.det), _det),
    torch.logaddexp: _logaddexp,
    torch.logaddexp2: lambda _, input, other: _logaddexp(_, input * _LN2, other * _LN2) / _LN2,
    **dict.fromkeys((torch.pow, torch.Tensor.pow, torch.Tensor.__pow__), _power),
    torch.Tensor.scatter_reduce: _scatter_reduce,
    torch.sinc: lambda _, x: forms.sinc(x),
}


def _with_foreign_rules() -> Table:
    base = private("torch.autograd.function", "_SingleLevelFunction", "follow a custom `Function`")
    return {(base, "apply"): _apply}


_patches, _following_rules = Patches(_OF_ANY_ORDER), Patches(_with_foreign_rules)


class _HigherOrders(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if correction := _OF_HIGHER_ORDERS.get(function):
            return correction(function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def corrected(is_repeated: bool) -> Iterator[None]:
    """Apply the corrections. `is_repeated` says that gradients may be differentiated in turn."""
    modes = "torch.overrides", "_get_current_function_mode_stack", "take a higher derivative"
    needs_mode = is_repeated and not any(isinstance(m, _HigherOrders) for m in private(*modes)())
    with (
        replaced(_thread, "is_repeated", is_repeated),
        _patches.applied(),
        _following_rules.applied() if is_repeated else contextlib.nullcontext(),
        _HigherOrders() if needs_mode else contextlib.nullcontext(),
    ):
        yield


def lacking_op(error: Exception) -> str | None:
    """The op for which torch has no derivative, if that is what `error` says."""
    if found := re.search(r"derivative for '?(?:aten::)?(.+?)'? is not implemented", str(error)):
        return f"torch's `{found[1]}`"
    if "modified by an inplace operation" in str(error):
        return "a write into a tensor that autodiff has kept, as in `scatter_update`"
    return None
