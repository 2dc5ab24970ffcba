"""Opening a run's checkpoint folder, with all that tells this run from another."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from jaxnet.batches import shapes_of
from jaxnet.checkpoints.arithmetic import Arithmetic
from jaxnet.checkpoints.data import Data
from jaxnet.checkpoints.folder import CheckpointFolder, Checkpoints
from jaxnet.checkpoints.identity import Identity, state_facts
from jaxnet.devices.placement import Placement
from jaxnet.engine.blocks import BlockRunner, Step
from jaxnet.engine.feed import Feed
from jaxnet.engine.schedule import Run
from jaxnet.engine.state import weights_of
from jaxnet.engine.weights import live
from jaxnet.reports.averages import by_name
from jaxnet.reports.history import EarlyStopping, Report, validation_columns
from jaxnet.training.step import TrainStep
from jaxnet.tree import PyTree


def open_folder(
    settings: Checkpoints,
    start: Run,
    step: Step,
    runner: BlockRunner,
    feed: Feed,
    validation: Mapping[str, Feed],
    early_stopping: EarlyStopping | None,
    every: int | None,
    placement: Placement,
) -> CheckpointFolder:
    """`step` is the user's own, or the `TrainStep` that `fit` made."""
    state = start.state
    facts = {f"setting {name}": value for name, value in (settings.identity or {}).items()} | state_facts(state)
    facts["early stopping"] = early_stopping and [early_stopping.monitor, early_stopping.mode]
    if judge := settings.judge:
        if early_stopping and replace(early_stopping, patience=judge.patience) != judge:
            raise ValueError(
                f"A run has one best state, but early stopping monitors {early_stopping.monitor!r} and the checkpoints "
                f"{judge.monitor!r}. Leave monitor and mode out of Checkpoints."
            )
        facts["monitor"] = [judge.monitor, judge.mode]
    data = [Data("data", feed, start.epoch)]
    data += [Data(f"validation data {name}".strip(), each, 0) for name, each in validation.items()]
    arithmetic = None
    if settings.identity is None:
        block = feed.block_at(start.epoch, 0)
        assert block is not None
        runner.prepare(state, block)  # It compiles while the run is described.
        arithmetic = Arithmetic(
            start=state,
            batches={each.name: shapes_of(each.first_batch()) for each in data},
            results=partial(_results, step),
            optimizer=step.optimizer if isinstance(step, TrainStep) else None,
            trial=cache(partial(runner.trial, state, block)),
            step=partial(runner.run, block=block, start=0, stop=1),
            placement=placement,
        )
    identity = Identity(facts, state, data, arithmetic, every if early_stopping else None)
    return CheckpointFolder(settings, identity, placement, _frozen_in(state, step))


def _frozen_in(state: PyTree, step: Step) -> set[str]:
    """Name the frozen params as a checkpoint does. Lookahead keeps two sets of them."""
    if not isinstance(step, TrainStep):
        return set()
    roots = ["params"] if live(state.params) is state.params else ["params/fast", "params/slow"]
    return {f"{root}/{path}".rstrip("/") for root in roots for path in step.frozen(state.params)}


def _results(step: Step, state: PyTree, batches: Mapping[str, PyTree]) -> tuple[PyTree, dict[str, Any]]:
    if not isinstance(step, TrainStep):
        state, metrics = step(state, batches["data"])
        return state, by_name(metrics)
    scores: dict[str, Any] = {}
    for data in batches.keys() - {"data"}:
        _, (_, found) = step.objective.at(state.step)(*weights_of(state), batches[data], state.key, False)
        scores |= validation_columns(data.removeprefix("validation data").strip(), by_name(found))
    state, metrics = step.with_weights(state, batches["data"])
    return state, by_name(metrics) | scores


def stops_at(early_stopping: EarlyStopping, reports: list[Report]) -> float:
    """Return the step at which these reports would have ended a run."""
    best, since_best = math.inf, 0
    for report in reports:
        badness = early_stopping.badness(report)
        best, since_best = (badness, 0) if badness < best else (best, since_best + 1)
        if since_best >= early_stopping.patience:
            return report["step"]
    return math.inf
