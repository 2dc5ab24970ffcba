"""Keeping some parameters, and the statistics that belong to them, as they are."""

from dataclasses import replace

import jax

from jaxnet.training.objective import Objective, Result
from jaxnet.tree import FrozenBuffers, PyTree, map_named, named_leaves


def with_frozen(objective: Objective, frozen: set[str]) -> Objective:
    """Stop gradients at the `frozen` paths, and tell wholly frozen layers to keep their buffers."""

    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool) -> Result:
        params = keep_frozen(frozen, jax.lax.stop_gradient(params), params)
        marked = _mark(buffers, "", {path: path in frozen for path, _ in named_leaves(params)}, False)
        loss, (buffers, metrics) = objective(params, marked, batch, key, train)
        return loss, (jax.tree.map(_unmark, buffers, is_leaf=lambda node: isinstance(node, FrozenBuffers)), metrics)

    return replace(objective, fn=fn)


def keep_frozen(frozen: set[str], old: PyTree, new: PyTree) -> PyTree:
    return map_named(lambda path, before, after: before if path in frozen else after, old, new)


def _mark(buffers: PyTree, prefix: str, is_frozen: dict[str, bool], parent_frozen: bool) -> PyTree:
    if type(buffers) is not dict or not buffers:
        return buffers
    own = [flag for path, flag in is_frozen.items() if path.startswith(prefix)]
    frozen = all(own) if own else parent_frozen
    if any(isinstance(child, dict) for child in buffers.values()):
        return {name: _mark(child, f"{prefix}{name}/", is_frozen, frozen) for name, child in buffers.items()}
    return FrozenBuffers(buffers) if frozen else buffers


def _unmark(node: PyTree) -> PyTree:
    return dict(node) if isinstance(node, FrozenBuffers) else node
