"""Training a state that is too large to hold twice."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from typing import cast

import jax

from jaxnet.batches import bytes_in
from jaxnet.checkpoints.folder import Checkpoints
from jaxnet.dtypes import is_key
from jaxnet.engine.blocks import Step
from jaxnet.engine.feed import Block
from jaxnet.engine.memory import Shelf, note_freed
from jaxnet.engine.state import TrainState
from jaxnet.engine.stops import holding_signals
from jaxnet.programs.compiling import release_freed_memory
from jaxnet.reports.averages import by_name
from jaxnet.reports.history import Report
from jaxnet.training.freezing import keep_frozen
from jaxnet.training.step import TrainStep
from jaxnet.training.trainer import Trainer
from jaxnet.tree import PyTree

LARGE_BYTES = 256 << 20
"""Below this size, a copy of the state for each stretch is faster than a look at each update."""


def trainer_for(step: Step, state: PyTree) -> type[Trainer]:
    """A step of the user's own may touch only a corner of a large state, so that a look at all of it would be slow."""
    if not isinstance(step, TrainStep):
        return Trainer
    learned = state.replace(buffers={})
    large = bytes_in(list(compress(jax.tree.leaves(learned), _unfrozen(step, learned)))) >= LARGE_BYTES
    return InPlaceTrainer if large else Trainer


def _unfrozen(step: TrainStep, state: TrainState) -> list[bool]:
    no, yes = jax.tree.map(lambda _: False, state), jax.tree.map(lambda _: True, state)
    return jax.tree.leaves(yes.replace(params=keep_frozen(step.frozen(state.params), no.params, yes.params)))


def _alias(leaf: jax.Array) -> jax.Array:
    """Return a new array on the same buffer."""
    return leaf.copy() if is_key(leaf) else jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, [leaf])


class InPlaceTrainer(Trainer):
    """Each stretch uses up the state before it. So nobody else may hold that state, and the best one waits on disk."""

    in_place = True
    _shelf: Shelf | None = None
    _shared = False

    def _open(self, checkpoint: Checkpoints | None, stack: ExitStack) -> None:
        self._ours = _unfrozen(cast(TrainStep, self.job.given), self.run.state)
        self._take_over()
        super()._open(checkpoint, stack)

    def _take_over(self) -> None:
        """Swap each array for a copy. One that nobody else holds is freed at once, so this needs room for one leaf."""
        leaves, structure = jax.tree.flatten(self.run.state)
        place = self.run.best_state and {name: getattr(self.run.best_state, name) for name in ("epoch", "offset")}
        with holding_signals():
            self.run = replace(self.run, state=None, best_state=None)
            try:
                for at in compress(range(len(leaves)), self._ours):
                    leaves[at] = jax.block_until_ready(leaves[at].copy())
                    note_freed(leaves[at])
            finally:
                state = jax.tree.unflatten(structure, leaves)
                self.run = replace(self.run, state=state, best_state=place and state.replace(**place))

    def _make_room(self) -> None:
        for leaf in compress(jax.tree.leaves(self.run.state), self._ours):
            if not leaf.is_deleted():
                leaf.delete()
        release_freed_memory()

    def _stretch(self, block: Block, start: int, steps: int) -> int:
        # What may take long or fail comes first, while the state is whole.
        program = self.runner.prepare(self.run.state, block)
        program.executable.result()
        self.feed.weight_of(block, by_name(jax.tree.unflatten(program.outputs, range(program.outputs.num_leaves))[1]))
        with holding_signals():
            state, metrics, steps, symptom = self.runner.run_in_place(self.run.state, block, start, start + steps)
            if steps:
                self._took(steps, block, state, metrics)
            else:
                self.run = replace(self.run, state=state)
        if symptom:
            raise self._diverged(symptom, block, start + steps)
        return steps

    def _call_back(self, state: PyTree, report: Report) -> bool:
        """Note whether the callbacks may have kept a part of the state. Only on a CPU is a needless copy slow."""
        if [device.platform for device in self.placement.devices] != ["cpu"]:
            self._shared = True
            return super()._call_back(state, report)
        before = jax.live_arrays("cpu")
        stop = super()._call_back(jax.tree.map(_alias, state), report)
        self._shared = not {*map(id, jax.live_arrays("cpu"))} <= {*map(id, before)}
        return stop

    def _report_if_due(self) -> None:
        if not self.schedule.report_due(self.run):
            return
        super()._report_if_due()
        if self._shared:
            self._take_over()
            self._shared = False
        if self.run.best_state is not None and not self._over():
            if self.folder:
                self._save()
            else:
                self._shelf = None
                self._shelf = Shelf(self.run.best_state, self._ours)
            self.run = replace(self.run, best_state=None)

    def _best_state(self) -> PyTree:
        if self.run.best_state is None:
            self.rescuing = True  # A Ctrl-C from here on would leave no state at all.
            self._make_room()
            if self._shelf:
                return self._shelf.take()
        return super()._best_state()

    def _rescued(self, error: BaseException, *, save: bool = True) -> BaseException:
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(self.run.state)):
            return super()._rescued(error, save=save)
        error.add_note("The state was lost with this step, which updated it in place. Only a checkpoint outlives that.")
        return error
