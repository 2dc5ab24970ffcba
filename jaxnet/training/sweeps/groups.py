"""Training a stack of runs as one, while each keeps its own history, best state and end."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.devices.placement import Placement
from jaxnet.engine.diagnosis import batch_on_host, cause_in_batch, what_broke
from jaxnet.engine.feed import Block, Feed
from jaxnet.engine.schedule import Run, Schedule
from jaxnet.engine.state import TrainState
from jaxnet.engine.stops import Diverged
from jaxnet.reports.averages import Totals
from jaxnet.reports.history import EarlyStopping, Report
from jaxnet.training.resuming import stops_at
from jaxnet.training.sweeps.sharing import Member
from jaxnet.training.trainer import Job, Trainer
from jaxnet.tree import PyTree

_CAUSE_BYTES = 1024


class Stack(NamedTuple):
    """The state of a group. Every array has a row for each run, and a checkpoint holds them all.

    A run that has ended goes on taking steps that nobody reads, since a smaller stack would need another program.

    Attributes:
        members: What the steps update.
        kept: A run's best state, or its last good one once it has diverged.
        stale: The number of reports since its best.
        causes: Why it diverged, in UTF-8.
    """

    members: Member
    kept: TrainState
    stale: Any
    causes: Any

    @classmethod
    def of(cls, members: list[Member]) -> "Stack":
        stacked, size = _stacked(members), len(members)
        return cls(stacked, stacked.state, np.zeros(size, np.int32), np.zeros((size, _CAUSE_BYTES), np.uint8))


def for_each(fn: Callable[..., PyTree], members: Member, *shared: PyTree) -> PyTree:
    """Map `fn(member, *shared)` over a stack. A stack of one runs exactly what `fit` would."""
    if len(members.state.step) > 1:
        return jax.vmap(lambda member: fn(member, *shared))(members)
    member = jax.tree.map(lambda leaf: leaf[0], members)
    # A frozen leaf must come out as the same array, or each stretch would copy it.
    passed = {id(row): leaf for row, leaf in zip(jax.tree.leaves(member), jax.tree.leaves(members), strict=True)}
    return jax.tree.map(lambda x: passed[id(x)] if id(x) in passed else jnp.asarray(x)[None], fn(member, *shared))


@jax.jit
def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def rows_of(tree: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


@jax.jit
def _keeping(kept: TrainState, states: TrainState, chosen: jax.Array, epoch: int, offset: int) -> TrainState:
    states = states.replace(epoch=jnp.full_like(states.epoch, epoch), offset=jnp.full_like(states.offset, offset))
    return jax.vmap(lambda new, old, take: jax.tree.map(partial(jnp.where, take), new, old))(states, kept, chosen)


class GroupTrainer(Trainer):
    """A `Trainer` of a `Stack`. Its job's `forward` and `blame` take one `Member`, and its reports hold lists."""

    def __init__(
        self,
        job: Job,
        start: Run,
        schedule: Schedule,
        feed: Feed,
        placement: Placement,
        stopping: EarlyStopping | None,
        on_steps: Callable[[int], None],
    ) -> None:
        """`on_steps` is told the number of steps so far between stretches, and may raise to stop the group."""
        super().__init__(job, start, schedule, feed, placement, (), None)
        self.stopping, self.on_steps, self.size = stopping, on_steps, len(self.run.state.stale)

    def outcome(self) -> list[tuple[TrainState, list[Report], str | None]]:
        """Return each run's state, reports and cause of divergence, as `fit` would have left them."""
        stack, reports = self.run.state, self.reports[: self.run.reported]
        states = stack.kept if self.stopping else self._keeping(~self._broken()).kept
        results = []
        for row, text in enumerate(np.asarray(stack.causes)):
            state, cause = rows_of(states, row), text.tobytes().rstrip(b"\0").decode(errors="ignore")
            own = [_column(report, row) for report in reports]
            last = int(state.step) if cause else stops_at(self.stopping, own) if self.stopping else np.inf
            results.append((state, [report for report in own if report["step"] <= last], cause or None))
        return results

    def _stretch(self, block: Block, start: int, steps: int) -> int:
        self.on_steps(self.run.step)
        self.run = replace(self.run, totals=replace(self.run.totals, runs=self.size))
        try:
            return super()._stretch(block, start, steps)
        except Diverged:
            self._set_aside(block, start)
            return 0

    def _diverged(self, symptom: str, block: Block, index: int) -> Diverged:
        return Diverged(symptom)

    def _rescued(self, error: BaseException, *, save: bool = True) -> BaseException:
        self._save(last=True)  # A stack is of no use to the caller, so the error gets no `state`.
        return error

    def _set_aside(self, block: Block, index: int) -> None:
        """End the runs that the next step breaks. Copies of a sound one take their rows."""
        run, before = self.run, self.run.state
        after, metrics = self.runner.run(before, block, index, index + 1)
        batch, rows = batch_on_host(block, index), self.feed.row_numbers(run.epoch, run.offset)
        causes, broke, live = np.array(before.causes), np.zeros(self.size, bool), self._live()
        for row in range(self.size):
            member, own = rows_of(before.members, row), jax.tree.map(lambda log, row=row: log[:, row], metrics)
            broke[row] = bool(symptom := what_broke(member.state, rows_of(after.members, row).state, own))
            if broke[row] and live[row]:
                cause = cause_in_batch(self.job.forward, member, batch, rows) or self.job.blame(member, batch)
                text = f"Training stopped at step {run.step + 1}: {symptom}. {cause}".strip().encode()
                causes[row] = np.frombuffer(text[:_CAUSE_BYTES].ljust(_CAUSE_BYTES, b"\0"), np.uint8)
        if not broke.any():
            raise Diverged(f"A run diverged at step {run.step + 1}, but not when that step was taken again.")
        members = rows_of(before.members, np.where(broke, broke.argmin(), np.arange(self.size)))
        stack = self._keeping(broke & live)._replace(members=members, causes=self.placement.put(causes))
        self.run = replace(run, state=stack)

    def _report_if_due(self) -> None:
        run, stack = self.run, self.run.state
        if not self.schedule.report_due(run):
            return
        position = {"epoch": run.epochs_begun, "step": run.step}
        report = position | replace(run.totals, runs=self.size).means() | self.job.measure(stack) | position
        if self.stopping is not None:
            stale, live = np.asarray(stack.stale), self._live()
            better = live & [self._improves(self.stopping, report, row, stale[row]) for row in range(self.size)]
            stack = self._keeping(better | (live & (stale == run.reported)))  # Without a best, `fit` returns the last.
            stack = stack._replace(stale=self.placement.put(np.where(better, 0, stale + live)))
        self.reports[run.reported :] = [report]
        self.run = replace(run, state=stack, totals=Totals(), reported=run.reported + 1)

    def _improves(self, judge: EarlyStopping, report: Report, row: int, stale: int) -> bool:
        best = self.run.reported - 1 - stale
        to_beat = judge.badness(_column(self.reports[best], row)) if best >= 0 else np.inf
        return judge.badness(_column(report, row)) < to_beat

    def _keeping(self, chosen: np.ndarray) -> Stack:
        run, stack = self.run, self.run.state
        if not chosen.any():
            return stack
        return stack._replace(kept=_keeping(stack.kept, stack.members.state, chosen, run.epoch, run.offset))

    def _broken(self) -> np.ndarray:
        return np.asarray(self.run.state.causes)[:, 0] > 0

    def _live(self) -> np.ndarray:
        patience = self.stopping.patience if self.stopping else np.inf
        return ~self._broken() & (np.asarray(self.run.state.stale) < patience)

    def _over(self) -> bool:
        return self.schedule.finished(self.run) or not self._live().any()


def _column(report: Report, row: int) -> Report:
    return {name: value if name in ("epoch", "step") else value[row] for name, value in report.items()}
