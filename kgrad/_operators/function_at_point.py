"""A function and a point, from a plain callable or from a model with its keywords."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.analysis import analyse_tensors
from kgrad._analysis.integers import as_tensors
from kgrad._analysis.verdicts import Rows, require_own_rows, strictest
from kgrad._backend import Tensor
from kgrad._backend.keras_scopes import Scope
from kgrad._core.linearization import Linearization
from kgrad._core.passes import running, tracing
from kgrad._core.plain_layers import suitable_kernels
from kgrad._core.structures import describe, floats_of, is_list_of_numbers, leaf_names, match_leaves
from kgrad._core.tensors import dtype_of, is_float, shapes_agree
from kgrad._core.types import Structure
from kgrad._function.detours import without_detours
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._function.selection import Selection
from kgrad._operators.dense_chain import DenseChain
from kgrad._structure import inputs, layer_tree


@dataclasses.dataclass(frozen=True)
class FunctionAtPoint:
    #: Returns `y`, and the upstream that "the gradient" uses (`None` for ones).
    f: Callable[[Any], tuple[Any, Any]]
    x: Structure
    no_path: Callable[[], Exception]
    model: keras.Layer | None = None
    #: Finds the dense chain that `f` is, if it is one.
    chain: Callable[[], DenseChain | None] = lambda: None
    #: Takes the name of a result that is defined for each example, and refuses it if the rows may
    #: affect each other.
    require_own_rows: Callable[[str], None] = lambda what: None
    #: Says whether the rows are known to be independent.
    independent_rows: Callable[[], bool] = lambda: False

    @classmethod
    def of_function(cls, f: Callable[[Any], Any], x: Structure) -> Self:
        if not callable(f):
            raise TypeError(
                "`f` must be a function or model: kgrad differentiates functions, not tensors that "
                f"were already computed. Received: f={describe(f)}"
            )
        model = layer_tree.unwrap(f) if isinstance(f, keras.Layer) else None
        given, x = x, as_tensors(model, x)
        if any(isinstance(leaf, keras.KerasTensor) for leaf in tree.flatten(x)):
            raise TypeError("`x` is symbolic. Inside a Functional model use `kgrad.Derivatives`.")
        if model is None:
            no_path = functools.partial(inputs.no_derivative_error, f, leaf_names(x, "x"))
            followed = _following_variables(f, given)
            return cls(lambda value: (without_detours(followed, value), None), x, no_path)
        layer_tree.require_honest_precision(model)
        no_path = functools.partial(inputs.no_derivative_error, model, inputs.input_names(model, x))
        chain = functools.partial(DenseChain.of, model, x, None)

        def run(value: Structure) -> tuple[Structure, None]:
            with suitable_kernels(layer_tree.all_layers(model)):
                return without_detours(model, value), None

        def require_rows_apart(what: str) -> None:
            require_own_rows(strictest(analyse_tensors(model, x).rows), what)

        return cls(run, x, no_path, model, chain, require_rows_apart)

    @classmethod
    def of_model(
        cls,
        function: ModelFunction,
        x: Structure,
        *,
        training: bool | None = False,
        indices: Tensor | None = None,
        sums: bool = False,
        opened: tuple[Structure, Callable[[Structure], ForwardPass]] | None = None,
    ) -> Self:
        """A model's target at `x`. `sums` says that a derivative needs one number for each row."""
        point, run = opened or function.open(x, training)
        target = function.target

        def f(value: Structure) -> tuple[Tensor, Tensor | None]:
            y, head = function.pick(run(value))
            if sums:
                function.warn_if_logits_are_summed(y, head)
            if target.kind == "default":
                return y, target.choose(y, head)
            return target.select(y, head, indices), None

        no_path = functools.partial(function.no_derivative, x)
        subject = cls(
            f,
            point,
            no_path,
            function.model,
            require_own_rows=function.require_own_rows,
            independent_rows=lambda: function.rows().value < Rows.UNKNOWN,
        )
        if function.selection != Selection():
            return subject
        return dataclasses.replace(
            subject, chain=functools.partial(DenseChain.of, function.model, x, training)
        )

    @property
    def half(self) -> bool | None:
        return None if self.model is None else layer_tree.uses_dtype(self.model, "float16")

    def linearize(self, x: Structure = None) -> Linearization:
        x = self.x if x is None else x
        if not floats_of(x):
            raise self.no_path()
        return Linearization(self.f, x, half=self.half, no_path=self.no_path)

    def like_x(self, linearized: Linearization, values: list[Any]) -> Structure:
        # A float input with no path to the output may hold token ids, so its gradient is not zero.
        drop = self.model is not None and any(linearized.connected)
        return linearized.like_x(values, drop_unconnected=drop)


def _following_variables(f: Callable[[Any], Any], x: Structure) -> Callable[[Any], Any]:
    """`f`, in which a variable in `x` reads as the point does, however `f` gets at it."""
    leaves = tree.flatten(tree.traverse(lambda part: 0 if is_list_of_numbers(part) else None, x))
    found = [running.rule_weights.get(id(leaf), leaf) for leaf in leaves]
    positions = [at for at, each in enumerate(found) if isinstance(each, keras.Variable)]

    def followed(point: Structure) -> Structure:
        values = tree.flatten(point)
        with tracing(of_weights=True), Scope((found[at], values[at]) for at in positions) as scope:
            y = f(point)
        scope.replay()
        return y

    return followed if positions else f


def default_upstreams(linearized: Linearization) -> list[Tensor]:
    if linearized.aux is not None:
        return [linearized.aux]
    return [ops.ones_like(output) for output in linearized.outputs]


def conform(name: str, value: Structure, like: Structure, what: str) -> list[Tensor]:
    """`value` as one tensor for each float leaf of `like`. A scalar fills a whole tensor."""
    pairs = zip(match_leaves(name, value, like, what), tree.flatten(like))
    return [_fit(name, leaf, target, what) for leaf, target in pairs if is_float(target)]


def _fit(name: str, value: Structure, like: Tensor, what: str) -> Tensor:
    if value is None:
        return ops.zeros_like(like)
    dtype = "float64" if dtype_of(like) == "float64" else "float32"
    tensor = ops.convert_to_tensor(
        value if ops.is_tensor(value) else np.asarray(value, dtype), dtype
    )
    wanted, got = tuple(like.shape), tuple(tensor.shape)
    if not got or (len(wanted) > 2 and got == wanted[-1:]):
        return ops.broadcast_to(tensor, ops.shape(like)) if wanted else tensor
    if not shapes_agree(got, wanted):
        raise ValueError(
            f"`{name}` must be a scalar, one value per channel, or have the shape of {what}, "
            f"{wanted}. Received shape: {got}"
        )
    return tensor
