"""Everything that training changes, as one pytree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnet.devices.placement import owned
from jaxnet.dtypes import is_key, narrow
from jaxnet.engine.weights import Weights, live, smoothed, statistics_in
from jaxnet.tree import PyTree


@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """The state of a training run. Pass it to `fit` to go on.

    Attributes:
        params: What is learned.
        buffers: What is updated but not learned, such as BatchNorm's statistics.
        opt_state: The optimiser's moments and counts.
        step: The number of updates so far.
        key: The run's random key. Each step folds its number into it.
        epoch: The pass over the data that comes next, or is under way.
        offset: The number of batches already taken from that pass.
        frozen: The paths that were frozen, or None if that is not known. It is no part of the pytree.
    """

    params: PyTree
    buffers: PyTree
    opt_state: optax.OptState
    step: jax.Array
    key: jax.Array
    epoch: jax.Array
    offset: jax.Array
    frozen: frozenset[str] | None = None

    @classmethod
    def create(
        cls,
        params: PyTree,
        optimizer: optax.GradientTransformation,
        buffers: PyTree = None,
        seed: int | jax.Array = 0,
    ) -> "TrainState":
        """Make the state at step 0. `params` may be `Weights`, and `seed` an integer or a random key."""
        if not hasattr(optimizer, "init"):
            raise TypeError(f"optimizer must be an Optax optimiser such as optax.adam(1e-3), but got {optimizer!r}.")
        if isinstance(params, Weights):
            params, buffers = weights_of(params, buffers)
        params, buffers = jax.tree.map(_on_a_device, narrow((params, {} if buffers is None else buffers)))
        step, epoch, offset = (jax.device_put(np.int32(0)) for _ in range(3))
        return cls(params, buffers, optimizer.init(params), step, _as_key(seed), epoch, offset)

    @property
    def weights(self) -> Weights:
        """The params and buffers to score or save.

        Under lookahead or a schedule-free optimiser the params are its average, unless the model has running
        statistics. Those fit only the live params, and `averaged_weights` measures them for the average.
        """
        params = live(self.params) if statistics_in(self.buffers) else smoothed(self.params, self.opt_state)
        return Weights(params, self.buffers)

    def replace(self, **changes: Any) -> "TrainState":
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        params, buffers = (sum(np.size(leaf) for leaf in jax.tree.leaves(t)) for t in (self.params, self.buffers))
        return f"TrainState(step={self.step}, {params:,} params" + (f", {buffers:,} buffered)" if buffers else ")")


jax.tree_util.register_dataclass(
    TrainState, [field.name for field in dataclasses.fields(TrainState)][:-1], [], ["frozen"]
)


def _on_a_device(leaf: Any) -> jax.Array:
    # `device_put` refuses an array that lies on many hosts.
    return owned(leaf) if isinstance(leaf, jax.Array) else jax.device_put(owned(leaf))


def _as_key(seed: int | jax.Array) -> jax.Array:
    if is_key(seed):
        return jnp.asarray(seed)
    return jax.random.wrap_key_data(jnp.asarray(seed)) if np.ndim(seed) else jax.random.key(seed)


def updates_in(state_or_params: PyTree) -> jax.Array | None:
    return state_or_params.step if isinstance(state_or_params, TrainState) else None


def weights_of(state_or_params: PyTree, buffers: PyTree = None) -> tuple[PyTree, PyTree]:
    """Return the params and buffers to run a model with. Given `buffers` take the place of a state's."""
    weights = state_or_params.weights if isinstance(state_or_params, TrainState) else state_or_params
    params, own = weights if isinstance(weights, Weights) else (weights, {})
    return params, own if buffers is None else buffers
