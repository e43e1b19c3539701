"""A model's derivatives as the outputs of a layer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import keras
from keras import tree

from kgrad._analysis.analysis import warn_of_integers_left_out
from kgrad._analysis.integers import as_tensors
from kgrad._analysis.training import mixer_in_training
from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import call_without_node, serialize_shared
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import tracing
from kgrad._core.protocols import Differentiates, Readable
from kgrad._core.structures import drop_missing
from kgrad._core.types import Config, Structure, TargetLike, Wrt
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._operators.columns import (
    Columns,
    as_along,
    columns_by_derivative,
    numbered,
    require_feature_names,
)
from kgrad._operators.formulas import Options
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.table import OPERATORS, derive
from kgrad._settings.arguments import require_names
from kgrad._settings.configs import deserialize_settings
from kgrad._structure.flatness import warn_if_piecewise_linear
from kgrad._structure.inputs import float_dtype
from kgrad._structure.layer_tree import require_honest_precision, require_layer, row_coupling_layers
from kgrad._structure.tasks import setting_for

_NAMES = [name for name, operator in OPERATORS.items() if operator.direction is None]


@keras.saving.register_keras_serializable(package="kgrad")
class Derivatives(keras.Layer, Readable, Differentiates):
    """Returns a dict of derivatives of `model` from one shared pass. A loss on them trains it.

    Args:
        model: The model or layer to differentiate. Its rows must be independent.
        derivatives: Any of "value", "gradient", "jacobian", "hessian", "laplacian" and
            "divergence", shaped as in `kgrad.ops`.
        target, output, wrt, logits, preprocess: As in `kgrad.gradient`.
        columns: The columns of the Laplacian; or a dict with those of "laplacian" and of
            "divergence", as in `kgrad.ops`.
        partials: Further entries of the dict, by name: the columns along which each is
            differentiated, as in `kgrad.ops.partial_derivative`. With them, `derivatives` may be
            empty.
        feature_names: A name for each entry of an example, for `columns` and `partials` to use.

    Examples:
        >>> energy = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "softplus")])
        >>> positions = keras.Input((3,))
        >>> forces = -kgrad.Derivatives(energy)(positions)["gradient"]
        >>> keras.Model(positions, forces).output_shape
        (None, 3)
    """

    def __init__(
        self,
        model: keras.Layer,
        derivatives: Sequence[str] = ("value", "gradient"),
        *,
        target: TargetLike = None,
        output: str | int | None = None,
        wrt: Wrt = None,
        logits: bool = False,
        preprocess: bool | None = None,
        columns: Columns = None,
        partials: Mapping[str, Sequence[int | str]] | None = None,
        feature_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        selection = Selection.of(target, output, wrt, logits, setting_for(model, preprocess))
        model = require_layer(model)
        require_honest_precision(model)
        # The model's own layers cast; inputs cast here would round the derivatives too.
        super().__init__(**{"dtype": float_dtype(model), "autocast": False, **kwargs})
        self.model = model
        none = partials and isinstance(derivatives, list | tuple) and not derivatives
        self.derivatives = () if none else require_names("derivatives", derivatives, _NAMES)
        self.partials = _checked_partials(partials, require_feature_names(feature_names))
        self.target, self.wrt, self.logits = target, selection.wrt, logits
        self.preprocess = selection.preprocess
        self.output_key = output  # `Layer.output` is taken.
        self.columns = _plain(numbered(columns, require_feature_names(feature_names)))
        columns_by_derivative(self.columns, self.derivatives)
        self.supports_masking = True
        self._refuse_coupled_rows()
        is_higher_order = any(OPERATORS[name].second_order for name in self.derivatives)
        is_higher_order |= any(len(along) > 1 for along in self.partials.values())
        if is_higher_order and not callable(target):
            warn_if_piecewise_linear(model)

    def build(self, input_shape: Structure) -> None:
        if not self.model.built:
            inputs = tree.map_shape_structure(keras.KerasTensor, input_shape)
            call_without_node(self.model, lambda: self.model(inputs))

    @native.untraced
    def call(self, inputs: Structure, training: bool | None = None) -> dict[str, Any]:
        self._refuse_coupled_rows()
        function = ModelFunction.at_tensors(self.model, self._selection(), inputs)
        if training and (mixer := mixer_in_training(function.analysis)):
            raise ValueError(
                f"{mixer} mixes the rows of a batch in training, so derivatives per example would "
                "be wrong. Keep the rows apart, as LayerNormalization does."
            )
        x = as_tensors(function.model, inputs)
        if self.wrt is None:
            warn_of_integers_left_out(function.analysis, f"Layer '{self.name}'")
        options = Options(
            None, columns_by_derivative(self.columns, self.derivatives), self.partials
        )
        sums = any(OPERATORS[name].sums for name in self.derivatives)
        with tracing(orders=1):
            subject = FunctionAtPoint.of_model(function, x, training=bool(training), sums=sums)
            results = derive(subject, {"value", *self.derivatives}, options)
        likes = {"point": subject.x, "output": results["value"]}
        for name in [name for name in results if name != "value"]:
            results[name] = tree.map_structure(_finish_first, results[name])
            like = likes.get((OPERATORS[name].shaped_like or "") if name in OPERATORS else "output")
            for leaf, model in zip(tree.flatten(results[name]), tree.flatten(like)):
                if leaf is not None and model is not None:
                    with_mask(leaf, get_mask(model))
        return drop_missing({name: results[name] for name in (*self.derivatives, *self.partials)})

    def compute_mask(self, inputs: Structure, previous_mask: Tensor) -> None:
        return None  # `call` sets them: each result has the mask of what it is shaped like.

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "model": serialize_shared(self.model),
            "derivatives": list(self.derivatives),
            **self._selection().get_config(),
            "columns": _plain(self.columns, list),
            **({"partials": _plain(self.partials, list)} if self.partials else {}),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        names, columns = config["derivatives"], config.get("columns")
        if isinstance(columns, list) and "divergence" in names:
            # Up to 0.3.0 such a list was stored, and applied to the Laplacian alone.
            config = {**config, "columns": {"laplacian": columns} if "laplacian" in names else None}
        return cls(**deserialize_settings(config, "model", "target"))

    def _keeps_rows(self) -> bool:
        return not callable(self.target)

    def _selection(self) -> Selection:
        return Selection.of(self.target, self.output_key, self.wrt, self.logits, self.preprocess)

    def _refuse_coupled_rows(self) -> None:
        if coupling := row_coupling_layers(self.model):
            raise ValueError(
                f"Layer '{coupling[0].name}' is a trainable BatchNormalization, which mixes the "
                "rows of a batch in training, so derivatives per example would be wrong. Use "
                "LayerNormalization, or freeze it with `trainable=False`."
            )


def _checked_partials(
    partials: Mapping[str, Sequence[int | str]] | None, names: list[str] | None
) -> dict[str, tuple[int, ...]]:
    if partials is not None and not (
        isinstance(partials, Mapping)
        and all(isinstance(key, str) and key not in OPERATORS for key in partials)
    ):
        raise ValueError(
            "`partials` must be a dict from names to columns, such as {'u_xx': (1, 1)}, and its "
            f"names none of {list(OPERATORS)}. Received: partials={partials!r}"
        )
    return {key: as_along(along, names) for key, along in (partials or {}).items()}


def _finish_first(leaf: Tensor) -> Structure:
    return None if leaf is None else native.finish_first(leaf)


def _plain(columns: Columns, kind: Callable[[Iterable[int]], Sequence[int]] = tuple) -> Columns:
    if isinstance(columns, Mapping):
        return {
            name: None if each is None else kind(map(int, each)) for name, each in columns.items()
        }
    return None if columns is None else kind(map(int, columns))
