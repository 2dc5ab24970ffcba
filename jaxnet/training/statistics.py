"""Refusing a run in which running statistics would never see data."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxnet.training.freezing import marked
from jaxnet.training.objective import Objective
from jaxnet.tree import FrozenBuffers, PyTree, joined, named_leaves, nodes_of


def refuse_blank_statistics(buffers: PyTree, params: PyTree, frozen: set[str]) -> None:
    for path, node in nodes_of(marked(buffers, params, frozen), FrozenBuffers):
        if is_blank(node):
            raise ValueError(
                f"{path or 'The model'} is frozen, but its running statistics have seen no data. Start from "
                "state.weights, which holds the params with their statistics, and save and restore that. For params "
                "alone, start from jn.measure_statistics(objective, params, batches)."
            )


def refuse_stale_statistics(model: Any, buffers: PyTree, params: PyTree, frozen: set[str]) -> None:
    """Refuse to freeze a pretrained model's first statistics along with params that have been trained since."""
    kept = nodes_of(marked(buffers, params, frozen), FrozenBuffers)
    stale = set(_stale_in(model, params, "") if kept else ())
    for path, _ in kept:
        if path in stale:
            raise ValueError(
                f"{path} is frozen and has been trained, but would get the statistics of the published model. Start "
                "from state.weights, which holds the params with their statistics. To use the published ones all the "
                "same, pass buffers=model.init_buffers(x)."
            )


def _stale_in(layer: Any, params: PyTree, path: str) -> Iterator[str]:
    if hasattr(layer, "stale_statistics"):
        yield from (joined(path, own) for own in layer.stale_statistics(params))
    elif hasattr(layer, "layer"):  # such as `Remat`
        yield from _stale_in(layer.layer, params, path)
    elif isinstance(children := getattr(layer, "children", None), tuple) and isinstance(params, dict):
        for name, child in children:
            yield from _stale_in(child, params.get(name), joined(path, name))


def refuse_dropped_statistics(
    objective: Objective, params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array
) -> None:
    """Refuse an objective that hands back the blank statistics that it was given."""

    def counts(buffers: PyTree) -> list[jax.Array]:
        return [node["count"] for path, node in named_leaves(buffers, holds_statistics) if path in blank]

    def check(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array) -> None:
        if list(map(id, counts(buffers))) == list(map(id, counts(objective(params, buffers, batch, key, True)[1][0]))):
            raise ValueError(
                f"The objective never updates the running statistics of {blank[0] or 'the model'}, which have seen no "
                "data. Call model.forward with train=train, and return the buffers that it returns."
            )

    if blank := [path for path, node in named_leaves(buffers, holds_statistics) if is_blank(node)]:
        jax.eval_shape(check, params, buffers, batch, key)


def holds_statistics(node: PyTree) -> bool:
    """Tell whether these are a BatchNorm's buffers, whose `count` is the weight of the data that they have seen."""
    return isinstance(node, dict) and node.keys() == {"mean", "variance", "count"}


def is_blank(node: PyTree) -> bool:
    return holds_statistics(node) and not np.any(node["count"])
