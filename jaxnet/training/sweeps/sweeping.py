"""`sweep`."""

import signal
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxnet.batches import bytes_in
from jaxnet.checkpoints.folder import Checkpoints, lock
from jaxnet.devices.placement import Devices, placed
from jaxnet.engine.feed import Feed
from jaxnet.engine.schedule import Run, Schedule
from jaxnet.engine.state import TrainState
from jaxnet.engine.stops import Interrupted, handling, raise_for
from jaxnet.pipeline import Dataset
from jaxnet.programs.adapting import bytes_computed, suits_a_loop
from jaxnet.reports.history import EarlyStopping, History
from jaxnet.reports.progress import Progress
from jaxnet.training.fitting import check_monitor, first_run
from jaxnet.training.step import TrainStep, make_step
from jaxnet.training.sweeps.folder import SweepFolder
from jaxnet.training.sweeps.groups import GroupTrainer, Stack
from jaxnet.training.sweeps.jobs import job_of
from jaxnet.training.sweeps.results import Runs, SweepRun
from jaxnet.training.sweeps.sharing import Build, Builder, Member, Recipe, recipes_for
from jaxnet.training.sweeps.sites import Site, in_groups, seats_at, spread
from jaxnet.training.sweeps.trials import Settings, Trial, grouped, trials_of
from jaxnet.training.trainer import CheckpointSetting


def sweep(
    build: Build,
    batches: Iterable[Any],
    settings: Settings = ({},),
    *,
    seeds: int | Iterable[int] = 1,
    folds: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    validation: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    checkpoint: CheckpointSetting = None,
    progress: bool = True,
    early_stopping: EarlyStopping | None = None,
    freeze: str | Iterable[str] = (),
    microbatches: int = 1,
    precision: str = "float32",
    devices: Devices = None,
) -> Runs:
    """Train a run for each setting and seed, many at a time. The options that are not listed here are `fit`'s.

    Each run equals `fit(*build(jax.random.key(seed), **settings), batches, seed=seed, ...)`, to rounding. One that
    diverges is marked, and the others go on.

    Args:
        build: A pure function `build(key, **settings) -> (objective, params, optimizer)`.
        batches: A `Dataset`, or any re-iterable of batches.
        settings: A grid, which maps each name to the values to try, or a list of dicts.
        seeds: How many seeds each setting gets, counted from 0, or the seeds themselves.
        folds: Cross-validate: train on each pair of `batches.folds(folds)`, in place of `validation`.
        checkpoint: A folder to save to and resume from. Runs that it holds are not trained again.
        devices: Devices to share the runs out among. Each run stays on one.

    >>> import numpy as np, optax
    >>> def build(key, rate):
    ...     return lambda w, x: ((w - x) ** 2).mean(), 0.0, optax.sgd(rate)
    >>> runs = sweep(build, [np.array([1.0, 3.0])], {"rate": [0.25, 0.5]}, epochs=2, progress=False)
    >>> [run.history["loss"] for run in runs], runs.best().settings
    ([[5.0, 2.0], [5.0, 1.0]], {'rate': 0.5})
    """
    data = _data_by_fold(batches, validation, folds)
    check_monitor(early_stopping, next(iter(data.values())).held)
    if getattr(checkpoint, "judge", None):
        raise ValueError(
            "A sweep keeps each run's best state by early_stopping=. Leave the monitor out of Checkpoints."
        )
    trials = trials_of(settings, seeds, folds)
    freeze = [freeze] if isinstance(freeze, str) else list(freeze)
    builder = Builder(build, partial(make_step, freeze=freeze, microbatches=microbatches, precision=precision))
    with placed(devices, ()) as placement, ExitStack() as stack:
        if placement.many_hosts:
            raise ValueError("A sweep runs on one host. Give each host some settings, and devices=jax.local_devices().")
        sites = [Site(device, batches) for device in placement.devices]
        work = _Sweep(builder, data, sites, (epochs, steps, every), early_stopping)
        if checkpoint is not None:
            work.saving = checkpoint if isinstance(checkpoint, Checkpoints) else Checkpoints(checkpoint)
            stack.enter_context(lock(Path(work.saving.folder).expanduser(), "Use another folder."))
        stack.enter_context(handling([signal.SIGINT, signal.SIGTERM], raise_for))
        return work.train(trials, progress)


class _Data(NamedTuple):
    batches: Iterable[Any]
    validation: Any

    @property
    def held(self) -> dict[str, Iterable[Any]]:
        """The validation sets by name."""
        if isinstance(self.validation, Mapping):
            return {str(name): each for name, each in self.validation.items()}
        return {} if self.validation is None else {"": self.validation}


def _data_by_fold(batches: Iterable[Any], validation: Any, folds: int | None) -> dict[int | None, _Data]:
    if folds is None:
        return {None: _Data(batches, validation)}
    if validation is not None:
        raise ValueError("With folds, each run is validated on its own fold. Leave out validation.")
    if not isinstance(batches, Dataset):
        raise TypeError("folds needs batches such as jn.Dataset.from_arrays((x, y)).shuffle(seed=0).batch(64).")
    return {fold: _Data(*pair) for fold, pair in enumerate(batches.folds(folds))}


class _Group(NamedTuple):
    recipe: Recipe
    trials: list[Trial]
    folder: Path | None = None


