"""Running an objective without training it, with exact averages."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.devices.placement import Devices, Placement, placed
from jaxnet.engine.blocks import BLOCK_SECONDS, BlockRunner
from jaxnet.engine.diagnosis import batch_on_host, cause_in_batch
from jaxnet.engine.feed import Block, Feed
from jaxnet.engine.state import updates_in, weights_of
from jaxnet.pipeline import Dataset
from jaxnet.reports.averages import Collected, Totals, by_name, weighted
from jaxnet.reports.history import Report
from jaxnet.training.meshes import on_own_mesh
from jaxnet.training.objective import Metrics, Objective, PlainLoss, as_objective
from jaxnet.training.shortcut import by_shortcut
from jaxnet.tree import PyTree


class _Carry(NamedTuple):
    params: PyTree
    buffers: PyTree
    step: Any
    updates: Any = None


class Evaluator:
    """Evaluates one objective on the same batches again and again, tracing it once."""

    def __init__(
        self,
        objective: Objective,
        batches: Iterable[Any],
        placement: Placement,
        name: str,
        *,
        train: bool = False,
        runs: int | None = None,
    ) -> None:
        """With `train`, the objective runs in training mode and hands its buffers on. `runs` is as for `Totals`."""
        self.feed = Feed(batches, placement, resident=False, name=name)
        if self.feed.length == math.inf:
            raise ValueError(f"{name} is endless, so it cannot be evaluated. Add .take(n), or leave out repeat().")
        if objective.supervised:
            self.feed.require_batches()
        self.feed.first_batch(0)
        self._objective, self._placement, self._train, self._runs = objective, placement, train, runs
        self.runner = BlockRunner(self.step, placement)

    def step(self, carry: _Carry, batch: PyTree) -> tuple[_Carry, Metrics]:
        # The same noise at every evaluation keeps two scores comparable.
        key = jax.random.fold_in(jax.random.key(0), carry.step)
        buffers, metrics = self.score(carry, batch, key)
        return carry._replace(buffers=buffers if self._train else carry.buffers, step=carry.step + 1), metrics

    def score(self, carry: _Carry, batch: PyTree, key: jax.Array) -> tuple[PyTree, Metrics]:
        return self._objective.at(carry.updates)(*carry[:2], batch, key, self._train)[1]

    def last_buffers(self, params: PyTree, buffers: PyTree) -> PyTree:
        for carry, *_ in self._stretches(_Carry(params, buffers, np.int32(0))):
            buffers = carry.buffers
        return buffers

    def __call__(self, state_or_params: PyTree, buffers: PyTree = None) -> Report:
        first = _Carry(*weights_of(state_or_params, buffers), np.int32(0), updates_in(state_or_params))
        if (report := _report((stretch[1:] for stretch in self._stretches(first)), self._runs)) is None:
            raise self.feed.empty()
        return report

    def _stretches(self, carry: _Carry) -> Iterator[tuple[_Carry, Metrics, int, int]]:
        carry, offset, explained = self._placement.put(carry), 0, False
        with closing(self.feed.blocks(0)) as blocks:
            for block in blocks:
                start = 0
                while start < block.count:
                    stop = block.count
                    if not self._placement.many_hosts:  # There, hosts must cut alike.
                        stop = min(stop, start + self.runner.steps_within(BLOCK_SECONDS, carry, block))
                    carry, metrics = self.runner.run(carry, block, start, stop)
                    if not explained and (bad := _first_nan(metrics)) is not None:
                        self._explain(carry, block, start + bad, offset + start + bad)
                        explained = True
                    yield carry, metrics, stop - start, self.feed.weight_of(block, metrics)
                    start = stop
                offset += block.count

    def _explain(self, carry: _Carry, block: Block, index: int, offset: int) -> None:
        """Raise if the data is to blame for a NaN. One that comes from the model is a result like any other."""
        if cause := cause_in_batch(self.step, carry, batch_on_host(block, index), self.feed.row_numbers(0, offset)):
            raise ValueError(f"Batch {offset} of {self.feed.name} gave NaN. {cause}")


def _report(stretches: Iterable[tuple[Metrics, int, int]], runs: int | None = None) -> Report | None:
    """Add up stretches, each of metrics with an entry per step, the number of steps, and the rows of a batch."""
    totals, collected = Totals(runs=runs), dict[str, list[Collected]]()
    for metrics, steps, rows in stretches:
        for name in [name for name, metric in metrics.items() if isinstance(metric, Collected)]:
            collected.setdefault(name, []).append(metrics.pop(name))
        totals = totals.add(metrics, steps, rows)
    return totals.means() | {name: _finish(parts) for name, parts in collected.items()} if totals.steps else None


def _first_nan(metrics: Metrics) -> int | None:
    values = [m.rows[0] if isinstance(m, Collected) else weighted(m, 1).value for m in metrics.values()]
    # A maximum is NaN if any value is.
    bad = [np.flatnonzero(np.isnan(x.reshape(len(x), -1).max(1, initial=0))) for x in jax.tree.leaves(values)]
    return min((int(steps[0]) for steps in bad if steps.size), default=None)


def _finish(parts: list[Collected]) -> Any:
    def join(*stretches: np.ndarray) -> np.ndarray:
        if len(shapes := {stretch.shape[2:] for stretch in stretches}) > 1:
            raise ValueError(f"Examples of shapes {sorted(shapes)} do not join into one array. Pad all batches alike.")
        return np.concatenate([batch for stretch in stretches for batch in stretch])

    return parts[0].finish(*jax.tree.map(join, *(part.rows for part in parts)))


def evaluate(
    objective: Objective | PlainLoss,
    state: PyTree,
    batches: Iterable[Any],
    *,
    buffers: PyTree = None,
    devices: Devices = None,
) -> Report:
    """Return the loss and each metric in inference mode, averaged over examples whatever the batch sizes.

    `state` is a `TrainState`, `Weights`, or params with `buffers` if the model has any.

    >>> evaluate(lambda w, x: (w * x).mean(), 1.0, [np.zeros(3), np.array([8.0])])
    {'loss': 2.0}
    """
    with placed(devices, state) as placement:
        objective = on_own_mesh(as_objective(objective), placement, state)
        if isinstance(batches, list) or (isinstance(batches, Dataset) and not batches.unbatched):
            each, count = (
                (batches, len(batches)) if isinstance(batches, list) else (batches.epoch(0), batches.cardinality)
            )
            found = by_shortcut(objective.fn, weights_of(state, buffers), each, count or math.inf, placement) or []
            if report := _report((by_name(jax.tree.map(lambda x: x[None], one)), 1, rows) for one, rows in found):
                return report
        return Evaluator(objective, batches, placement, "batches")(state, buffers)
