"""Convolution: the vendor's kernel on an accelerator, and on a CPU the form that suits the kernel and the channels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.ops import pooling
from jaxnet.ops.forms import Backward, Forward, with_form
from jaxnet.ops.loops import SHARED_CACHE, map_runs
from jaxnet.ops.memory import Keep, stored, widened
from jaxnet.ops.patches import Depthwise, Patches
from jaxnet.ops.pooling import has_cpu_form, largest, reduce_windows
from jaxnet.ops.windows import Axes, Padding, Sizes, sliding, spread
from jaxnet.ops.winograd import Winograd

Form = Patches | Winograd

MOST_EXPANDED = 1 << 28  # values that a form may hold at once; XLA's own kernel is slower but makes none


def conv(
    x: Array,
    kernel: Array,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int = 1,
    input_dilation: Sizes | None = None,
    max_pool: tuple[Sizes, Sizes, Padding] | None = None,
    winograd: bool = True,
) -> Array:
    """Correlate `x` of shape (N, *space, in) with `kernel` of shape (*window, in / groups, out), as `lax` does.

    `max_pool`, as (window, stride, padding), pools the result while it is still in the cache. Without `winograd`,
    each output is a plain sum of its own window's products.

    >>> conv(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((2, 1, 1)), stride=(1,), padding="VALID", dilation=(1,)).ravel()
    Array([1., 3., 5.], dtype=float32)
    """
    input_dilation = tuple(input_dilation or (1,) * (x.ndim - 2))
    axes = conv_axes(x.shape, kernel.shape, stride, padding, dilation, input_dilation)
    pool = max_pool and sliding(tuple(axis.count for axis in axes), *max_pool)
    if pool and max(input_dilation) == 1 and has_cpu_form(pool):
        return _conv(x, kernel, axes, groups, input_dilation, pool, winograd)
    y = _conv(x, kernel, axes, groups, input_dilation, None, winograd)
    return pooling.max_pool(y, *max_pool) if max_pool else y


def conv_axes(
    shape: Sizes, kernel_shape: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, input_dilation: Sizes = ()
) -> Axes:
    """Describe the spatial axes of `conv` for arrays of these shapes."""
    steps = input_dilation or (1,) * len(stride)
    space = tuple((size - 1) * step + 1 for size, step in zip(shape[1:-1], steps, strict=True))
    return sliding(space, kernel_shape[:-2], stride, padding, dilation)


@partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _conv(
    x: Array, kernel: Array, axes: Axes, groups: int, input_dilation: Sizes, pool: Axes | None, winograd: bool
) -> Array:
    def native(x: Array, kernel: Array) -> Array:
        names = "DHW"[-len(axes) :]
        stride, pairs, dilation = zip(*((a.stride, (a.before, a.after), a.dilation) for a in axes), strict=True)
        layout = (f"N{names}C", f"{names}IO", f"N{names}C")
        y = lax.conv_general_dilated(x, kernel, stride, pairs, input_dilation, dilation, layout, groups)
        return reduce_windows(y, pool) if pool else y

    if not all(axis.count for axis in axes):
        return native(x, kernel)
    (inputs, outputs), images = kernel.shape[-2:], x.shape[0]
    if max(input_dilation) == 1:
        form = _form(axes, groups, inputs, outputs, images, winograd)
        passes = _passes(form, pool)
    else:
        mirrored = tuple(axis.mirrored(step) for axis, step in zip(axes, input_dilation, strict=True))
        form = _form(mirrored, groups, outputs // groups, inputs * groups, images, winograd)
        passes = _transposed_passes(form, tuple(axis.stride for axis in axes), groups)
    expanded = held_at_once(images) * form.rows * form.width
    too_large = isinstance(expanded, int) and expanded > MOST_EXPANDED
    return native(x, kernel) if too_large else with_form(native, *passes, x, kernel)


def held_at_once(images: int) -> int:
    """Return the fewest images of a batch that a form can expand at a time."""
    return 1 if isinstance(images, int) and jax.device_count() == 1 else images  # runs would cut across devices' shares


def _form(axes: Axes, groups: int, inputs: int, outputs: int, images: int, winograd: bool) -> Form:
    if inputs == 1 and outputs == groups > 1 and has_cpu_form(axes):
        return Depthwise(axes, groups, inputs, outputs)
    taps = axes[0].taps
    square = len(axes) == 2 and all((axis.stride, axis.dilation, axis.taps) == (1, 1, taps) for axis in axes)
    if winograd and square and taps in (3, 5) and groups == 1 and min(inputs, outputs) >= 16:
        form = Winograd(axes, 7 - taps, inputs, outputs)
        # With few tiles, transforming the kernel costs more than the products save.
        many_tiles = not isinstance(images, int) or images * form.rows >= 64
        if many_tiles and min(axis.count for axis in axes) > 2:
            return form
    return Patches(axes, groups, inputs, outputs)


def _in_runs(form: Form, function: Callable, weights: Array, xs: Any, pool: Axes | None) -> tuple:
    """Apply `function` to the batch: in runs if what it expands the batch to is large, else at once."""
    images = jax.tree.leaves(xs)[0].shape[0]
    image_bytes = form.rows * form.width * weights.dtype.itemsize
    # Runs take longer to compile. A product over narrow windows gains nothing from them, but to bound its memory.
    one_product = type(form) is Patches and form.groups == 1 and not pool and form.width < 1.5 * weights.shape[-1]
    enough = 2 * SHARED_CACHE if one_product else SHARED_CACHE // 8
    # Every run reads all the weights, so its products should have more rows than they have.
    least = -(-min(weights.shape[1:]) // form.rows) if weights.ndim == 3 else 1
    if held_at_once(images) != images and images * image_bytes > enough and images >= 2 * least:
        ys, sums = map_runs(partial(function, last=lambda x: x), stored(weights), xs, image_bytes, least)
        return jax.tree.map(stored, ys) if pool else ys, sums  # a large result is read from its halves instead
    return function(weights, xs, stored, stored)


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
        return form.gradients(
            weights, x, spread(dy, pool, keep, run[2]) if pool else dy, keep, last, of_input=wanted[0]
        )

    weights = form.weights(widened(kernel))
    dx, dweights = _in_runs(form, gradients, weights, (x if wanted[1] else None, dy, winners), pool)
    dkernel = form.kernel_gradient(dweights, kernel.shape) if wanted[1] else None
    return jax.tree.map(lambda gradient: gradient.astype(dy.dtype), (dx, dkernel))


def _passes(form: Form, pool: Axes | None) -> tuple[Forward, Backward]:
    def forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
        y, winners = _apply(form, x, kernel, pool)
        return y, (x, kernel, winners)

    def backward(saved: tuple, dy: Array, wanted: tuple[bool, ...]) -> tuple:
        x, kernel, winners = saved
        return _gradients(form, x, kernel, dy, wanted, pool, winners)

    return forward, backward


def _transposed_passes(form: Form, stride: Sizes, groups: int) -> tuple[Forward, Backward]:
    """A convolution of an input with gaps is the gradient of a strided one, which spends nothing on the gaps."""

    def turned(kernel: Array) -> Array:
        *window, inputs, outputs = kernel.shape
        flipped = jnp.flip(kernel, range(len(window))).reshape(*window, inputs, groups, -1)
        return flipped.swapaxes(-1, -3).reshape(*window, outputs // groups, -1)

    def forward(x: Array, kernel: Array) -> tuple[Array, tuple]:
        y, _ = _gradients(form, None, turned(kernel), x, (True, False))
        return lax.slice(y, (0,) * y.ndim, y.shape, (1, *stride, 1)), (x, turned(kernel))

    def backward(saved: tuple[Array, Array], dy: Array, _: tuple) -> tuple[Array, Array]:
        x, kernel = saved
        gaps = [(0, (axis.size - 1) % step, step - 1) for axis, step in zip(form.axes, stride, strict=True)]
        dy = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
        return _apply(form, dy, kernel)[0], turned(_gradients(form, dy, kernel, x, (False, True))[1])

    return forward, backward
