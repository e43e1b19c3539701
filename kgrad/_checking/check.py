"""`check_gradients`."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kgrad._backend import native
from kgrad._checking.comparison import Comparison
from kgrad._checking.report import GradientCheckError, GradientReport
from kgrad._checking.subject import make_subject
from kgrad._core.plain_layers import unfused
from kgrad._core.types import Structure
from kgrad._settings.arguments import require_count, require_number
from kgrad._structure.layer_tree import all_layers


def check_gradients(
    subject: Callable[..., Any],
    inputs: Structure,
    *,
    order: int = 1,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    raise_on_failure: bool = True,
    training: bool = False,
) -> GradientReport:
    """Check the gradient of each input and trainable weight, under a random upstream.

    Nothing changes, except that an unbuilt layer is built.

    Args:
        subject: A function, layer or model, with any kind of custom gradient or none.
        inputs: Its argument, or a list of them if it needs several.
        order: Check derivatives up to this order.
        reference: A function of the same inputs whose gradient the rule is meant to have.
        rtol: The relative tolerance; by default it follows the dtype and the method.
        atol: The absolute tolerance; by default it follows the size of the gradient.
        seed: Seeds the upstream and the test directions.
        raise_on_failure: Whether a wrong gradient raises `GradientCheckError`.
        training: The mode in which a layer is called.

    Returns:
        A `GradientReport`.

    Raises:
        GradientCheckError: If a gradient is wrong, unless `raise_on_failure` is off.
        ValueError: If there is nothing to check, or the output is not finite.

    Examples:
        >>> @kgrad.custom_gradient
        ... def square(x):
        ...     return x * x, lambda upstream: upstream * x
        >>> kgrad.check_gradients(square, [1.0, 2.0], raise_on_failure=False).failures
        ['x']
    """
    order = require_count("order", order)
    rtol = None if rtol is None else require_number("rtol", rtol, minimum=0)
    atol = None if atol is None else require_number("atol", atol, minimum=0)
    # Use another random stream than a user would, since an upstream that equals the input can hide
    # a fault.
    random = np.random.default_rng(seed).spawn(1)[0]
    layers = all_layers(subject) if isinstance(subject, keras.Layer) else []
    findings = []
    with native.full_precision(), native.unchecked(), unfused(layers):
        checked = make_subject(subject, inputs, reference, training)
        for current in range(1, order + 1):
            comparison = Comparison(checked, current, rtol, atol, random)
            findings += comparison.findings()
            if not all(finding.passed for finding in findings):
                break  # The derivative of a wrong gradient says nothing new.
            checked = checked.derivative(comparison.upstreams)
    report = GradientReport(findings)
    if report.inconclusive:
        warnings.warn(
            f"The check of {report.inconclusive} is inconclusive: the output is too flat or rough "
            "there for finite differences. Try other inputs, or pass a `reference`.",
            stacklevel=2,
        )
    if raise_on_failure and not report.passed:
        raise GradientCheckError(report)
    return report
