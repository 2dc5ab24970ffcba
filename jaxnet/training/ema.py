"""An exponential moving average of the weights, kept in the optimiser's state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxnet.dtypes import widened
from jaxnet.engine.moments import spared
from jaxnet.engine.state import TrainState
from jaxnet.engine.weights import live, smoothed, statistics_in
from jaxnet.training.freezing import marked
from jaxnet.tree import FrozenBuffers, PyTree, nodes_of


class AveragedState(NamedTuple):
    """`average` is over the weights after the first `steps - 1` updates.

    It runs one update behind because only then does an optimiser see the weights as they really became.
    """

    inner: optax.OptState
    average: PyTree
    steps: jax.Array
    decay: jax.Array

    def including(self, params: PyTree) -> PyTree:
        # At this rate the weights of all terms sum to 1 from the first on, so no starting value leaves a trace.
        rate = (1 - self.decay) / (1 - self.decay ** jnp.maximum(self.steps, 1))

        def moved(average: jax.Array, param: jax.Array) -> jax.Array:
            return average + rate * (param - average) if average.shape == param.shape else param  # or it is frozen

        return jax.tree.map(moved, self.average, params)


def with_ema(optimizer: optax.GradientTransformation, decay: float = 0.999) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that it also averages the weights after each update. See `averaged_weights`."""
    if not 0 <= decay < 1:
        raise ValueError(f"decay must be at least 0 and below 1, but got {decay}.")
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> AveragedState:
        return AveragedState(inner.init(params), jax.tree.map(widened, params), jnp.int32(0), jnp.float32(decay))

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, AveragedState]:
        updates, inner_state = inner.update(updates, state.inner, params, **extra)
        return updates, AveragedState(inner_state, state.including(params), state.steps + 1, state.decay)

    return optax.GradientTransformationExtraArgs(init, update)


def ema_params(state: TrainState) -> PyTree:
    """Return the averaged params of a state trained under `with_ema`, unless they need statistics of their own."""
    average = average_in(state)
    if stale := moving_statistics(state, frozen_in(state) or set()):
        raise ValueError(
            f"The statistic {stale[0]} was measured with the live params, and does not fit their average. "
            "jn.averaged_weights(objective, state, batches) returns the average with statistics of its own."
        )
    return average


def average_in(state: TrainState) -> PyTree:
    for _, node in nodes_of(state.opt_state, AveragedState):
        return live(optax.tree.cast_like(node.including(state.params), state.params))
    if (average := smoothed(state.params, state.opt_state)) is state.params:
        raise ValueError("This state holds no average. Train it with jn.with_ema(optimizer).")
    return average


def frozen_in(state: TrainState) -> set[str] | None:
    """Return the paths of the params that were frozen, if the state tells. Stand-ins for moments outlast a file."""
    return set(state.frozen) if state.frozen is not None else spared(state.opt_state, state.params) or None


def moving_statistics(state: TrainState, frozen: set[str]) -> list[str]:
    """Return the paths of the statistics that training moves while the `frozen` params stay."""
    buffers = marked(state.buffers, live(state.params), frozen)
    still = tuple(f"{path}/".lstrip("/") for path, _ in nodes_of(buffers, FrozenBuffers))
    return [path for path in statistics_in(state.buffers) if not path.startswith(still)]
