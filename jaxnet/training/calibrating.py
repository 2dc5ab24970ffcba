"""Measuring running statistics for params that have none of their own, such as averaged ones."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.devices.placement import placed
from jaxnet.engine.state import TrainState, updates_in, weights_of
from jaxnet.engine.weights import Weights, live, statistics_in
from jaxnet.training.ema import average_in, frozen_in, moving_statistics
from jaxnet.training.evaluation import Evaluator
from jaxnet.training.freezing import marked, unmarked, with_frozen
from jaxnet.training.meshes import on_own_mesh
from jaxnet.training.objective import Objective
from jaxnet.training.statistics import holds_statistics
from jaxnet.tree import FrozenBuffers, PyTree, named_leaves, select


def measure_statistics(objective: Objective, weights: PyTree, batches: Iterable[Any]) -> Weights:
    """Return weights or bare params with BatchNorm's statistics measured anew, in a pass over `batches`."""
    return _measured(objective.at(updates_in(weights)), Weights(*weights_of(weights)), batches, set())


def averaged_weights(
    objective: Objective, state: TrainState, batches: Iterable[Any], *, freeze: str | Iterable[str] | None = None
) -> Weights:
    """Return the average kept by `with_ema`, lookahead or a schedule-free optimiser, with statistics that fit it.

    Those are measured in a pass over `batches`, which should be training data. Frozen layers keep theirs. `freeze`
    says which those were, as it did to `fit`, for a state that does not show it.
    """
    weights = Weights(average_in(state), state.buffers)
    if not statistics_in(state.buffers):
        return weights
    frozen = frozen_in(state) if freeze is None else select(weights.params, freeze)
    if frozen is None:
        _refuse_doubt(state, weights.params)
    return _measured(objective.at(state.step), weights, batches, frozen or set())


def _refuse_doubt(state: TrainState, average: PyTree) -> None:
    """Params that never moved may have been frozen with their statistics, or held by the optimiser without them."""
    same = jax.tree.map(lambda a, b: jnp.allclose(a, b, rtol=1e-6, atol=0), average, live(state.params))
    moving = moving_statistics(state, {path for path, flag in named_leaves(same) if flag})
    if doubtful := [path for path in statistics_in(state.buffers) if path not in moving]:
        raise ValueError(
            f"The params beside {doubtful[0]} equal their average, and this state does not show whether they were "
            "frozen with their statistics. Pass the freeze= that it was trained with, or freeze=() if it had none."
        )


def _measured(objective: Objective, weights: Weights, batches: Iterable[Any], frozen: set[str]) -> Weights:
    def forget(node: PyTree) -> PyTree:
        stale = holds_statistics(node) and not isinstance(node, FrozenBuffers)
        return {**node, "count": jnp.zeros_like(node["count"])} if stale else node

    with placed(None, weights) as placement:
        objective = on_own_mesh(objective, placement, weights)
        runner = Evaluator(with_frozen(objective, frozen), batches, placement, "batches", train=True)
        buffers = objective.first_buffers(weights.buffers, runner.feed.first_batch(0))
        buffers = jax.tree.map(forget, marked(buffers, weights.params, frozen), is_leaf=holds_statistics)
        return weights._replace(buffers=placement.handed_back(runner.last_buffers(weights.params, unmarked(buffers))))
