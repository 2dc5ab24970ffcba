"""Layers that are one matrix: dense products and embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet import ops
from jaxnet.errors import OutOfRange
from jaxnet.nn.core import checks
from jaxnet.nn.core.checks import add_bias, fault, float_dtype, kernel_for, leaf, require_axes
from jaxnet.nn.core.container import child_key
from jaxnet.nn.core.layer import Cache, Deferred, Key, Layer
from jaxnet.nn.core.masks import bare, split_context
from jaxnet.nn.initializers import LECUN, UNIT_NORMAL, ZEROS, Initializer
from jaxnet.tree import PyTree


def init_affine(layer: Any, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> PyTree:
    """A kernel of this shape and a bias, as the layer's `kernel_init`, `bias` and `bias_init` ask."""
    params = {"kernel": layer.kernel_init(key, shape, dtype)}
    if layer.bias:
        params["bias"] = layer.bias_init(child_key(key, "bias"), shape[-1:], dtype)
    return params


@dataclass(frozen=True, repr=False)
class Dense(Layer):
    """`x @ kernel + bias` over the last axis. The kernel is `(in, features)`.

    `features=None` leaves the number to the container's `widths`, or else keeps that of the input.
    """

    features: int | None
    bias: bool = True
    kernel_init: Initializer = LECUN
    bias_init: Initializer = ZEROS

    stepwise = postponable = True

    def __post_init__(self) -> None:
        if self.features is not None:
            checks.require_positive(self, "features")
        checks.require_options(self)

    def init(self, key: Key, x: Any) -> PyTree:
        dtype = float_dtype(self, x)
        return init_affine(self, key, (x.shape[-1], self.features or x.shape[-1]), dtype)

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        float_dtype(self, x)
        kernel = kernel_for(params, (x.shape[-1], self.features or x.shape[-1]))
        if "lora_a" in params:
            raise fault("lora_a", "is in the params but this layer has no adapter. Use the model that nn.lora gave.")
        return add_bias(params, ops.dense(jnp.asarray(x, kernel.dtype), kernel), self.bias), buffers


@dataclass(frozen=True, repr=False)
class Embed(Layer):
    """Look up a row of `kernel`, which is `(vocabulary, features)`, for each id.

    An id outside the vocabulary raises `OutOfRange`. Compiled code cannot raise, so there it gives NaN.
    """

    vocabulary: int
    features: int
    kernel_init: Initializer = UNIT_NORMAL

    stepwise = True

    def __post_init__(self) -> None:
        checks.require_positive(self, "vocabulary", "features")
        checks.require_options(self)

    def init(self, key: Key, x: Any) -> PyTree:
        return {"kernel": self.kernel_init(key, (self.vocabulary, self.features), jnp.result_type(float))}

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        self.check(x)
        return ops.embed(leaf(params, "kernel", (self.vocabulary, self.features)), jnp.asarray(x)), buffers

    def defer(self, params: PyTree, x: Any) -> Deferred:
        """Check the ids. `finish` takes a function of each row, and returns its values with time as the first axis."""
        self.check(x)
        table = leaf(params, "kernel", (self.vocabulary, self.features))

        def finish(of_rows: Callable[[jax.Array], jax.Array]) -> jax.Array:
            ids = jnp.asarray(x).T
            fewer_rows = isinstance(ids.size, int) and self.vocabulary < ids.size
            return ops.embed(of_rows(table), ids) if fewer_rows else of_rows(ops.embed(table, ids))

        return Deferred((*x.shape, self.features), table.dtype, finish)

    def check(self, ids: Any) -> None:
        """Refuse ids that are not integers or, where their values are known, not in the vocabulary."""
        require_axes(self, ids, "of ids", 0)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise fault(self, f"expects integer ids but got {ids.dtype}.", TypeError)
        if not isinstance(ids, jax.core.Tracer):
            ids = np.asarray(ids)
            if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
                text = f"got the id {outside[0]}, outside its vocabulary of {self.vocabulary} (0 to "
                raise fault(self, f"{text}{self.vocabulary - 1}). Enlarge the vocabulary or mend the ids.", OutOfRange)


@dataclass(frozen=True, repr=False)
class PositionEmbed(Layer):
    """Add a learned vector for each position to sequences `(batch, time, features)` of up to `context` steps.

    Positions count the real steps only, and start again in each packed segment, unless the context gives them.
    """

    context: int
    kernel_init: Initializer = UNIT_NORMAL

    reads_mask = reads_context = True

    def __post_init__(self) -> None:
        checks.require_positive(self, "context")
        checks.require_options(self)

    def init(self, key: Key, x: Any) -> PyTree:
        dtype = float_dtype(self, bare(x))
        return {"kernel": self.kernel_init(key, (self.context, bare(x).shape[-1]), dtype)}

    def init_cache(self, x: Any, capacity: int) -> Cache:
        """The number of real steps so far in each row."""
        return Cache(jnp.zeros((x.shape[0], 1), jnp.int32))

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        x, known = split_context(self, x)
        require_axes(self, x, "(batch, time, features)", 3, 3)
        float_dtype(self, x)
        steps = x.shape[1]
        if steps > self.context and known.segments is None and known.positions is None:
            raise fault(self, f"has a context of {self.context} steps but got {steps}. Cut the sequences to fit.")
        kernel = leaf(params, "kernel", (self.context, x.shape[-1]))
        x = jnp.asarray(x, kernel.dtype)
        if known.mask is None and not isinstance(buffers, Cache):
            return ops.add(x, kernel[:steps]), buffers
        places = known.counted(steps)
        if isinstance(buffers, Cache):
            added = steps if known.mask is None else known.mask.sum(1, keepdims=True, dtype=jnp.int32)
            places, buffers = places + buffers.state, Cache(buffers.state + added)
        places = places if known.positions is None else known.positions
        if known.mask is not None and not any(isinstance(part, jax.core.Tracer) for part in (places, known.mask)):
            used = np.asarray(places)[np.asarray(known.mask)]
            if (outside := used[(used < 0) | (used >= self.context)]).size:
                raise fault(self, f"has a context of {self.context} steps but got the position {outside[0]}.")
        return x + ops.embed(kernel, places), buffers
