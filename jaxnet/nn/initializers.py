"""The default initialisers. Any function of `jax.nn.initializers` can take their place.

JAX's own compile a program for each new shape, which takes seconds for a deep model. These draw from the same
distributions in blocks of one size, so that a single small program serves every model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.nn.core.layer import Key

type Initializer = Callable[[Key, tuple[int, ...], Any], jax.Array]

BLOCK = 2**14


@partial(jax.jit, static_argnames="dtype")
def _block(key: Key, index: Any, std: float, dtype: Any) -> jax.Array:
    return std * jax.random.normal(jax.random.fold_in(key, index), (BLOCK,), dtype)


def _shared_out(x: Any) -> jax.Array:
    """Split the first axis over all devices of a mesh. Otherwise each would draw every block, to keep a few."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto or not x.ndim or len(x) < mesh.size:
        return x
    # Only within `jit` may a split be uneven, and a `vmap` may run outside.
    return jax.jit(jax.lax.with_sharding_constraint, static_argnums=1)(x, jax.P(mesh.axis_names))


@dataclass(frozen=True)
class Normal:
    """Normal values with standard deviation `std`, as `jax.nn.initializers.normal(std)`."""

    std: float = 1.0

    def __call__(self, key: Key, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        size = math.prod(shape)
        indices = np.arange(max(1, math.ceil(size / BLOCK)), dtype=np.uint32)
        draw = partial(_block, key, std=self.std, dtype=np.dtype(dtype))
        first = draw(indices[0])
        if isinstance(first, jax.core.Tracer):
            values = _shared_out(jax.vmap(draw)(_shared_out(indices))).ravel() if len(indices) > 1 else first
            return _shared_out(jax.lax.slice(values, (0,), (size,)).reshape(shape))
        return jax.device_put(np.concatenate([first, *map(draw, indices[1:])])[:size].reshape(shape))


@dataclass(frozen=True)
class FanIn:
    """Normal values with variance `scale / inputs`: LeCun's rule for a scale of 1, and He's for 2."""

    scale: float = 1.0

    def __call__(self, key: Key, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        return Normal(math.sqrt(self.scale / max(1, math.prod(shape[:-1]))))(key, shape, dtype)


@dataclass(frozen=True)
class Constant:
    """One value everywhere."""

    value: float = 0.0

    def __call__(self, key: Key, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        return full(shape, self.value, dtype)


def full(shape: int | tuple[int, ...], value: Any, dtype: Any) -> jax.Array:
    """`jnp.full` without a compilation."""
    return jax.device_put(np.full(shape, value, dtype))


LECUN, HE, UNIT_NORMAL, ZEROS, ONES = FanIn(1.0), FanIn(2.0), Normal(1.0), Constant(0.0), Constant(1.0)
