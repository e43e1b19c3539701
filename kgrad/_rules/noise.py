"""A rule draws again what its forward pass drew, and after that something new at each step."""

import collections
import contextlib
from collections.abc import Iterable, Iterator

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._backend.keras_scopes import Scope, is_seed_state
from kgrad._core.state import frozen_randomness

# A seed's counter skips this far, past the draws that a rule has made.
_STRIDE = 1021


class Noise:
    """The random draws of one call. Make it before the forward pass."""

    def __init__(self, may_draw: bool) -> None:
        #: Repeats the draws of the framework's own generator. kgrad's own rules make none.
        self.randomness = frozen_randomness() if may_draw else contextlib.nullcontext
        self._start = native.random_state() if may_draw else None
        self._repeats = False
        self._draws: collections.Counter[int] = collections.Counter()
        self._used_up: list[keras.Variable] = []

    def note_forward(self, scope: Scope) -> None:
        self._draws, self._forward = scope.assignments, scope
        self._repeats = self._start is not None and self._start != native.random_state()

    @contextlib.contextmanager
    def replayed(self, state: Iterable[tuple[keras.Variable, Tensor]]) -> Iterator[None]:
        """Where the rule runs. `state` has the variables as they were before the forward pass."""
        kept = [pair for pair in state if not is_seed_state(pair[0]) or self._draws[id(pair[0])]]
        with Scope(kept) as scope, self.randomness() if self._repeats else contextlib.nullcontext():
            # A weight that only the rule reads must also be the one that the forward pass had.
            scope.earlier = self._forward.original_scope
            yield
        self._used_up = [
            seed
            for seed in filter(is_seed_state, scope.assigned)
            if scope.assignments[id(seed)] > self._draws[id(seed)]
        ]
        if not native.traces_rules:
            self.move_on()

    def move_on(self) -> None:
        """Advance the seeds from which the rule drew more than the forward pass had.

        JAX traces a rule at the call, and there this must wait until that trace has ended.
        """
        for seed in self._used_up:
            seed.assign(seed + ops.convert_to_tensor([0, _STRIDE], seed.dtype))
        self._used_up = []
