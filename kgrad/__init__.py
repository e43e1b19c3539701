"""Write, check, read and train on gradients in Keras 3."""

from kgrad import callbacks, layers, ops, regularizers, trainers
from kgrad._analysis.cache import clear_cache
from kgrad._attributions.attribution import Attribution
from kgrad._attributions.class_activation import grad_cam
from kgrad._attributions.integrated import integrated_gradients
from kgrad._attributions.sensitivities import sensitivity
from kgrad._attributions.smoothed import smoothgrad
from kgrad._checking.check import check_gradients
from kgrad._checking.report import GradientCheckError, GradientReport
from kgrad._export.exporting import export
from kgrad._queries.derivatives import gradient, hessian, hvp, jacobian, jvp, laplacian
from kgrad._queries.of_loss import loss_gradient
from kgrad._rules.decorator import custom_gradient
from kgrad._solvers.minimizing import minimize
from kgrad._weights.curvatures import curvature
from kgrad._weights.queries import fisher_diagonal, weight_gradient_norms, weight_gradients
from kgrad.callbacks import GradientMonitor, InputGradient, SelfInfluence
from kgrad.layers import (
    Derivatives,
    FixedPoint,
    GradientClip,
    GradientReversal,
    GradientScale,
    LearnedStepQuantizer,
    Linear,
    Overridden,
    StraightThrough,
)
from kgrad.regularizers import (
    Adversarial,
    CrossLipschitz,
    GradientPenalty,
    GradientRegularizer,
    JacobianNorm,
    LossGradient,
    Monotonic,
    Regularized,
)
from kgrad.trainers import ChunkedHead, ModelTrainer, MultiTask, SharpnessAware, Trainer
from kgrad.trainers._jit import jit

__version__ = "0.4.0"

__all__ = [
    "Adversarial",
    "Attribution",
    "ChunkedHead",
    "CrossLipschitz",
    "Derivatives",
    "FixedPoint",
    "GradientCheckError",
    "GradientClip",
    "GradientMonitor",
    "GradientPenalty",
    "GradientRegularizer",
    "GradientReport",
    "GradientReversal",
    "GradientScale",
    "InputGradient",
    "JacobianNorm",
    "LearnedStepQuantizer",
    "Linear",
    "LossGradient",
    "ModelTrainer",
    "Monotonic",
    "MultiTask",
    "Overridden",
    "Regularized",
    "SelfInfluence",
    "SharpnessAware",
    "StraightThrough",
    "Trainer",
    "callbacks",
    "check_gradients",
    "clear_cache",
    "curvature",
    "custom_gradient",
    "export",
    "fisher_diagonal",
    "grad_cam",
    "gradient",
    "hessian",
    "hvp",
    "integrated_gradients",
    "jacobian",
    "jit",
    "jvp",
    "laplacian",
    "layers",
    "loss_gradient",
    "minimize",
    "ops",
    "regularizers",
    "sensitivity",
    "smoothgrad",
    "trainers",
    "weight_gradient_norms",
    "weight_gradients",
]
