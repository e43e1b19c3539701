"""The cross-Lipschitz penalty of Hein and Andriushchenko (2017)."""

import keras

from kgrad._backend import Tensor
from kgrad._core.tensors import example_size
from kgrad.regularizers._context import Context
from kgrad.regularizers._probed import ProbedRegularizer


@keras.saving.register_keras_serializable(package="kgrad")
class CrossLipschitz(ProbedRegularizer):
    """Pulls the gradients of the K outputs together: `sum_lm |J_l - J_m|^2 / K^2` per example.

    Use it for a classifier whose decisions should withstand small changes of the input.

    That equals `(2 / K) |J - mean_k J_k|^2`, so no pair is ever formed. The paper applies it to
    logits: under a softmax head, pass `logits=True`.

    Args:
        factor: The penalty's weight.
        num_probes: Use an unbiased estimate from this many backward passes, in place of K.
        seed: Seeds the probes.
        **kwargs: As for `GradientRegularizer`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> value = kgrad.CrossLipschitz(1.0)(model, np.ones((4, 2)))
        >>> ops.convert_to_numpy(value).item()
        9.0
    """

    def per_example(self, context: Context) -> Tensor:
        count = example_size([context.outputs])
        if count < 2:
            raise ValueError(
                "`CrossLipschitz` compares outputs, so it needs at least two per example and no "
                "`target`. For one output use `JacobianNorm`. "
                f"Received an output of shape {tuple(context.outputs.shape)}"
            )
        return 2 / count * self._squares(context, centered=True)
