"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Sequence

from jax import lax

Sizes = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
Padding = str | Sequence[tuple[int, int]]


def padding_pairs(padding: Padding, space: Sizes, window: Sizes, stride: Sizes) -> Pairs:
    """Return the (before, after) padding of each spatial axis."""
    pairs = lax.padtype_to_pads(space, window, stride, padding) if isinstance(padding, str) else padding
    return tuple((int(before), int(after)) for before, after in pairs)
