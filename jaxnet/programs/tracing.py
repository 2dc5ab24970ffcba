"""Tracing afresh on each call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
from jax.extend import core

from jaxnet.batches import shapes_of
from jaxnet.programs.outlines import outline
from jaxnet.tree import PyTree


@dataclass(frozen=True)
class Trace:
    """A traced function, with the shapes of what it returns."""

    jaxpr: core.Jaxpr
    outputs: PyTree

    def changes(self, count: int) -> tuple[bool, ...]:
        """Tell, for each of the first `count` leaves, whether it comes out other than it went in."""
        pairs = zip(self.jaxpr.invars[:count], self.jaxpr.outvars[:count], strict=True)
        return tuple(old is not new for old, new in pairs)


@dataclass(frozen=True)
class Program:
    """A function from leaves to leaves, equal to another if it computes the same.

    The arrays that it closed over are its first arguments now, so that no executable holds stale ones.
    """

    jaxpr: core.Jaxpr = field(compare=False)
    outline: Hashable

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> "Program":
        opened = jaxpr.replace(consts=None)
        return cls(opened, outline(opened))

    def __call__(self, *leaves: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr, [], *leaves)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Trace:
    # The lambda is new each time, which keeps JAX from answering with an earlier trace of `fn`.
    return Trace(*jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*shapes_of(args)))


def tracing() -> Any:
    """Return a value that is equal only within the same `jit`, `grad` or other transformation."""
    return core.get_opaque_trace_state()


def outermost() -> bool:
    """Tell whether no `jit`, `grad` or other transformation is tracing. Only then may a call have compiler options."""
    return core.get_opaque_trace_state() == _untraced()


@cache
def _untraced() -> Any:
    with jax.core.eval_context():
        return core.get_opaque_trace_state()
