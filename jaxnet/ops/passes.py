"""The forward and backward passes of a convolution in one of the CPU forms, over the whole batch or runs of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops.forms import Backward, Forward
from jaxnet.ops.loops import SHARED_CACHE, map_runs
from jaxnet.ops.memory import Keep, stored, widened
from jaxnet.ops.patches import Mirrored, Patches, turned
from jaxnet.ops.pooling import largest
from jaxnet.ops.windows import Axes, Sizes, spread
from jaxnet.ops.winograd import Winograd

Form = Patches | Winograd

MOST_EXPANDED = 1 << 28  # values that a form may hold at once; XLA's own kernel is slower but makes none


def held_at_once(images: int) -> int:
    """Return the fewest images of a batch that a form can expand at a time."""
    return 1 if isinstance(images, int) and jax.device_count() == 1 else images  # runs would cut across devices' shares


def too_large(form: Form, images: int) -> bool:
    expanded = held_at_once(images) * form.rows * form.width
    return isinstance(expanded, int) and expanded > MOST_EXPANDED


def pays_in_runs(form: Form, images: int, pool: Axes | None) -> bool:
    """Tell whether to take a batch in runs, which fit the cache but take longer to compile."""
    # A product over narrow windows gains nothing from them, but to bound its memory.
    enough = 2 * SHARED_CACHE if form.narrow and not pool else SHARED_CACHE // 8
    return held_at_once(images) != images and 4 * images * form.rows * form.width > enough


def _in_runs(form: Form, function: Callable, weights: Array, xs: Any, pool: Axes | None) -> tuple:
    """Apply `function(weights, xs, keep, last)` to the batch, in runs or at once.

    `last` takes the place of `keep` for the result, which a run writes straight into its place in the batch.
    """
    images = jax.tree.leaves(xs)[0].shape[0]
    # Every run reads all the weights, so its products should have as many rows as they have.
    least = -(-min(weights.shape[1:]) // form.rows) if weights.ndim == 3 else 1
    if pays_in_runs(form, images, pool) and images >= 2 * least:
        image_bytes = form.rows * form.width * weights.dtype.itemsize
        ys, sums = map_runs(partial(function, last=lambda x: x), stored(weights), xs, image_bytes, least)
        return jax.tree.map(stored, ys) if pool else ys, sums  # a large result is read from its halves instead
    return function(weights, xs, stored, stored)


def _for_input_gradient(form: Form, kernel_shape: Sizes, images: int) -> Form:
    """Adding many windows back is slow. Cut them out of `dy` instead, unless those are far larger."""
    # Mirrored, a NaN in a part of the input that is cropped away would reach the kernel's gradient.
    plain = all(axis.stride == 1 and min(axis.before, axis.after) >= 0 for axis in form.axes)
    if plain and type(form) is Patches and math.prod(form.window) > 9:
        mirrored = Mirrored(form.axes, form.groups, *kernel_shape[-2:])
        if mirrored.width <= 4 * form.width and not too_large(mirrored, images):
            return mirrored
    return form


def _apply(form: Form, x: Array, kernel: Array, pool: Axes | None = None) -> tuple[Array, Array | None]:
    def apply(weights: Array, x: Array, keep: Keep, last: Keep) -> tuple:
        y = form.apply(weights, widened(x), keep, keep if pool else last)
        y, winners = largest(y, pool, keep) if pool else (y, None)
        return (y.astype(x.dtype), winners), None

    return _in_runs(form, apply, form.weights(widened(kernel)), x, pool)[0]


def _gradients(
    form: Form,
    x: Array | None,
    kernel: Array,
    dy: Array,
    wanted: tuple[bool, ...],
    pool: Axes | None = None,
    winners: Array | None = None,
) -> tuple:
    def gradients(weights: Array, run: tuple, keep: Keep, last: Keep) -> tuple:
        x, dy = jax.tree.map(widened, run[:2])
        dy = spread(dy, pool, keep, run[2]) if pool else dy
        return form.gradients(weights, x, dy, keep, last, of_input=wanted[0])

    form = _for_input_gradient(form, kernel.shape, dy.shape[0]) if wanted[0] else form
    weights = form.weights(widened(kernel))
    dx, dweights = _in_runs(form, gradients, weights, (x if wanted[1] else None, dy, winners), pool)
    dkernel = form.kernel_gradient(dweights, kernel.shape) if wanted[1] else None
    return jax.tree.map(lambda gradient: gradient.astype(dy.dtype), (dx, dkernel))


def passes_of(form: Form, pool: Axes | None) -> tuple[Forward, Backward]:
    def forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
        y, winners = _apply(form, x, kernel, pool)
        return y, (x, kernel, winners)

    def backward(saved: tuple, dy: Array, wanted: tuple[bool, ...]) -> tuple:
        x, kernel, winners = saved
        return _gradients(form, x, kernel, dy, wanted, pool, winners)

    return forward, backward


def transposed_passes(form: Form, stride: Sizes, groups: int) -> tuple[Forward, Backward]:
    """A convolution of an input with gaps is the gradient of a strided one, which spends nothing on the gaps."""

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
        y, _ = _gradients(form, None, turned(kernel, groups), x, (True, False))
        return lax.slice(y, (0,) * y.ndim, y.shape, (1, *stride, 1)), (x, turned(kernel, groups))

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        x, kernel = saved
        gaps = [(0, (axis.size - 1) % step, step - 1) for axis, step in zip(form.axes, stride, strict=True)]
        dy = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
        return _apply(form, dy, kernel)[0], turned(_gradients(form, dy, kernel, x, (False, True))[1], groups)

    return forward, backward
