"""The primitives on torch."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import torch

from kgrad._backend.interface import (
    Backend,
    Flat,
    FlatFunction,
    FlatRule,
    Function,
    HostFunction,
    Program,
    Pullback,
    ScanStep,
    Tensor,
    Tensors,
    Tier,
    WeightsInUseError,
    only_wanted,
)
from kgrad._backend.keras_scopes import Scope, stored_value
from kgrad._backend.shared_setting import replaced, shared
from kgrad._backend.torch import corrections, dataflow, identity, randomness
from kgrad._backend.torch.screening import screening

_thread = threading.local()


class TorchBackend(Backend):
    compiles = False
    random_state = staticmethod(randomness.state)
    lacking_op = staticmethod(corrections.lacking_op)

    def vjp(
        self, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable] = ()
    ) -> tuple[list[Tensor], Pullback, Any]:
        # The gradients are recorded, and so can be differentiated, only if recording is on now.
        corrected = corrections.corrected(is_repeated=torch.is_grad_enabled())
        if torch._C._are_functorch_transforms_active() and not getattr(_thread, "maps_range", 0):
            with corrected:
                return _functional_vjp(fn, primals, variables)
        with corrected, torch.enable_grad():  # `evaluate` switches gradients off.
            copies = [
                primal.view_as(primal) if primal.requires_grad else primal.detach().requires_grad_()
                for primal in primals
            ]
            values = [variable.value for variable in variables]
            # A frozen weight is not recorded, so a copy that is recorded takes its place.
            frozen = [at for at, value in enumerate(values) if not value.requires_grad]
            for at in frozen:
                values[at] = values[at].detach().requires_grad_()
            sources, scope = copies + values, Scope(zip(variables, values)) if frozen else None
            with scope or contextlib.nullcontext():
                outputs, aux = fn(copies)
            if scope:
                scope.replay()

        def pullback(upstreams: list[Tensor], wanted: Sequence[bool] | None) -> list[Tensor | None]:
            is_last, _thread.is_last = getattr(_thread, "is_last", False), False
            live = [
                i for i, up in enumerate(upstreams) if up is not None and outputs[i].requires_grad
            ]
            if not live:
                return [None] * len(sources)
            pull = functools.partial(
                torch.autograd.grad,
                [outputs[index] for index in live],
                grad_outputs=[upstreams[index] for index in live],
                retain_graph=torch.is_grad_enabled() or not is_last,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            return only_wanted(pull, sources, wanted)

        return outputs, pullback, aux

    def attach(
        self, primals: list[Tensor], outputs: list[Tensor], rule: FlatRule, kept_from: int = 0
    ) -> list[Tensor]:
        def corrected_rule(upstreams: list[Tensor], attached: list[Tensor]) -> list[Tensor | None]:
            if not torch.is_grad_enabled():  # Nothing differentiates the rule.
                return rule(upstreams, attached)
            with corrections.corrected(is_repeated=True):
                return rule(upstreams, attached)

        return identity.attach(primals, outputs, corrected_rule, kept_from)

    def map_range(self, fn: Callable[[Tensor], Tensor], count: int, chunk: int) -> Tensor:
        indices = keras.ops.arange(count, dtype="int32")
        if count > 1:
            try:
                # A VJP in here takes the usual route, which tells a missing path from a zero.
                with replaced(
                    _thread, "maps_range", not torch._C._are_functorch_transforms_active()
                ):
                    return torch.vmap(fn, chunk_size=chunk if count > chunk else None)(indices)
            except RuntimeError:
                pass  # An error that is not about vectorising comes again below.
        return torch.stack([fn(index) for index in indices])

    def map_rows(self, fn: Flat, tensors: list[Tensor]) -> list[Tensor]:
        with replaced(_thread, "maps_range", False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(fn)([tensor[:, None] for tensor in tensors])

    def scan(self, step: ScanStep, carry: Tensors, stacked: Tensors) -> tuple[Tensors, Tensors]:
        count, results = len(next(iter(stacked.values()))), Tensors()
        for at in range(count):
            carry, found = step(carry, {name: each[at] for name, each in stacked.items()})
            # A list of small results would pin the heap between the steps' large tensors.
            results = results or {name: x.new_empty(count, *x.shape) for name, x in found.items()}
            for name, each in found.items():
                results[name][at] = each
        return carry, results

    def less_one_hot(self, matrix: Tensor, columns: Tensor) -> Tensor:
        return matrix.scatter_add_(1, columns.long(), matrix.new_full(columns.shape, -1))

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        if total.dtype != left.dtype or torch._C._are_functorch_transforms_active():
            return super().add_product(total, left, right)
        return total.addmm_(left, right)

    def program(self, tier: Tier, keeps_effects: bool = False) -> Program:
        if tier is Tier.EAGER or keeps_effects:
            return super().program(tier, keeps_effects)

        def run(fn: Callable[[list[Tensor]], Any], _: Any, arrays: list[Any]) -> Any:
            with torch.no_grad(), Scope():
                gc.collect(1)  # `keras.tree` leaves cycles, which would keep earlier batches alive.
                convert = keras.ops.convert_to_tensor
                return fn([a if torch.is_tensor(a) else convert(a, a.dtype.name) for a in arrays])

        return run

    def watch_batches(
        self, model: keras.Model, arguments: tuple[Any, ...]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        return list(arguments[0]), arguments

    def last_pull(self) -> contextlib.AbstractContextManager[Any]:
        return replaced(_thread, "is_last", not torch._C._are_functorch_transforms_active())

    def not_recording(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def may_be_differentiated(self, tensor: Tensor) -> bool:
        return torch.is_grad_enabled() and self.is_recorded(tensor)

    def is_recorded(self, tensor: Tensor) -> bool:
        # Inside `torch.func`, a tensor does not show what the levels around it record.
        return tensor.requires_grad or torch._C._are_functorch_transforms_active()

    def read(self, variable: keras.Variable, is_constant: bool = False) -> Tensor:
        # A forward pass may assign its state in place.
        return variable.value if variable.trainable or is_constant else variable.value.clone()

    def screening(self) -> contextlib.AbstractContextManager[Any]:
        return screening()()

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return shared("tf32", _without_tf32)

    def call_host(
        self, fn: HostFunction, tensors: list[Tensor], like: list[tuple[Sequence[Any], str]]
    ) -> list[Tensor]:
        if any(tensor.is_meta for tensor in tensors):  # Keras is working out shapes.
            return [keras.ops.zeros(tuple(shape), dtype) for shape, dtype in like]
        with self.excusing_host_reads():
            arrays = [self.to_numpy(tensor).copy() for tensor in tensors]
        results = fn(arrays, [tuple(shape) for shape, _ in like])
        return [
            keras.ops.convert_to_tensor(array, dtype) for array, (_, dtype) in zip(results, like)
        ]

    def excusing_host_reads(self) -> contextlib.AbstractContextManager[Any]:
        return dataflow.excused()

    def host_sources(self, fn: Flat, tensors: list[Tensor], past_stops: bool) -> set[int] | None:
        return dataflow.nudged_host_sources(fn, tensors, past_stops)

    def host_reads(self) -> contextlib.AbstractContextManager[list[Any]]:
        return dataflow.HostReads()

    def freeze_randomness(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        # Keras's `Dropout` without a seed draws from torch's generator, not from its own state.
        return randomness.freeze()

    @contextlib.contextmanager
    def reading(self, variables: Sequence[keras.Variable]) -> Iterator[None]:
        # An optimizer writes into the very tensors that a backward pass has saved.
        values = [stored_value(variable) for variable in variables if variable.trainable]
        versions = [(value, value._version) for value in values if value is not None]
        try:
            with randomness.apart_from_fit():
                yield
        finally:
            if any(value._version != version for value, version in versions):
                raise WeightsInUseError

    def values_of(self, tensor: Tensor) -> np.ndarray | None:
        with contextlib.suppress(NotImplementedError, RuntimeError), self.excusing_host_reads():
            return self.to_numpy(tensor)  # It fails inside `vmap`, and on the meta device.
        return None

    def holds_anywhere(self, flag: Tensor) -> bool:
        with self.excusing_host_reads():  # The flag only decides a test, and reaches no result.
            return bool(torch.func.debug_unwrap(flag).any())

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, torch.Tensor) and tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        return keras.ops.convert_to_numpy(tensor)

    def untraced(self, function: Function) -> Function:
        # `torch.compile` cannot differentiate twice.
        return cast(Function, functools.wraps(function)(torch.compiler.disable(function)))


def _functional_vjp(
    fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable]
) -> tuple[list[Tensor], Pullback, Any]:
    """The VJP by `torch.func`, which alone works inside `vmap`.

    A source with no path gets zeros, unless none of them has one.
    """
    auxes, has_path = [], []

    def pure(sources: list[Tensor]) -> list[Tensor]:
        values = zip(variables, sources[len(primals) :])
        with Scope(values):
            outputs, aux = fn(sources[: len(primals)])
        auxes.append(aux)
        has_path.append(any(output.requires_grad for output in outputs))
        return outputs

    outputs, pull = torch.func.vjp(pure, [*primals, *(variable.value for variable in variables)])

    def pullback(upstreams: list[Tensor], wanted: Sequence[bool] | None) -> list[Tensor | None]:
        filled = [torch.zeros_like(y) if up is None else up for up, y in zip(upstreams, outputs)]
        return pull(filled)[0] if has_path[0] else [None] * (len(primals) + len(variables))

    return outputs, pullback, auxes[0]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        cudnn = torch.backends.cudnn
        for kind in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            kind.fp32_precision = "ieee"
        yield


BACKEND = TorchBackend()
