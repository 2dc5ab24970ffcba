"""A step that overwrites its state only with a finite one, so that it needs no copy to fall back on."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.engine.diagnosis import losses_in, must_stay_finite
from jaxnet.programs.repeating import with_repeat
from jaxnet.programs.tracing import Trace, trace
from jaxnet.reports.averages import by_name, counted_steps
from jaxnet.tree import named_leaves


def guarded(step: Trace, changes: Sequence[bool]) -> Trace:
    """Return the step with one more result: a flag per leaf of the state that it would break, and one for the loss.

    If any is set, the state comes back as it was. The update is worked out twice, first only to be looked at. To
    choose between the old state and a finished new one would keep both in memory.
    """
    leaves, count = named_leaves(step.outputs[0]), len(changes)
    watched = [changing and must_stay_finite(path) for changing, (path, _) in zip(changes, leaves, strict=True)]

    def careful(*arguments: jax.Array) -> list[Any]:
        (results, again), old = with_repeat(step.jaxpr, arguments), arguments[:count]
        metrics = by_name(jax.tree.unflatten(jax.tree.structure(step.outputs), results)[1])
        bad_loss = jnp.array([~jnp.isfinite(loss).all() for loss in losses_in(metrics).values()]).any()
        flags = [_breaks(before, after) if asked else False for asked, before, after in zip(watched, old, results)]  # noqa: B905
        broken = jnp.array([*flags, bad_loss & counted_steps(metrics)])
        kept = jax.lax.cond(broken.any(), lambda: [*compress(old, changes)], lambda: [*compress(again(), changes)])
        new = iter(kept)
        state = [next(new) if changing else leaf for changing, leaf in zip(changes, old, strict=True)]
        return [*state, *results[count:], broken]

    return trace(careful, *step.jaxpr.in_avals)


def _breaks(before: jax.Array, after: jax.Array) -> jax.Array | bool:
    """Tell whether a leaf stops being finite. Some hold infinities on purpose, such as a best value so far."""
    if not jax.dtypes.issubdtype(after.dtype, jnp.inexact):
        return False
    # XLA fuses a reduction of two arrays with the arithmetic before it. For one alone, it stores that array first.
    axes = tuple(range(1, after.ndim)) or tuple(range(after.ndim))  # Rows can go to different cores.
    pair = jnp.isfinite(before), jnp.isfinite(after)
    was, stays = jax.lax.reduce(pair, (True, True), lambda a, b: (a[0] & b[0], a[1] & b[1]), axes)
    return was.all() & ~stays.all()
