"""A step that overwrites its state only with a finite one, so that it needs no copy to fall back on."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.engine.diagnosis import losses_in, must_stay_finite
from jaxnet.programs.repeating import with_repeat
from jaxnet.programs.tracing import Trace, trace
from jaxnet.reports.averages import by_name, counted_steps
from jaxnet.tree import PyTree, named_leaves

_NONE = 255


def guarded(step: Trace, changes: Sequence[bool]) -> Trace:
    """Return the step with one more result: a flag per leaf of the state that it would break, and one for the loss.

    If any is set, the state comes back as it was. The update is worked out twice, first only to be looked at. To
    choose between the old state and a finished new one would keep both in memory.
    """
    groups, count = _watched(step.outputs[0], changes), len(changes)
    owners, places = np.full(count, len(groups)), np.zeros(count, np.uint8)  # Where each leaf's flag will be.
    for number, group in enumerate(groups):
        owners[group], places[group] = number, range(len(group))

    def careful(*arguments: jax.Array) -> list[Any]:
        (results, again), old = with_repeat(step.jaxpr, arguments), arguments[:count]
        metrics = by_name(jax.tree.unflatten(jax.tree.structure(step.outputs), results)[1])
        bad_loss = jnp.array([~jnp.isfinite(loss).all() for loss in losses_in(metrics).values()]).any()
        found = [_first_broken([(old[at], results[at]) for at in group]) for group in groups]
        flags = jnp.array([*found, _NONE], np.uint8)[owners] == places
        broken = jnp.append(flags, bad_loss & counted_steps(metrics))
        kept = jax.lax.cond(broken.any(), lambda: [*compress(old, changes)], lambda: [*compress(again(), changes)])
        new = iter(kept)
        state = [next(new) if changing else leaf for changing, leaf in zip(changes, old, strict=True)]
        return [*state, *results[count:], broken]

    return trace(careful, *step.jaxpr.in_avals)


def _watched(state: PyTree, changes: Sequence[bool]) -> list[list[int]]:
    """Number the leaves that must stay finite. A param and its moments form a group, which is read in one pass."""
    params, groups = dict(named_leaves(state.params)), defaultdict[Any, list[int]](list)
    for at, (path, leaf) in compress(enumerate(named_leaves(state)), changes):
        if must_stay_finite(path) and jax.dtypes.issubdtype(leaf.dtype, jnp.inexact):
            endings = (path.split("/", depth)[-1] for depth in range(1, path.count("/") + 1))
            groups[leaf.shape, next((ending for ending in endings if ending in params), None)].append(at)
    return [list(part) for group in groups.values() for part in batched(group, _NONE)]


def _first_broken(pairs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Return the place of the first array that lost a finite value. Some hold infinities on purpose."""
    place = jnp.array(_NONE, np.uint8)
    for at, (old, new) in reversed(list(enumerate(pairs))):
        place = jnp.where(jnp.isfinite(old) & ~jnp.isfinite(new), np.uint8(at), place)
    return place.min(initial=_NONE)
