"""What may be assumed of a model for inputs of one layout. It is read first, and else probed."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import keras
from keras import ops, tree

from kgrad._analysis.cache import MISSING, ModelCache, cache_of, remembered
from kgrad._analysis.draws import draws, stand_in_values
from kgrad._analysis.dry_runs import dry_run
from kgrad._analysis.graph import are_independent, graph_layout, read_outputs
from kgrad._analysis.integers import data_dtypes, integers_used_as_numbers, warn_left_out
from kgrad._analysis.probes import Probe, attempt, attempts
from kgrad._analysis.row_probe import probe_rows
from kgrad._analysis.samples import PROBE_ROWS, array_of, rows_like, sample_rows
from kgrad._analysis.verdicts import Rows, Until, Verdict, strictest
from kgrad._backend import native
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._backend.keras_scopes import Scope
from kgrad._backend.shared_setting import replaced
from kgrad._core.calling import call_model
from kgrad._core.linearization import Linearization
from kgrad._core.passes import running
from kgrad._core.plain_layers import suitable_kernels
from kgrad._core.structures import floats_of, layout_of, map_present, present_leaves
from kgrad._core.tensors import static_size
from kgrad._core.types import Structure, TensorFunction
from kgrad._data.arrays import cast_inputs
from kgrad._data.rows import count_rows, has_rows, resize_rows, slice_rows
from kgrad._structure.inputs import check_shapes, declarations
from kgrad._structure.layer_tree import all_layers, half_dtype
from kgrad._structure.stock import rowless_layers

# Data with more numbers than this is not tried whole after a few of its rows have failed.
_MAX_WHOLE = 2**27
# These compute with weights that Keras cannot replace, so a probe sees only the present ones.
_FOREIGN_LAYERS = (keras.layers.TorchModuleWrapper, keras.layers.TFSMLayer)


class Analysis(NamedTuple):
    """The verdicts on a model, and the means to reach further ones."""

    model: keras.Layer
    cache: ModelCache
    #: Stands for the layout of the inputs, in the keys of the cache.
    key: Hashable
    #: The inputs at hand, as arrays or tensors. They are not part of what is cached.
    x: Structure
    #: For each leaf of the outputs, what a row's result depends on.
    rows: Sequence[Verdict[Rows]]
    #: The structure of the outputs; `None` too if the model could not be run.
    layout: Structure = None
    #: Whether the graph shows all that the model does, so that none of the user's code takes part.
    is_read: bool = False
    #: The dtype to feed each array of `x` in. It is empty for tensors, which have theirs.
    dtypes: Sequence[str | None] = ()
    #: The variables that one batch leaves changed for the next, and that matter to it.
    carried: Sequence[keras.Variable] = ()
    #: The size of a batch, for a model that takes only one size.
    fixed_rows: int | None = None
    #: The ids of the weights that are assumed to be zero. Probes leave those as they are.
    zeros: frozenset[int] = frozenset()
    until: Until = Until.CHANGED

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables to which a probe gives random values."""
        return [variable for variable in self.model.variables if id(variable) not in self.zeros]

    def forward(self, x: Structure) -> Structure:
        """The model in inference mode, with kernels that can be differentiated."""
        with suitable_kernels(all_layers(self.model)):
            return call_model(self.model, x, False)

    def cast(self, x: Structure) -> Structure:
        return cast_inputs(x, self.dtypes) if self.dtypes else x

    def sample(self, rows: int = PROBE_ROWS) -> Structure:
        """A few rows of the inputs as arrays; a whole batch, if the model takes nothing else."""
        if self.fixed_rows:
            return self.cast(_whole_batch(self.x, self.fixed_rows))
        return self.cast(sample_rows(self.x, rows))

    @property
    def dry_rows(self) -> int:
        """Two rows show which axis is the batch's. In a graph that was read, that is known."""
        return self.fixed_rows or (1 if self.is_read and not rowless_layers(self.model) else 2)

    def dry_run(self, examine: Callable[[Structure], object]) -> list[keras.Variable]:
        """Call `examine` on `dry_rows` rows, for their shapes. Return the variables it read."""
        with native.reading(self.model.variables), self.inferring():
            return dry_run(examine, self.sample(self.dry_rows))

    def inferring(self) -> contextlib.AbstractContextManager[None]:
        """A context for an inference pass, in which stock layers are known to draw no number."""
        return replaced(running, "draws_nothing", self.is_read)

    def probe(
        self,
        compute: TensorFunction,
        rows: int = PROBE_ROWS,
        batches: Callable[[Structure], list[Structure]] | None = None,
    ) -> Verdict[Structure]:
        """`compute(x)` at random weights, as `Probe.first_finite` gives it."""
        variables, x = self.variables, self.sample(rows)
        probe = Probe(compute, variables)
        return outside_any_trace(lambda: probe.first_finite(draws(variables, x), batches))

    def probe_function(
        self, function: TensorFunction, name: str, inputs: TensorFunction, has_labels: bool = False
    ) -> Verdict[Rows]:
        """What a row of a target or a loss depends on. `inputs(x)` computes its argument.

        If that `has_labels`, it is a tuple which ends in the targets and the sample weights.
        """
        variables, x = self.variables, self.sample()

        def examine() -> Verdict[Rows]:
            values = stand_in_values(variables)
            argument = sample_rows(
                Probe(inputs, variables).run(values, x), len(present_leaves(x)[0])
            )
            with Scope(values):
                read = dry_run(function, argument)
            half, any_size = half_dtype(self.model), not self.fixed_rows
            labels = len(tree.flatten(argument[-2:])) if has_labels else 0
            found = probe_rows(function, argument, name, read, half, any_size, labels=labels)
            return strictest(found.rows)

        return outside_any_trace(examine)


