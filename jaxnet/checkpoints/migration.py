"""Fitting a stored state to one that keeps other moments.

Earlier versions of jaxnet kept whole moments for frozen leaves, where a state now has a scalar stand-in.
"""

from collections.abc import Mapping

import jax
import numpy as np

from jaxnet.checkpoints.tensors import Spec
from jaxnet.engine.moments import moments_in
from jaxnet.tree import PyTree, map_named


def as_stored(like: PyTree, specs: Mapping[str, Spec]) -> PyTree:
    """Return `like` with the shape of a whole moment for each stand-in of which a file holds the whole."""
    params = moments_in(like)

    def stored(path: str, leaf: jax.Array) -> jax.Array | jax.ShapeDtypeStruct:
        if path in params and path in specs and np.shape(leaf) == () != specs[path].shape == np.shape(params[path]):
            return jax.ShapeDtypeStruct(specs[path].shape, leaf.dtype, sharding=placement_of(params[path]))
        return leaf

    return map_named(stored, like)


def placement_of(like: PyTree) -> jax.sharding.Sharding | None:
    return getattr(like, "sharding", None) if getattr(like, "committed", True) else None
