"""A model's params together with the buffers that belong to them."""

from typing import NamedTuple

import jax
import optax

from jaxnet.tree import PyTree, named_leaves, nodes_of


class Weights(NamedTuple):
    """All that a model has learned. `fit`, `evaluate`, `predict`, `export` and `restore` take it in place of params."""

    params: PyTree
    buffers: PyTree


def statistics_in(buffers: PyTree) -> list[str]:
    """Return the paths of running statistics, which fit only the params that they were measured with."""
    return [path for path, _ in named_leaves(buffers) if {"variance", "var"} & set(path.split("/"))]


def live(params: PyTree) -> PyTree:
    """Return the params at which gradients are taken. Lookahead keeps two sets."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def smoothed(params: PyTree, opt_state: optax.OptState) -> PyTree:
    """Return the average at which lookahead and schedule-free optimisers are meant to be scored, or else `params`."""
    if isinstance(params, optax.LookaheadParams):
        return params.slow
    for _, state in nodes_of(opt_state, optax.contrib.ScheduleFreeState):

        def average(param: jax.Array, z: jax.Array, state: PyTree = state) -> PyTree:
            if isinstance(z, optax.MaskedNode) or z.shape != param.shape:  # Another optimiser's leaf, or a frozen one.
                return param
            return jax.tree.leaves(optax.contrib.schedule_free_eval_params(state._replace(z=z), param))[0]

        params = optax.tree.cast_like(jax.tree.map(average, params, state.z), params)
    return params
