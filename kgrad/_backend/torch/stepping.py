"""Steps on torch, in one process or in each of a process group."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import distributed

from kgrad._backend.interface import Tensor
from kgrad._backend.keras_scopes import Scope, patch_scopes
from kgrad._backend.stepping import Stepping
from kgrad._backend.torch import scopes


class TorchStepping(Stepping):
    def released(self, tensor: Tensor) -> Tensor:
        return tensor if torch.is_grad_enabled() else tensor.detach()

    def first_batch(self, model: keras.Model, epochs: Any) -> Any:
        return next(iter(epochs.data_adapter.get_torch_dataloader()), None)

    def lend(self, value: Tensor) -> Tensor:
        # Code that has switched recording on may want the gradient of the parameter itself.
        return value if torch.is_grad_enabled() else value.detach()

    def reclaim(self, value: Tensor) -> None:
        value.data = value.detach().clone()

    def rehearsing(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()

    def run(
        self,
        model: keras.Model,
        step: Callable[[Any], dict[str, Tensor]],
        arguments: Sequence[Any],
        outside: Sequence[keras.Variable],
    ) -> Any:
        with torch.no_grad():  # Each of kgrad's passes switches recording on for itself.
            return step(*arguments)

    def replicas(self) -> int:
        is_joined = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size() if is_joined else 1

    def sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        joined = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
        distributed.all_reduce(joined)
        parts = joined.split([tensor.numel() for tensor in tensors])
        return [part.view(like.shape).to(like.dtype) for part, like in zip(parts, tensors)]

    def pooling(self, metrics: Sequence[keras.Metric]) -> contextlib.AbstractContextManager[Any]:
        if self.replicas() == 1 or not (variables := [v for m in metrics for v in m.variables]):
            return contextlib.nullcontext()
        return Scope(zip(variables, self.sum_over_replicas([each.value for each in variables])))

    def start_replicas(self, weights: Sequence[keras.Variable]) -> None:
        if self.replicas() == 1:
            return
        if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
            raise NotImplementedError(
                "On torch, a `Trainer` can share the data among processes, but not the weights. "
                "Use `keras.distribution.DataParallel` in place of `ModelParallel`."
            )
        for weight in weights:
            distributed.broadcast(weight.value.detach(), src=0)

    def apply(
        self, optimizer: keras.Optimizer, gradients: list[Tensor], weights: list[keras.Variable]
    ) -> None:
        with torch.no_grad():
            optimizer.apply(gradients, weights)


patch_scopes(scopes.TABLE)
STEPPING = TorchStepping()