def analyse_data(model: keras.Layer, x: Structure, batch_size: int | None = None) -> Analysis:
    """Analyse the model for the arrays `x`.

    A model that takes only whole batches is probed on `batch_size` rows, or else on all of them.
    """

    def examine(base: Analysis) -> Analysis:
        check_shapes(model, x)
        found = _examine(base._replace(dtypes=data_dtypes(model, base.sample())))
        if not found.fixed_rows:  # Layers and penalties cannot always see real rows themselves.
            cast = layout_of(found.cast(slice_rows(x, 0, 1)))
            base.cache.conclusions.keep(("tensors", cast), found._replace(dtypes=(), x=None))
        return found

    return _analyse(
        "data", model, x, lambda: min(batch_size or sys.maxsize, count_rows(x)), examine
    )


def at_present_zeros(analysis: Analysis) -> Analysis:
    """The analysis for as long as the weights that are all zero stay so.

    A gate that is shut cuts a coupling, whatever the other weights are. That does not hold for
    the gradient in the gate itself, so this serves only derivatives in the input.
    """
    if strictest(analysis.rows).value is not Rows.COUPLED:
        return analysis
    with native.reading(analysis.model.weights):
        zeros = frozenset(id(w) for w in analysis.model.weights if not w.numpy().any())
    if not zeros:
        return analysis
    base = analysis._replace(key=(analysis.key, zeros), zeros=zeros, until=Until.ZERO_MOVES)
    found = analysis.cache.conclusions.get(base.key, lambda: _examine(base)._replace(x=None))
    return found._replace(x=analysis.x)


def analyse_tensors(model: keras.Layer, x: Structure) -> Analysis:
    """Analyse the model for the tensors `x`, which may be traced.

    If the model cannot be probed, the verdict on its rows is `UNKNOWN`.
    """

    def rows() -> int:
        size = present_leaves(x)[0].shape[:1]
        return size[0] if size and isinstance(size[0], int) else PROBE_ROWS

    def examine(base: Analysis) -> Analysis:
        # This runs in every eager step, where a probe each time would cost ten times the step.
        return outside_any_trace(lambda: _examine(base))._replace(until=Until.CHANGED)

    def give_up(base: Analysis) -> Analysis:
        reason = f"model '{model.name}' failed on the rows of every probe"
        return base._replace(rows=[Verdict(Rows.UNKNOWN, reason)])

    return _analyse("tensors", model, x, rows, examine, give_up)


