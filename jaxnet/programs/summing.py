"""A sum of terms that each take much memory, worked out one term at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxnet.dtypes import widened
from jaxnet.tree import PyTree

type Term = Callable[[Sequence[Any], Array], list[Array]]


def summed(term: Callable[[Array], PyTree], count: int) -> PyTree:
    """Add up `term(index)` over `range(count)`. Its first leaf is a scalar, such as a loss.

    That leaf's gradient is taken along with its value, so that nothing is stored for it and nothing computed twice.
    For any other leaf's, the terms are computed again.

    >>> float(jax.grad(lambda x: summed(lambda index: index * x**2, 4))(1.0))
    12.0
    """
    jaxpr, shapes = jax.make_jaxpr(term, return_shape=True)(jnp.int32(0))
    opened = jaxpr.replace(consts=None)  # A rule for derivatives may not close over what is traced.

    def flat(arrays: Sequence[Any], index: Array) -> list[Array]:
        return jax.core.eval_jaxpr(opened, [], *arrays, index)

    total = jax.custom_jvp(partial(_plain, flat, count))
    total.defjvp(partial(_with_tangents, flat, count), symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), total(*jaxpr.consts))


def _plain(term: Term, count: int, *arrays: Any) -> list[Array]:
    each = jax.lax.map(jax.checkpoint(partial(term, arrays), prevent_cse=False), jnp.arange(count, dtype=jnp.int32))
    return [terms.sum(0) for terms in each]


def _with_tangents(term: Term, count: int, arrays: Sequence[Any], tangents: Sequence[Any]) -> tuple[PyTree, PyTree]:
    pushes = {at: tangent for at, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}
    moving = {at: arrays[at] for at in pushes}

    def among_all(moving: dict[int, Array]) -> list[Any]:
        return [moving.get(at, array) for at, array in enumerate(arrays)]

    def first(moving: dict[int, Array], index: Array) -> tuple[Array, list[Array]]:
        values = term(among_all(moving), index)
        return values[0], values

    def add(total: PyTree, index: Array) -> tuple[PyTree, list[Array]]:
        gradient, values = jax.grad(first, has_aux=True)(moving, index)
        return jax.tree.map(jnp.add, total, gradient), values

    zeros = jax.tree.map(lambda array: jnp.zeros_like(widened(array)), moving)
    gradient, each = jax.lax.scan(add, zeros, jnp.arange(count, dtype=jnp.int32))
    slope = sum(((gradient[at] * push).sum() for at, push in pushes.items()), jnp.zeros((), each[0].dtype))
    others = jax.jvp(lambda moving: _plain(term, count, *among_all(moving))[1:], (moving,), (pushes,))[1]
    return [terms.sum(0) for terms in each], [slope.astype(each[0].dtype), *others]
