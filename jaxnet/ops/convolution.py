"""Convolution: the vendor's kernel on an accelerator, and on a CPU the form that suits the kernel and the channels."""

from functools import partial

import jax
from jax import Array, lax

from jaxnet.ops import pooling
from jaxnet.ops.bands import Bands
from jaxnet.ops.forms import with_form
from jaxnet.ops.passes import Form, passes_of, too_large, transposed_passes
from jaxnet.ops.patches import Depthwise, Patches
from jaxnet.ops.pooling import has_cpu_form, reduce_windows
from jaxnet.ops.windows import Axes, Padding, Sizes, sliding
from jaxnet.ops.winograd import Winograd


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

    >>> import jax.numpy as jnp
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
        passes = passes_of(form, pool)
        if bands := Bands.of(form, images, pool):
            of_band = _form(bands.axes, groups, inputs, outputs, images * bands.cut.count, winograd)
            passes = bands.around(*passes_of(of_band, bands.pool))
    else:
        mirrored = tuple(axis.mirrored(step) for axis, step in zip(axes, input_dilation, strict=True))
        form = _form(mirrored, groups, outputs // groups, inputs * groups, images, winograd)
        passes = transposed_passes(form, tuple(axis.stride for axis in axes), groups)
    return native(x, kernel) if too_large(form, images) else with_form(native, *passes, x, kernel)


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