def _analyse(
    kind: str,
    model: keras.Layer,
    x: Structure,
    whole_rows: Callable[[], int],
    examine: Callable[[Analysis], Analysis],
    give_up: Callable[[Analysis], Analysis] | None = None,
) -> Analysis:
    """Look the analysis up, or `examine` a few rows, or else a whole batch."""
    cache, key = cache_of(model), (kind, layout_of(x))
    if (found := cache.conclusions.find(key)) is not MISSING:
        return found._replace(x=x)
    # A declared batch size rarely binds: a Sequential keeps that of the batch that built it.
    declared = [spec.shape[0] for spec in declarations(model, x) if spec is not None]
    states = [each.states for each in all_layers(model) if getattr(each, "stateful", False)]
    bound = next((state.shape[0] for state in present_leaves(states)), None)
    rows = bound or next(iter(declared), None) or whole_rows()
    if (found := cache.conclusions.find((key, rows))) is MISSING:
        few, whole = Analysis(model, cache, key, x, []), Analysis(model, cache, (key, rows), x, [])
        cases = [] if bound else [(examine, few)]
        if bound or rows * (static_size(present_leaves(x)) or 1) <= _MAX_WHOLE:
            cases.append((examine, whole._replace(fixed_rows=rows)))
        cases += [(give_up, whole)] if give_up else []
        found = next(attempts(lambda case: case[0](case[1]), cases))[1]
        cache.conclusions.keep(found.key, found._replace(x=None))
    return found._replace(x=x)


def _examine(base: Analysis) -> Analysis:
    model, readings = base.model, read_outputs(base.model)
    if readings and are_independent(readings):
        rows = [each.rows for each in readings]
        return base._replace(rows=rows, layout=graph_layout(model), is_read=True)

    def forward_and_back(x: Structure) -> None:
        if floats_of(x):
            linearized = Linearization(lambda value: (base.forward(value), None), x)
            linearized.plain_pull([ops.ones_like(y) for y in linearized.outputs])
        base.forward(x)

    def call_once(rows: int) -> None:
        with Scope(stand_in_values(model.variables)), replaced(running, "probing", True):
            attempt(lambda: dry_run(forward_and_back, base.sample(rows)))

    name, half, any_size = f"model '{model.name}'", half_dtype(model), not base.fixed_rows
    is_invented = any(array_of(leaf) is None for leaf in floats_of(base.x))
    found = probe_rows(
        base.forward, base.sample(), name, base.variables, half, any_size, is_invented
    )
    base.cache.learn_own_writes(call_once)
    # What the graph shows holds for all weights, so a probe has the last word only on the rest.
    # A weight that is held at zero may cut a coupling that the graph shows.
    known = (Rows.INDEPENDENT,) if base.zeros else (Rows.INDEPENDENT, Rows.COUPLED)
    rows = [
        read.rows if read and read.rows.value in known else probed
        for probed, read in itertools.zip_longest(found.rows, readings or ())
    ]
    is_brief = any(each.until is Until.NEXT_CALL or each.value is Rows.UNKNOWN for each in rows)
    is_brief |= any(
        isinstance(e, _FOREIGN_LAYERS) and e.trainable_weights for e in all_layers(model)
    )
    until = Until.NEXT_CALL if is_brief else base.until
    return base._replace(rows=rows, layout=found.layout, carried=found.carried, until=until)


def _whole_batch(x: Structure, rows: int) -> Structure:
    """The first rows in their order, since the batch may be one thing, such as a graph."""
    arrays = map_present(array_of, x)
    if len(present_leaves(arrays)) < len(present_leaves(x)) or not has_rows(arrays):
        return rows_like(x, rows, unknown=rows)
    return resize_rows(arrays, rows)


@remembered
def warn_of_integers_left_out(analysis: Analysis, owner: str) -> None:
    """Warn, once for a model, of integer tensors that are used as numbers but get no gradient."""
    if not analysis.is_read and all(len(leaf.shape) for leaf in present_leaves(analysis.x)):
        model, x = analysis.model, analysis.sample()
        warn_left_out(owner, outside_any_trace(lambda: integers_used_as_numbers(model, x)))