@dataclass
class _Sweep:
    builder: Builder
    data: dict[int | None, _Data]
    sites: list[Site]
    limits: tuple[int | None, int | None, int | None]
    early_stopping: EarlyStopping | None
    saving: Checkpoints | None = None
    done: dict[Trial, SweepRun] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)

    def train(self, trials: list[Trial], shown: bool) -> Runs:
        def finished() -> Runs:
            return Runs([self.done[trial] for trial in trials if trial in self.done], self.early_stopping)

        self.asked = set(trials)
        lengths = {fold: self._length(data) for fold, data in self.data.items()}
        total = None if None in lengths.values() else sum(lengths[trial.fold] or 0 for trial in trials)
        try:
            groups, seats = self._plan(trials)
            with closing(Progress(shown, 0, total)) as progress:
                spread(partial(self._train_group, progress), groups, seats, self.stop)
        except KeyboardInterrupt:
            error = Interrupted("The sweep was interrupted. This error's .runs are those that had finished.")
            vars(error).update(runs=finished())
            raise error from None
        return finished()

    def _length(self, data: _Data) -> int | None:
        """Return the steps of a run, and refuse data that only one group could read."""
        for name, batches in [("batches", data.batches), *(("validation", each) for each in data.held.values())]:
            if Feed(batches, self.sites[0].placement, resident=False, name=name).cannot_restart:
                raise ValueError(f"{name} is an iterator, which only one run could read. Pass a Dataset or a list.")
        feed = Feed(data.batches, self.sites[0].placement, resident=False)
        return Schedule.of(Run(None), feed, *self.limits).steps_left(Run(None), feed.length)

    def _plan(self, trials: list[Trial]) -> tuple[list[_Group], list[Site]]:
        """Find the groups that a checkpoint holds, and group the other trials."""
        groups, folder = list[_Group](), None
        if self.saving:
            judge = self.early_stopping
            folder = SweepFolder(
                Path(self.saving.folder).expanduser(), judge and [*vars(judge).values(), self.limits[2]]
            )
            recipes: dict[Any, Recipe] = {}
            for path, traced, held in folder.stored(trials):
                recipe = recipes.setdefault(held[0].but_for(traced), Recipe(self.builder, held[0], traced))
                groups.append(_Group(recipe, held, path))
        stored = {trial for group in groups for trial in group.trials}
        site, data = self.sites[0], next(iter(self.data.values()))
        feed = site.feed(data.batches)
        held = next((site.feed(each).first_batch(0) for each in data.held.values()), None)
        found = [
            each
            for family in grouped((t for t in trials if t not in stored), lambda trial: trial.but_for(trial.numbers))
            for each in recipes_for(
                self.builder, family, lambda t: self._start(t, feed, site)[1], feed.first_batch(0), held
            )
        ]
        needs = [bytes_computed(traced.jaxpr) + 3 * bytes_in(traced.outputs[0]) for *_, traced in found]
        seats = seats_at(self.sites, max(needs, default=0), [data.batches, *data.held.values()])
        for (recipe, sharing, traced), size in zip(found, needs, strict=True):
            # XLA's own convolutions are slow on a CPU, and far slower when stacked.
            fits = partial(site.holds, bytes_each=size) if suits_a_loop(traced.jaxpr) else lambda _: False
            for same_data in grouped(sharing, lambda trial: trial.fold):
                for group in in_groups(same_data, fits, len(seats)):
                    groups.append(_Group(recipe, group, folder and folder.add(recipe.traced, group)))
        return groups, seats

    def _start(self, trial: Trial, feed: Feed, site: Site) -> tuple[TrainStep, TrainState]:
        """Build a run from plain numbers, which `build` can check."""
        step, start = self.builder(jax.random.key(trial.seed), trial.settings)
        return step, first_run(step, start, feed, site.placement, seed=trial.seed).state

    def _train_group(self, progress: Progress, group: _Group, site: Site) -> None:
        recipe, trials, data = group.recipe, group.trials, self.data[group.trials[0].fold]
        feed, placement = site.feed(data.batches), site.placement
        steps, states = zip(*(self._start(trial, feed, site) for trial in trials), strict=True)
        members = [Member(state, placement.put(recipe.floats_of(t))) for state, t in zip(states, trials, strict=True)]
        run = Run(placement.put(Stack.of(members)))
        job = job_of(recipe, members[0], len(members), steps[0].objective, data.validation, site)
        schedule, asked, counted = Schedule.of(run, feed, *self.limits), len(self.asked.intersection(trials)), 0

        def count(step: int) -> None:
            nonlocal counted
            progress.advance((step - counted) * asked)
            counted = step

        def between_stretches(step: int) -> None:
            count(step)
            if self.stop.is_set():
                raise KeyboardInterrupt

        trainer = GroupTrainer(
            job, run, schedule, feed, placement, stopping=self.early_stopping, on_steps=between_stretches
        )
        trainer.runner = site.runner((recipe, len(trials)), job.step)
        del states, members, run
        trainer.train(self.saving and replace(self.saving, folder=group.folder), False)
        count(schedule.steps_left(Run(None), feed.length) or trainer.run.step)
        for trial, step, (state, reports, cause) in zip(trials, steps, trainer.outcome(), strict=True):
            if trial in self.asked and trial not in self.done:
                if not placement.has_room(bytes_in(state)):  # Many large results would crowd the next group out.
                    state = jax.device_get(state)
                state = state.replace(frozen=frozenset(step.frozen(state.params)))
                result = SweepRun(
                    trial.settings, trial.seed, trial.fold, state, History.of(reports), cause, step.objective
                )
                self.done[trial] = result
                progress.say(result.line())
