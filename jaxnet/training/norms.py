"""Norms of gradients, updates and weights, which an optimiser notes and the step reports."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnet.dtypes import widened
from jaxnet.engine.weights import live
from jaxnet.tree import PyTree, is_under, joined, named_leaves, nodes_of, outermost

_KINDS = ("grad_norm", "update_norm", "weight_norm")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormsState:
    """`squares` is `(kinds, leaves)`. It holds the floats' bits, since a NaN in a state would pass for a divergence."""

    inner: optax.OptState
    squares: jax.Array
    leaves: tuple[str, ...] = field(metadata={"static": True})
    groups: tuple[str, ...] = field(metadata={"static": True})


def with_norms(
    optimizer: optax.GradientTransformation, where: str | Iterable[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that steps report `grad_norm`, `update_norm` and `weight_norm`. It changes no update.

    `where` adds them for the outermost paths that each pattern matches, as in `grad_norm/block_0`.
    """
    inner, patterns = optax.with_extra_args_support(optimizer), [where] if isinstance(where, str) else list(where)

    def init(params: PyTree) -> NormsState:
        leaves = tuple(path for path, _ in named_leaves(live(params)))
        paths = (path for leaf in leaves for path in accumulate(leaf.split("/"), joined))
        groups = tuple(outermost(paths, patterns) if patterns else ())
        return NormsState(inner.init(params), jnp.zeros((len(_KINDS), len(leaves)), jnp.int32), leaves, groups)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError("with_norms needs the params. Call optimizer.update(grads, state, params).")
        updates, inner_state = inner.update(grads, state.inner, params, **extra)
        trees = (jax.tree.leaves(live(tree)) for tree in (grads, updates, params))
        squares = jnp.array([[(abs(widened(leaf)) ** 2).sum() for leaf in tree] for tree in trees], jnp.float32)
        return updates, replace(state, inner=inner_state, squares=squares.view(jnp.int32))

    return optax.GradientTransformationExtraArgs(init, update)


def norms_in(opt_state: optax.OptState, frozen: Container[str]) -> dict[str, jax.Array]:
    """Return the norms of the update that gave `opt_state`, over the leaves that train."""
    norms: dict[str, jax.Array] = {}
    for number, (_, state) in enumerate(nodes_of(opt_state, NormsState)):
        for group in ("", *state.groups):
            chosen = np.array([leaf not in frozen and (not group or is_under(leaf, group)) for leaf in state.leaves])
            found = jnp.sqrt(state.squares.view(jnp.float32).sum(1, where=chosen[None]))
            suffix = (f"_{number}" if number else "") + (f"/{group}" if group else "")
            norms |= {kind + suffix: norm for kind, norm in zip(_KINDS, found, strict=True) if chosen.any()}
    return norms
