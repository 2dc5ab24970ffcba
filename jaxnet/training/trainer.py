"""The loop under `fit`: blocks of steps, reports, checkpoints and stops."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from jaxnet.checkpoints.folder import CheckpointFolder, Checkpoints
from jaxnet.devices.hosts import largest_on_any_host, leaving_if_a_host_is_lost
from jaxnet.devices.placement import Placement
from jaxnet.engine.blocks import BLOCK_SECONDS, BlockRunner, Step
from jaxnet.engine.diagnosis import batch_on_host, cause_in_batch, what_broke
from jaxnet.engine.feed import Block, Feed
from jaxnet.engine.memory import explaining_memory
from jaxnet.engine.schedule import Run, Schedule, keeps_its_place
from jaxnet.engine.stops import Diverged, Interrupted, Terminated, handling, raise_for
from jaxnet.errors import warn_caller
from jaxnet.reports.averages import Totals
from jaxnet.reports.history import EarlyStopping, History, Report
from jaxnet.reports.progress import Progress
from jaxnet.training.resuming import open_folder, stops_at
from jaxnet.tree import PyTree

type Callback = Callable[[Any, Report], object]
type CheckpointSetting = str | PathLike[str] | Checkpoints | None

_NOTABLE_WAIT = 2.0
"""Seconds."""


@dataclass(frozen=True)
class Job:
    """A step, with what `fit` knows about it and `loop` does not.

    Attributes:
        given: The step as the user gave it or `make_step` made it.
        step: What runs: `step(state, batch) -> (state, metrics)`.
        forward: The part of the step that reads the batch, for explaining a NaN.
        blame: Names a cause of a NaN that is not in the batch.
        measure: Gives further columns for a report, such as the validation's.
        validation: Further data by which to tell runs apart, by the name of each set.
    """

    given: Step
    step: Step
    forward: Callable[[PyTree, PyTree], Any]
    blame: Callable[[PyTree, PyTree], str] = lambda state, batch: ""
    measure: Callable[[PyTree], Report] = lambda state: {}
    validation: Mapping[str, Feed] = field(default_factory=dict)


class Trainer:
    """One run of a job. `run` is always a whole record, whenever an interrupt or an error comes."""

    in_place = False

    def __init__(
        self,
        job: Job,
        start: Run,
        schedule: Schedule,
        feed: Feed,
        placement: Placement,
        callbacks: Iterable[Callback],
        early_stopping: EarlyStopping | None,
    ) -> None:
        self.job, self.run, self.schedule, self.feed, self.placement = job, start, schedule, feed, placement
        self.callbacks, self.early_stopping = list(map(placement.calling_back, callbacks)), early_stopping
        self.runner = BlockRunner(job.step, placement, guard=self.in_place)
        self.reports: list[Report] = []
        self.folder: CheckpointFolder | None = None
        self.block_seconds = BLOCK_SECONDS
        self.stop_asked = False
        self.signal_seen = 0
        self.rescuing = False
        self.waited, self.first_stretch_ended = 0.0, math.inf

    def train(self, checkpoint: CheckpointSetting, progress: bool) -> tuple[PyTree, History]:
        with ExitStack() as stack:
            stack.enter_context(leaving_if_a_host_is_lost())
            stack.enter_context(explaining_memory(lambda: self.run.state, self.runner.working_bytes))
            self._open(checkpoint if isinstance(checkpoint, Checkpoints | None) else Checkpoints(checkpoint), stack)
            done, left = self.run.step - self.schedule.first_step, self.schedule.steps_left(self.run, self.feed.length)
            self.progress = stack.enter_context(closing(Progress(progress, done, left and done + left)))
            if done:
                self.progress.say(f"Resuming from step {self.run.step}.")
            if self.folder and (caveat := self.folder.caveat()):
                print(caveat, file=sys.stdout if progress else sys.stderr, flush=True)
            stack.enter_context(handling([signal.SIGINT, signal.SIGTERM], self._on_signal))
            self._train_or_rescue()
            at_best = self.early_stopping and self.run.best is not None
            return self._handed_out(self._best_state() if at_best else self.run.public_state()), self._history()

    def _best_state(self) -> PyTree:
        if self.run.best_state is None and self.folder:
            return self.folder.load_best(self.run.state)
        return self.run.best_state

    def _make_room(self) -> None:
        """Free the state, since a stored one is about to take its place. A small one need not be."""

    def _handed_out(self, state: PyTree) -> PyTree:
        state = self.placement.handed_back(state)
        if keeps_its_place(state):
            self.feed.leave_with(state)
        return state

    def _open(self, checkpoint: Checkpoints | None, stack: ExitStack) -> None:
        if checkpoint is not None:
            self._resume(checkpoint, stack)

    def _resume(self, settings: Checkpoints, stack: ExitStack) -> None:
        self.folder = open_folder(
            settings,
            self.run,
            self.job.given,
            self.runner,
            self.feed,
            self.job.validation,
            self.early_stopping,
            self.schedule.every,
            self.placement,
        )
        stack.enter_context(self.folder.held())
        with_best = self.early_stopping is not None
        self.run, self.reports = self.folder.resume(self.run, with_best=with_best, make_room=self._make_room)
        too_patient = self.early_stopping and stops_at(self.early_stopping, self.reports) < self.run.step
        if self.schedule.overshot(self.run) or too_patient:
            raise ValueError(
                f"{settings.folder} holds a run that went further than asked, to step {self.run.step} in epoch "
                f"{self.run.epochs_begun}. Ask for at least as much, or use another folder."
            )
        if self._over():
            self.folder.refuse_if_in_doubt()
        if settings.every_seconds is not None:
            self.block_seconds = min(BLOCK_SECONDS, settings.every_seconds)

    def _train_or_rescue(self) -> None:
        try:
            self._prepare_last_batch()
            self._report_if_due()
            while not self._over():
                self._train_on_pass()
            self._save(last=True)
        except Terminated as error:
            raise self._rescued(error) from None
        except KeyboardInterrupt:
            raise self._rescued(Interrupted("Training was interrupted.")) from None
        except Exception as error:
            if (diverged := isinstance(error, Diverged)) or self.run.step > self.schedule.first_step:
                # A save needs all hosts, and only divergence stops them together.
                self._rescued(error, save=diverged or not self.placement.many_hosts)
            raise

    def _rescued(self, error: BaseException, *, save: bool = True) -> BaseException:
        """Save what the run has reached, and attach it to the error that ends it."""
        self.rescuing = True
        vars(error).update(state=self._handed_out(self.run.public_state()), history=self._history())
        error.add_note(
            f"This error's .state is the state after step {self.run.step}; in a notebook, sys.last_value.state."
        )
        try:
            if save:
                self._save(last=True)
        except Exception as failure:  # It must not take the place of the error that holds the state.
            error.add_note(f"It could not be saved: {failure}")
        return error

    def _prepare_last_batch(self) -> None:
        """A short last batch needs a program of its own. Have it compile beside the first."""
        run, length = self.run, self.feed.length
        if self.feed.source is None or not isinstance(length, int) or self._over():
            return
        if length - run.offset <= self.schedule.last_step - run.step:
            for block in filter(None, (self.feed.block_at(run.epoch, offset) for offset in (0, length - 1))):
                self.runner.prepare(run.state, block)

    def _train_on_pass(self) -> None:
        with closing(self.feed.blocks(self.run.epoch, self.run.offset, self.schedule.steps_left(self.run))) as blocks:
            for block in self._timed(blocks):
                start = 0
                while start < block.count:
                    start += self._advance(block, start)
                    self._report_if_due()
                    if self._over():
                        return
        if self.run.offset == 0:
            raise self.feed.empty()
        self.run = replace(self.run, epoch=self.run.epoch + 1, offset=0)
        self._report_if_due()

    def _timed(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Say so, once, if the run spends most of its time waiting for these."""
        asked = time.perf_counter()
        for block in blocks:
            now = time.perf_counter()
            self.waited += now - asked if asked >= self.first_stretch_ended else 0
            if self.waited > max(_NOTABLE_WAIT, (now - self.first_stretch_ended) / 2):
                share, self.waited = self.waited / (now - self.first_stretch_ended), -math.inf
                warn_caller(
                    f"Training waits for its data {share:.0%} of the time. Use Dataset.from_arrays without map, whose "
                    "arrays stay on the device, or prepare batches faster: with map(fn, workers=4), cache(), or more "
                    "workers in the loader."
                )
            yield block
            asked = time.perf_counter()
            self.first_stretch_ended = min(self.first_stretch_ended, asked)

    def _advance(self, block: Block, start: int) -> int:
        """Take a stretch of steps from `block`, and return how many."""
        steps = min(self._between_stretches(block), block.count - start, self.schedule.steps_until_pause(self.run))
        return self._stretch(block, start, int(steps))

    def _stretch(self, block: Block, start: int, steps: int) -> int:
        while True:
            state, metrics = self.runner.run(self.run.state, block, start, start + steps)
            if (symptom := what_broke(self.run.state, state, metrics)) is None:
                self._took(steps, block, state, metrics)
                return steps
            if steps == 1:
                raise self._diverged(symptom, block, start)
            steps //= 2  # Close in on the bad step, keeping the good ones before it.

    def _took(self, steps: int, block: Block, state: PyTree, metrics: Mapping[str, Any]) -> None:
        run = self.run
        totals = run.totals.add(metrics, steps, self.feed.weight_of(block, metrics))
        self.run = replace(run, state=state, step=run.step + steps, offset=run.offset + steps, totals=totals)
        self.progress.advance(steps, totals)

    def _between_stretches(self, block: Block) -> float:
        """Save or stop if it is time, and say how many steps to take next. All hosts decide alike."""
        steps: float = self.runner.steps_within(self.block_seconds, self.run.state, block)
        save: float = self.folder is not None and self.folder.due()
        if self.placement.many_hosts:
            steps, save, number = largest_on_any_host(min(steps, block.capacity), save, self.signal_seen)
            if number:
                raise_for(int(number))
        if save:
            self._save()
        return steps

    def _on_signal(self, number: int) -> None:
        if self.rescuing:  # An impatient second signal must not cost the save.
            return
        if not self.placement.many_hosts or self.signal_seen:
            raise_for(number)
        self.signal_seen = number  # Hosts must stop at the same step to save.

    def _diverged(self, symptom: str, block: Block, index: int) -> Diverged:
        run, batch = self.run, batch_on_host(block, index)
        rows = self.feed.row_numbers(run.epoch, run.offset)
        cause = cause_in_batch(self.job.forward, run.state, batch, rows) or self.job.blame(run.state, batch)
        return Diverged(f"Training stopped at step {run.step + 1}: {symptom}. {cause}".strip())

    def _report_if_due(self) -> None:
        run = self.run
        if not self.schedule.report_due(run):
            return
        state, position = run.public_state(), {"epoch": run.epochs_begun, "step": run.step}
        report = position | run.totals.means() | self.job.measure(state) | position
        if self._is_best(report):
            run = replace(run, best=run.reported, best_state=state, best_place=(run.epoch, run.offset))
        self.reports[run.reported :] = [report]
        self.progress.report(report)
        stop = self._call_back(state, report) if self.callbacks else False
        # Last, so that a report whose callbacks were cut short is made again on resuming.
        self.run, self.stop_asked = replace(run, totals=Totals(), reported=run.reported + 1), stop

    def _call_back(self, state: PyTree, report: Report) -> bool:
        """Tell whether a callback asks to stop."""
        answers = [callback(state, dict(report)) for callback in self.callbacks]
        stop = any(getattr(answer, "dtype", type(answer)) == bool and answer for answer in answers)  # noqa: E721
        return bool(*largest_on_any_host(stop)) if self.placement.many_hosts else stop

    def _is_best(self, report: Report) -> bool:
        judge = self.early_stopping or (self.folder.settings.judge if self.folder else None)
        if judge is None:
            names = [f"val_{name}_loss" for name in self.job.validation if name]
            known = [name for name in (*names, "val_loss", "loss") if isinstance(report.get(name), float)]
            if self.folder is None or not known:
                return False
            judge = EarlyStopping(monitor=known[0])
        to_beat = math.inf if self.run.best is None else judge.badness(self.reports[self.run.best])
        return judge.badness(report) < to_beat

    def _over(self) -> bool:
        run = self.run
        since_best = run.reported - (0 if run.best is None else run.best + 1)
        out_of_patience = self.early_stopping is not None and since_best >= self.early_stopping.patience
        return self.schedule.finished(run) or self.stop_asked or out_of_patience

    def _save(self, *, last: bool = False) -> None:
        if self.folder is not None:
            self.folder.save(self.run, self.reports)
            if last:
                self.folder.wait()

    def _history(self) -> History:
        return History.of(self.reports[: self.run.reported])
