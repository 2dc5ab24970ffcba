"""Scoring a little data with the trace of an earlier call. Starting the engine would take longer than the work."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxnet.batches import as_batch, bytes_in, first_sizes
from jaxnet.devices.placement import Placement
from jaxnet.devices.target import Target, targeting
from jaxnet.programs.fixed import meaning_of
from jaxnet.training.objective import Metrics, Objective, Result
from jaxnet.tree import PyTree

_MOST_BATCHES = 32
_MOST_BYTES = 1 << 20


def by_shortcut(
    fn: Callable[..., Result], weights: PyTree, batches: Iterable[Any], count: float, placement: Placement
) -> list[tuple[Metrics, int]] | None:
    """Return the metrics of an objective's `fn`, on the host, for each of `count` batches, with its rows.

    None leaves the work to the engine: where `fn` may read something that has changed, where there is much data, and
    where there is a fault to explain.
    """
    if count > _MOST_BATCHES or placement.mesh.size > 1 or placement.own or (meaning := meaning_of(fn)) is None:
        return None
    device, jitted, results, rows = placement.devices[0], _jitted(meaning), [], []
    if not all(isinstance(leaf, jax.Array) and leaf.device == device for leaf in jax.tree.leaves(weights)):
        weights = placement.put(weights)
    with targeting(Target.of(device)), jax.default_device(device):
        for batch in map(as_batch, batches):
            if not 0 < count * bytes_in(batch) <= _MOST_BYTES:
                return None
            # Waited for at once: the producer may refill its buffer.
            results.append(jax.tree.map(np.asarray, jitted(_Current(fn), *weights, batch)))
            rows.append(first_sizes(batch)[0])
    return None if any(np.isnan(x).any() for x in jax.tree.leaves(results)) else list(zip(results, rows, strict=True))


@dataclass(frozen=True)
class _Current:
    """All of these are equal, so `jit` keeps its traces. It makes any new one from the function at hand."""

    fn: Callable[..., Result] = field(compare=False)


@lru_cache(maxsize=32)
def _jitted(meaning: Hashable) -> Callable[..., Metrics]:
    def score(current: _Current, params: PyTree, buffers: PyTree, batch: PyTree) -> Metrics:
        # No layer of jaxnet draws noise in inference, so any key will do.
        return Objective(current.fn)(params, buffers, batch, jax.random.key(0), False)[1][1]

    return jax.jit(score, static_argnums=0)
