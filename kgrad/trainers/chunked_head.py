"""Train a model with a large vocabulary without holding its logits."""

from typing import Any

import keras
from keras import activations, ops, tree

from kgrad._analysis.dry_runs import ensure_built
from kgrad._analysis.final_layer import final_layer
from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import compiled_loss
from kgrad._core.masks import with_mask
from kgrad._core.structures import describe, map_present
from kgrad._core.taps import untapped
from kgrad._core.tensors import is_float, shapes_agree
from kgrad._core.types import Rule, Structure
from kgrad._operators.cross_entropy import Projection, checked_labels, sweep
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.arguments import optional_count
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.linear_heads import is_linear_head
from kgrad._structure.stock import is_stock_function, stock_name
from kgrad.ops import gradient
from kgrad.trainers._projection import project
from kgrad.trainers.model_trainer import ModelTrainer

_ACCURACIES = ("accuracy", "acc", "sparse_categorical_accuracy", "SparseCategoricalAccuracy")


@keras.saving.register_keras_serializable(package="kgrad")
class ChunkedHead(ModelTrainer):
    """Trains `model` as its own `fit` would, but never holds the logits of a whole batch.

    In a language model those are the largest tensor of a step. Compile the wrapper with a sparse
    categorical cross-entropy, and at most with accuracy as a metric. Anything that needs all the
    logits is refused. `model` itself stays as it is, to predict, generate and save.

    Args:
        model: A model whose one output comes from a `Dense`, a `kgrad.Linear`, a
            `ReversibleEmbedding` in reverse, or keras-hub's `MaskedLMHead`.
        chunk_size: The most positions whose logits exist at once. It changes only speed and memory.
        **kwargs: As for `ModelTrainer`.

    Examples:
        >>> head = keras.layers.Dense(1000, kernel_initializer="zeros")
        >>> model = kgrad.ChunkedHead(keras.Sequential([keras.layers.Embedding(1000, 8), head]))
        >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> tokens = np.arange(40).reshape(4, 10)
        >>> round(model.fit(tokens, tokens + 1, verbose=0).history["loss"][0], 3)  # log(1000)
        6.908
    """

    def __init__(self, model: keras.Model, *, chunk_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.chunk_size = optional_count("chunk_size", chunk_size)
        if self.regularizers:
            raise ValueError(
                "A penalty differentiates all the logits, which `ChunkedHead` never holds. Wrap "
                f"the model without `Regularized`. Received: model={model.name!r}"
            )

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.compile`. It refuses a loss or a metric that needs all the logits."""
        _settings_of(loss)
        for metric in tree.flatten([metrics, weighted_metrics]):
            name = metric if isinstance(metric, str | None) else _name_of(metric)
            if name not in (None, *_ACCURACIES):
                raise ValueError(
                    f"The metric {getattr(metric, 'name', name)!r} needs logits, which "
                    "`ChunkedHead` never holds. Keep only sparse categorical accuracy. The "
                    "perplexity is the exponential of the loss."
                )
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs)
        self._has_metrics = any(tree.flatten([metrics, weighted_metrics]))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config), auto_scale_loss=False)

    def training_step(self, data: Structure) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        loss, scores = self.update(lambda: self._loss_of(x, y, sample_weight, True), has_aux=True)
        return {"loss": loss, **self._metrics_of(x, sample_weight, *scores)}

    def evaluation_step(self, data: Structure) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        loss, scores = self._loss_of(x, y, sample_weight, False)
        return {"loss": loss, **self._metrics_of(x, sample_weight, *scores)}

    @property
    def _measures_by_step(self) -> bool:
        return True

    @native.untraced
    def _loss_of(
        self, x: Structure, y: Tensor, sample_weight: Tensor | None, training: bool
    ) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
        """The loss, with which predictions are right and the mask."""
        ensure_built(self._net, lambda: self._net(map_present(lambda leaf: leaf[:1], x)))
        settings, layer = _settings_of(self.loss), self._head_for(x)
        head, mask = project(lambda: self(x, training=training), layer)
        labels = _labels_for(head, y)
        ignored = settings.get("ignore_class")
        is_ignored = ops.zeros_like(labels, "bool") if ignored is None else labels == ignored

        # Keras reduces a problem of two classes in the same way, and so shows each loss's weight.
        right = int(ignored == 0)
        stand_ins = ops.where(is_ignored, ignored or 0, right)
        certain = ops.one_hot(ops.full_like(stand_ins, right), 2, dtype="float32")
        weights = _loss_weights(
            compiled_loss(self), stand_ins, certain, mask, sample_weight, settings
        )
        no_loss = with_mask(1e4 * certain if settings["from_logits"] else certain, mask)
        added = self.compute_loss(x, stand_ins, no_loss, sample_weight, training=training)

        counted = ops.where(weights == 0, ops.zeros_like(labels), labels)
        counted, is_valid = checked_labels(counted, head.kernel.shape[1])
        trains = training and bool(layer.trainable_weights)
        has_bias = head.bias is not None
        wanted = training and native.is_recorded(head.inputs), trains, trains and has_bias
        # A label that a compiled step cannot refuse makes the loss NaN, but spoils no weight.
        weights = ops.where(is_valid, weights, 0)
        total, predictions = self._weighted_sum(head, counted, weights, wanted)
        total = total + ops.where(ops.all(is_valid), 0.0, float("nan"))
        hits = None if predictions is None else predictions == ops.cast(labels, predictions.dtype)
        return ops.cast(added, total.dtype) + total, (hits, mask)

    def _weighted_sum(
        self, head: Projection, labels: Tensor, weights: Tensor, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, Tensor | None]:
        """The upstream is one number, so the pass that makes the logits can make the gradients."""

        @custom_gradient(order=1)
        def chunked_head(tensors: list[Tensor]) -> tuple[Structure, Rule]:
            plain = Projection(*tensors)._replace(soft_cap=head.soft_cap)
            found = sweep(plain, labels, self.chunk_size, weights, wanted, self._has_metrics)
            slopes = found.gradients[: len(tensors)]

            def grad(upstream: Tensor, *_: Any) -> list[Tensor | None]:
                return [g if g is None else ops.cast(upstream, g.dtype) * g for g in slopes]

            losses = ops.cast(weights, found.losses.dtype) * found.losses
            return (ops.sum(losses), found.predictions), grad

        return chunked_head([each for each in head.tensors if each is not None])

    def _metrics_of(
        self, x: Structure, sample_weight: Tensor | None, hits: Tensor | None, mask: Tensor | None
    ) -> dict[str, Tensor]:
        """Accuracy on two classes, of which the first wins where the prediction is right."""
        if hits is None:
            return {}
        scores = ops.cast(ops.stack([hits, ops.logical_not(hits)], -1), "float32")
        labels = ops.zeros_like(hits, "int32")
        return self.compute_metrics(x, labels, with_mask(scores, mask), sample_weight)

    def _head_for(self, x: Structure) -> keras.Layer:
        layer, adds_loss = final_layer(self._net, x)
        name, is_on_logits = f"'{layer.name}'", _settings_of(self.loss)["from_logits"]
        expected = activations.linear if is_on_logits else activations.softmax
        if not is_linear_head(layer):
            problem = (
                f"ends in {name}, a {type(layer).__name__}. Its one output must come straight from "
                "a stock `Dense`, a `Linear`, a `ReversibleEmbedding` or a `MaskedLMHead`"
            )
        elif any(getattr(each, "quantization_mode", None) for each in all_layers(layer)):
            problem = f"has the quantised head {name}. Leave that layer in floats"
        elif (untapped(vars(layer).get("activation")) or activations.linear) is not expected:
            problem = (
                f"ends in {name}, whose activation must be '{expected.__name__}' for a loss with "
                f"`from_logits={is_on_logits}`. Change one of the two"
            )
        elif adds_loss:
            problem = (
                f"adds a loss after its head {name}, which may need all the logits. Drop the "
                "activity regularizer, or call `add_loss` before the head"
            )
        else:
            return layer
        raise ValueError(f"`ChunkedHead` cannot train model '{self._net.name}', which {problem}.")


def _name_of(value: Any) -> str:
    """That of a stock class or function. The user's own has none of Keras's names."""
    if is_stock_function(value):
        return value.__name__
    return stock_name(value) or f"{getattr(value, '__name__', type(value).__name__)} (your own)"


def _settings_of(loss: Any) -> dict[str, Any]:
    """Those of the compiled loss, which must be a plain sparse categorical cross-entropy."""
    leaves = tree.flatten(loss)
    single: Any = keras.losses.get(leaves[0]) if len(leaves) == 1 else None
    if single is keras.losses.sparse_categorical_crossentropy:
        return {"from_logits": False}
    if stock_name(single) == "SparseCategoricalCrossentropy":
        config = single.get_config()
        is_plain = config.get("axis", -1) == -1 and not config.get("label_smoothing")
        if is_plain and config["reduction"] not in (None, "none"):
            return config
    raise ValueError(
        "`ChunkedHead` must be compiled with one `SparseCategoricalCrossentropy` over the last "
        f"axis, with a reduction and without label smoothing. Received: loss={loss!r}"
    )


def _labels_for(head: Projection, y: Structure) -> Tensor:
    leaves, shape = tree.flatten(y), tuple(head.inputs.shape)[:-1]
    labels = leaves[0] if len(leaves) == 1 else None
    if labels is not None and tuple(labels.shape)[len(shape) :] == (1,):
        labels = labels[..., 0]
    if labels is None or not shapes_agree(labels.shape, shape):
        raise ValueError(
            f"`y` must hold one class for each position, in the shape {shape}. "
            f"Received: y={describe(y)}"
        )
    return labels if is_float(labels) else ops.cast(labels, "int32")


def _loss_weights(
    compiled: Any,
    labels: Tensor,
    certain: Tensor,
    mask: Tensor | None,
    sample_weight: Tensor | None,
    settings: dict[str, Any],
) -> Tensor:
    """The factor of each position in the compiled loss. `certain` flags the right class."""

    def loss(logits: Tensor) -> Tensor:
        y_pred = logits * 1 if settings["from_logits"] else ops.softmax(logits)
        return compiled(labels, with_mask(y_pred, mask), sample_weight)

    # At equal logits, the slope in the right one is minus a half.
    return ops.stop_gradient(-2 * ops.sum(certain * gradient(loss, 0 * certain), -1))
