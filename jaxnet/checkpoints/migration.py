"""Fitting a stored state to one that keeps other moments.

Earlier versions of jaxnet kept whole moments for frozen leaves, where a state now has a scalar stand-in.
"""

from collections.abc import Mapping

import jax
import numpy as np

from jaxnet.checkpoints.tensors import Spec
from jaxnet.engine.moments import moments_in, spared, with_moments
from jaxnet.engine.state import TrainState
from jaxnet.tree import PyTree, map_named, named_leaves


def as_stored(like: PyTree, specs: Mapping[str, Spec]) -> PyTree:
    """Return `like` with the stored shape for each moment that is whole on one side and a stand-in on the other."""
    params = moments_in(like)

    def stored(path: str, leaf: jax.Array) -> jax.Array | jax.ShapeDtypeStruct:
        if path not in params or path not in specs or (shape := specs[path].shape) == leaf.shape:
            return leaf
        if {shape, leaf.shape} != {(), params[path].shape}:
            return leaf
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=placement_of(params[path]) if shape else None)

    return map_named(stored, like)


def as_asked(tree: PyTree, like: PyTree) -> PyTree:
    """Make whole the moments that are whole in `like`. A state still tells which params had stand-ins."""

    def whole(found: PyTree, asked: PyTree) -> PyTree:
        if not isinstance(asked, TrainState):
            return found
        opt_state = with_moments(found.opt_state, found.params, but=spared(asked.opt_state, asked.params))
        return found.replace(opt_state=opt_state, frozen=frozenset(spared(found.opt_state, found.params)) or None)

    return jax.tree.map(whole, tree, like, is_leaf=lambda node: isinstance(node, TrainState))


def stand_ins_of(state: PyTree) -> dict[str, np.ndarray]:
    """Copy a state's stand-ins, by path, so that they outlive it."""
    moments = moments_in(state)
    return {path: np.array(leaf) for path, leaf in named_leaves(state) if path in moments and not leaf.shape}


def placement_of(like: PyTree) -> jax.sharding.Sharding | None:
    return getattr(like, "sharding", None) if getattr(like, "committed", True) else None
