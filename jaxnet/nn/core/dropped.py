"""The masks that a `Masked` finds within a user's own `forward`, which gets only plain arrays back from it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from jaxnet.nn.core import masks
from jaxnet.nn.core.checks import fault
from jaxnet.nn.core.layer import Layer, declares
from jaxnet.programs.tracing import tracing
from jaxnet.tree import PyTree

_dropped = ContextVar[list[tuple[Any, masks.Mask]]]("dropped")


def note_dropped(x: PyTree, y: PyTree) -> None:
    """Note the masks that a container is about to take off its output `y`, unless its caller gave it masks in `x`."""
    if not masks.distinct_masks(x):
        _dropped.get([]).extend((tracing(), mask) for mask in masks.distinct_masks(y))


def with_dropped(layer: Layer, forward: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
    """Call a layer's `forward`, and put a mask that was dropped within it back on the output, or else refuse."""
    dropped: list[tuple[Any, masks.Mask]] = []
    token = _dropped.set(dropped)
    try:
        y, buffers = forward()
    finally:
        _dropped.reset(token)
    if not dropped or masks.distinct_masks(y):
        return y, buffers
    (state, mask), *others = dropped
    fitting = [mask if masks.fits(leaf, mask) else None for leaf in jax.tree.leaves(y)]
    if not others and state == tracing() and all(each is mask for each in fitting):
        return masks.with_masks(y, fitting), buffers
    if declares(layer, "reads_mask"):
        return y, buffers
    raise fault(
        layer,
        "takes a padded sequence from nn.Masked in its own forward, where the mask is lost. Put nn.Masked round this "
        "layer instead, or write a Container's `combine`. If it sees to the padding itself, set `reads_mask = True`.",
    )
