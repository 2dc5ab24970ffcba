"""Putting the CPU forms in place of `lax`'s convolutions and max-pools, in a program that is already differentiated.

This is how a loss written with `lax`, Flax or Equinox gets them. Only the order of sums changes: Winograd's form is
left out, because such code may count on an exact zero, as when it convolves a mask.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxnet.ops.convolution import conv
from jaxnet.ops.passes import held_at_once
from jaxnet.ops.pooling import max_pool
from jaxnet.ops.windows import Pairs, Sizes

MOST_TAPS, MOST_EXPANDED = 128, 1 << 24  # past these, cutting out the windows takes more memory than it is worth
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint", "scan", "while", "cond"}


def substituted(item: Any) -> Any:
    """Return a jaxpr, or a tuple of them, with the CPU forms wherever they apply. Anything else stays as it is."""
    if isinstance(item, core.Jaxpr):
        return item.replace(eqns=[_substitute(equation) for equation in item.eqns])
    if isinstance(item, core.ClosedJaxpr):
        return item.replace(jaxpr=substituted(item.jaxpr))
    return tuple(map(substituted, item)) if type(item) is tuple else item


def _substitute(equation: core.JaxprEqn) -> core.JaxprEqn:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS and not params.get("branches_platforms"):  # those have chosen their forms
        return equation.replace(params={key: substituted(value) for key, value in params.items()})
    if name not in _CHOOSERS:
        return equation
    arrays: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
    if any(array.dtype != np.float32 or 0 in array.shape or array.sharding.mesh.explicit_axes for array in arrays):
        return equation
    if (form := _CHOOSERS[name](*(array.shape for array in arrays), **params)) is None:
        return equation
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # whatever the user holds to
        (call,) = jax.make_jaxpr(form)(*arrays[:-1]).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _for_convolution(lhs: Sizes, rhs: Sizes, out: Sizes, **params: Any) -> Callable | None:
    numbers, feature_groups, batch_groups = (
        params[name] for name in ("dimension_numbers", "feature_group_count", "batch_group_count")
    )
    taps, places = (math.prod(shape[i] for i in spec[2:]) for shape, spec in [(rhs, numbers[1]), (out, numbers[2])])
    # The gradient of a kernel is written as a convolution with a window as large as an image.
    of_kernel = batch_groups > 1 or (feature_groups == 1 and taps > places)
    images, channels = (lhs[i] for i in numbers[0][:2])
    if of_kernel:
        images, channels, taps, places = channels, images, places, taps
    if not 3 <= len(lhs) <= 5 or taps > MOST_TAPS or held_at_once(images) * places * taps * channels > MOST_EXPANDED:
        return None
    geometry = {name: tuple(params[name]) for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    form = _kernel_gradient if of_kernel else _convolution
    return partial(form, numbers=numbers, groups=feature_groups * batch_groups, **geometry)


_with_geometry = partial(
    jax.jit, static_argnames=("numbers", "groups", "window_strides", "padding", "lhs_dilation", "rhs_dilation")
)


@_with_geometry
def _convolution(lhs: Array, rhs: Array, *, numbers: Any, groups: int, **geometry: Any) -> Array:
    (n, c, *space), (o, i, *window), (out_n, out_c, *out_space) = numbers
    y = conv(
        lhs.transpose(n, *space, c),
        rhs.transpose(*window, i, o),
        stride=geometry["window_strides"],
        padding=geometry["padding"],
        dilation=geometry["rhs_dilation"],
        input_dilation=geometry["lhs_dilation"],
        groups=groups,
        winograd=False,
    )
    return y.transpose(np.argsort([out_n, *out_space, out_c]))


@_with_geometry
def _kernel_gradient(lhs: Array, rhs: Array, *, numbers: Any, groups: int, **geometry: Any) -> Array:
    """The same convolution, read with batch and channels swapped, and with stride and dilation swapped."""
    (c, n, *space), (o, dy_n, *dy_space), (i, out_o, *out_window) = numbers
    x, dy = lhs.transpose(n, *space, c), rhs.transpose(dy_n, *dy_space, o)
    stride, dilation, gaps = geometry["rhs_dilation"], geometry["window_strides"], geometry["lhs_dilation"]
    window, padding = [], []
    for axis, (before, after) in enumerate(geometry["padding"]):
        size, reach = (x.shape[1 + axis] - 1) * gaps[axis] + 1, (dy.shape[1 + axis] - 1) * stride[axis] + 1
        more_taps, unused = divmod(before + size + after - reach, dilation[axis])
        window.append(1 + more_taps)
        padding.append((before, after - unused))
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "input_dilation": gaps, "groups": groups}
    kernel = jnp.zeros((*window, x.shape[-1] // groups, dy.shape[-1]), x.dtype)
    (dkernel,) = jax.vjp(partial(conv, x, **settings, winograd=False), kernel)[1](dy)
    return dkernel.transpose(np.argsort([*out_window, i, out_o]))


def _for_max_pool(
    *_: Sizes, window_dimensions: Sizes, window_strides: Sizes, padding: Pairs, **params: Any
) -> Callable | None:
    axes = list(zip(window_dimensions, window_strides, map(tuple, padding), strict=True))
    still = [i for i, axis in enumerate(axes) if axis == (1, 1, (0, 0))]
    dilations = {*params.get("base_dilation", ()), *params.get("window_dilation", ())}
    if not 2 <= len(still) < len(axes) or dilations - {1} or params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return None
    space = [i for i in range(len(axes)) if i not in (still[0], still[-1])]
    settings = tuple(zip(*(axes[i] for i in space), strict=True))
    return partial(_max_pool, order=(still[0], *space, still[-1]), settings=settings)


@partial(jax.jit, static_argnames=("order", "settings"))
def _max_pool(*arrays: Array, order: Sizes, settings: tuple) -> Array:
    """Given `x`, the pool; given `dy` and `x`, its gradient."""
    *dy, x = (array.transpose(order) for array in arrays)
    y, pull = jax.vjp(lambda x: max_pool(x, *settings), x)
    return (pull(*dy)[0] if dy else y).transpose(np.argsort(order))


_CHOOSERS: dict[str, Callable[..., Callable | None]] = {
    "conv_general_dilated": _for_convolution,
    "reduce_window_max": _for_max_pool,
    "select_and_scatter_add": _for_max_pool,
}
