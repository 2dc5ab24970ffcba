"""`sweep`."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxnet.batches import bytes_in
from jaxnet.checkpoints.folder import Checkpoints, lock
from jaxnet.devices.placement import Devices, placed
from jaxnet.engine.feed import Feed
from jaxnet.engine.schedule import Run, Schedule
from jaxnet.engine.stops import Interrupted, handling, raise_for
from jaxnet.pipeline import Dataset
from jaxnet.reports.history import EarlyStopping, History
from jaxnet.reports.progress import Progress
from jaxnet.training.fitting import check_monitor
from jaxnet.training.step import make_step
from jaxnet.training.sweeps.folder import SweepFolder
from jaxnet.training.sweeps.groups import GroupTrainer, Stack
from jaxnet.training.sweeps.jobs import job_of
from jaxnet.training.sweeps.planning import Data, Group, plan
from jaxnet.training.sweeps.results import Runs, SweepRun
from jaxnet.training.sweeps.sharing import Build, Builder, Member
from jaxnet.training.sweeps.sites import Site, spread
from jaxnet.training.sweeps.trials import Settings, Trial, trials_of
from jaxnet.training.trainer import CheckpointSetting
from jaxnet.tree import map_named, named_leaves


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
    saving = checkpoint if isinstance(checkpoint, Checkpoints | None) else Checkpoints(checkpoint)
    if saving and saving.judge:
        raise ValueError("A sweep keeps each run's best state by early_stopping=. Leave out Checkpoints' monitor.")
    freeze = [freeze] if isinstance(freeze, str) else list(freeze)
    builder = Builder(build, partial(make_step, freeze=freeze, microbatches=microbatches, precision=precision))
    trials = trials_of(settings, seeds, folds)
    with placed(devices, ()) as placement, ExitStack() as stack:
        if placement.many_hosts:
            raise ValueError("A sweep runs on one host. Give each host some settings, and devices=jax.local_devices().")
        sites, folder = [Site(device, batches) for device in placement.devices], None
        work = _Sweep(
            data, partial(Schedule.of, epochs=epochs, steps=steps, every=every), early_stopping, saving, trials
        )
        lengths = [work.length(sites[0].feed(data[trial.fold].batches)) for trial in work.asked]
        if saving:
            folder = SweepFolder(Path(saving.folder).expanduser(), early_stopping and [*astuple(early_stopping), every])
            stack.enter_context(lock(folder.path, "Use another folder."))
        stack.enter_context(handling([signal.SIGINT, signal.SIGTERM], raise_for))
        try:
            groups, seats = plan(builder, list(work.asked), data[trials[0].fold], sites, folder)
            with closing(Progress(progress, 0, sum(lengths) or None)) as bar:
                spread(partial(work.train, bar), groups, seats, work.stop)
        except KeyboardInterrupt:
            error = Interrupted("The sweep was interrupted. This error's .runs are those that had finished.")
            vars(error).update(runs=work.finished())
            raise error from None
        return work.finished()


def _data_by_fold(batches: Iterable[Any], validation: Any, folds: int | None) -> dict[int | None, Data]:
    if folds is None:
        data = Data(batches, validation)
        if any(isinstance(each, Iterator) for each in (batches, *data.held.values())):
            raise ValueError("A sweep's data is an iterator, which only one run could read. Pass a Dataset or a list.")
        return {None: data}
    if validation is not None:
        raise ValueError("With folds, each run is validated on its own fold. Leave out validation.")
    if not isinstance(batches, Dataset):
        raise TypeError("folds needs batches such as jn.Dataset.from_arrays((x, y)).shuffle(seed=0).batch(64).")
    return {fold: Data(*pair) for fold, pair in enumerate(batches.folds(folds))}


class _Sweep:
    """What the groups of a sweep have in common, and the runs that they have finished."""

    def __init__(
        self,
        data: dict[int | None, Data],
        schedule: Callable[[Run, Feed], Schedule],
        early_stopping: EarlyStopping | None,
        saving: Checkpoints | None,
        trials: list[Trial],
    ) -> None:
        self.data, self.schedule, self.early_stopping, self.saving = data, schedule, early_stopping, saving
        first: dict[Any, Trial] = {}  # A random search may draw a setting twice. It is trained once.
        self.trials = [first.setdefault((trial.but_for(()), trial.fold), trial) for trial in trials]
        self.asked = dict[Trial, SweepRun | None].fromkeys(self.trials)
        self.stop = threading.Event()

    def finished(self) -> Runs:
        return Runs([run for trial in self.trials if (run := self.asked[trial])], self.early_stopping)

    def length(self, feed: Feed) -> int:
        """Return the number of steps in a run, or 0 if that is not known."""
        return self.schedule(Run(None), feed).steps_left(Run(None), feed.length) or 0

    def train(self, progress: Progress, group: Group, site: Site) -> None:
        (recipe, trials, folder), placement = group, site.placement
        data = self.data[trials[0].fold]
        feed = site.feed(data.batches)
        steps, states = zip(*(recipe.builder.start(trial, feed, placement) for trial in trials), strict=True)
        frozen = frozenset(steps[0].frozen(states[0].params))
        # Runs can then share the frozen arrays that `build` closes over, in place of a copy each.
        bases = [{path: leaf for path, leaf in named_leaves(state.params) if path in frozen} for state in states]
        members = [Member(state, placement.put(recipe.floats_of(t))) for state, t in zip(states, trials, strict=True)]
        job = job_of(recipe, members[0], len(members), steps[0].objective, data.validation, site)
        run, counted = Run(placement.put(Stack.of(members))), 0

        def count(step: int) -> None:
            nonlocal counted
            progress.advance((step - counted) * len(self.asked.keys() & trials))
            counted = step

        def between_stretches(step: int) -> None:
            count(step)
            if self.stop.is_set():
                raise KeyboardInterrupt

        schedule = self.schedule(run, feed)
        trainer = GroupTrainer(job, run, schedule, feed, placement, self.early_stopping, between_stretches)
        trainer.runner = site.runner((recipe, len(trials)), job.step)
        del states, members, run  # or the first states would take up memory until the end
        trainer.train(replace(self.saving, folder=folder) if self.saving and folder else None, False)
        count(self.length(feed) or trainer.run.step)
        for trial, step, base, (state, reports, cause) in zip(trials, steps, bases, trainer.outcome(), strict=True):
            if trial in self.asked and not self.asked[trial]:
                if not placement.has_room(bytes_in(state)):  # Many large results would crowd the next group out.
                    state = jax.device_get(state)
                state = state.replace(params=map_named(base.get, state.params), frozen=frozen)
                result = SweepRun(
                    trial.settings, trial.seed, trial.fold, state, History.of(reports), cause, step.objective
                )
                self.asked[trial] = result
                progress.say(result.line())
