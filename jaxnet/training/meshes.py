"""An objective on the user's own mesh."""

from dataclasses import replace

import jax

from jaxnet.devices.placement import Placement
from jaxnet.engine.blocks import Step
from jaxnet.engine.state import TrainState
from jaxnet.engine.weights import Weights, live
from jaxnet.programs.tracing import outermost
from jaxnet.training.objective import Objective
from jaxnet.training.step import TrainStep
from jaxnet.tree import PyTree


def on_own_mesh(objective: Objective, placement: Placement, start: PyTree) -> Objective:
    """Let an objective name the Explicit axes of the user's mesh. It then sees the params split as in `start`."""
    params = live(start.params if isinstance(start, TrainState | Weights) else start)
    fn = placement.with_own_axes(objective.fn, params, batch_at=2)
    if fn is objective.fn or placement.own is None:
        return objective
    mesh = placement.own

    def init_buffers(batch: PyTree) -> PyTree:
        with jax.set_mesh(mesh) if outermost() else jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            buffers = objective.first_buffers({}, batch)
        return placement.put(buffers) if outermost() else buffers

    return replace(objective, fn=fn, init_buffers=init_buffers if objective.init_buffers else None)


def step_on_own_mesh(step: Step, placement: Placement, state: PyTree) -> Step:
    """The same for a step. Of one that `make_step` made, the optimiser stays under Auto axes."""
    if not isinstance(step, TrainStep):
        return placement.with_own_axes(step, state, batch_at=1)
    objective = on_own_mesh(step.objective, placement, state)
    return step if objective is step.objective else step.with_objective(objective)
