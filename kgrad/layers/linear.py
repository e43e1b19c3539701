"""`Dense` with its backward pass written out."""

from typing import Any

import keras
from keras import activations, constraints, initializers, ops, regularizers

from kgrad._backend import NAME, Tensor, native
from kgrad._core.protocols import Affine
from kgrad._core.taps import is_replaced, untapped
from kgrad._core.tensors import dtype_of
from kgrad._core.types import Config, Rule, Shape
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.arguments import require_count
from kgrad._structure.stock import is_stock_function
from kgrad.layers._low_rank import LowRankAdaptable


@keras.saving.register_keras_serializable(package="kgrad")
class Linear(LowRankAdaptable, Affine):
    """`activation(inputs @ kernel + bias)`, on the last axis of inputs of any rank.

    It takes the arguments of `keras.layers.Dense`, has the same weights, and trains to the same
    values.

    Args:
        units: The size of the output's last axis.
        activation: Applied to the result; none by default.
        use_bias: Whether there is a bias.
        kernel_initializer, bias_initializer: The weights' first values.
        kernel_regularizer, bias_regularizer, activity_regularizer: Added to the loss.
        kernel_constraint, bias_constraint: Applied after each update.
        lora_rank, lora_alpha: If given, `enable_lora` is called with them once the layer is built.
        quantization_config: Only `None`. A quantised kernel has no gradient to write out.

    Examples:
        >>> kgrad.Linear(3)(np.ones((2, 5, 4))).shape == (2, 5, 3)
        True
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        quantization_config: None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        if quantization_config is not None or self.quantization_mode is not None:
            self.quantize()
        self.lora_rank, self.lora_alpha, self.lora_enabled = lora_rank, lora_alpha, False
        self.units = require_count("units", units)
        self.activation = activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self._kernel = self.add_weight(
            name="kernel",
            shape=(input_shape[-1], self.units),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(self.units,),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})
        self.built = True
        if self.lora_rank:
            self.enable_lora(self.lora_rank, self.lora_alpha)

    @property
    def kernel(self) -> Tensor:
        """The weight; under LoRA, with the low-rank update added."""
        if not self.lora_enabled:
            return self._kernel
        update = self._lora_scale * ops.matmul(self.lora_kernel_a, self.lora_kernel_b)
        return ops.cast(ops.add(self._kernel, update), self.compute_dtype)

    @kernel.setter
    def kernel(self, variable: keras.Variable) -> None:
        self._kernel = variable

    def call(self, inputs: Tensor) -> Tensor:
        inputs = ops.convert_to_tensor(inputs, self.compute_dtype, sparse=False)
        # The rule covers only the affine part; autodiff handles whatever the activation is.
        return self.activation(self.affine(inputs))

    @custom_gradient
    def affine(self, inputs: Tensor) -> tuple[Tensor, Rule]:
        outputs = _product(inputs, _read(self.kernel))
        if self.use_bias:
            bias = _read(self.bias)
            outputs = outputs + bias if _are_float32(outputs, bias) else ops.add(outputs, bias)
        is_input_needed = native.is_recorded(inputs)

        def grad(upstream: Tensor) -> tuple[Tensor | None, dict[str, Tensor]]:
            # Each input reaches the outputs through its row of the kernel.
            input_grad = None
            if is_input_needed:
                input_grad = _product(upstream, _transposed(_read(self.kernel)))

            # A weight serves every example and position, so its gradient sums over all of them.
            input_rows, upstream_rows = _as_rows(inputs), _as_rows(upstream)
            weight_grads = {"kernel": _product(_transposed(input_rows), upstream_rows)}
            if self.lora_enabled:
                weight_grads |= self._lora_gradients(weight_grads["kernel"])
            if self.use_bias:
                weight_grads["bias"] = ops.sum(upstream_rows, axis=0)
            return input_grad, weight_grads

        return outputs, grad

    def _keeps_rows(self) -> bool:
        """Spares kgrad a probe of this class. It has no effect in a subclass."""
        return is_stock_function(untapped(self.activation)) and not is_replaced(self, "affine")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "units": self.units,
            "activation": activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": initializers.serialize(self.kernel_initializer),
            "bias_initializer": initializers.serialize(self.bias_initializer),
            "kernel_regularizer": regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": constraints.serialize(self.kernel_constraint),
            "bias_constraint": constraints.serialize(self.bias_constraint),
            **(
                {"lora_rank": self.lora_rank, "lora_alpha": self.lora_alpha}
                if self.lora_rank
                else {}
            ),
        }


def _product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right if _are_float32(left, right) else ops.matmul(left, right)


def _are_float32(left: Tensor, right: Tensor) -> bool:
    """An operator then gives what Keras's op does, without its slow settling of dtypes."""
    return left.dtype == right.dtype and dtype_of(left) == "float32"


def _read(weight: Tensor) -> Tensor:
    return weight.value if isinstance(weight, keras.Variable) else weight


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if len(tensor.shape) == 2 else ops.reshape(tensor, (-1, tensor.shape[-1]))


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T if NAME == "torch" else ops.transpose(matrix)  # There each op's Python counts.
