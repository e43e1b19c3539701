"""The Jacobian regularization of Hoffman, Roberts and Yaida (2019)."""

import keras

from kgrad._backend import Tensor
from kgrad.regularizers._context import Context
from kgrad.regularizers._probed import ProbedRegularizer


@keras.saving.register_keras_serializable(package="kgrad")
class JacobianNorm(ProbedRegularizer):
    """Half the squared Frobenius norm of each example's Jacobian.

    Use it to make a model smooth, so that a small change of the input moves its outputs little.

    Args:
        factor: The penalty's weight.
        num_probes: Use an unbiased estimate from this many backward passes, in place of one for
            each output.
        seed: Seeds the probes.
        **kwargs: As for `GradientRegularizer`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> value = kgrad.JacobianNorm(1.0)(model, np.ones((4, 2)))
        >>> ops.convert_to_numpy(value).item()
        9.0
    """

    def per_example(self, context: Context) -> Tensor:
        return 0.5 * self._squares(context, centered=False)
