"""Scoring a little data with the trace of an earlier call. Starting the engine would take longer than the work."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxnet.batches import as_batch, bytes_in, first_sizes
from jaxnet.devices.placement import Placement
from jaxnet.devices.target import Target, targeting
from jaxnet.programs.fixed import first_like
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
    if count > _MOST_BATCHES or placement.mesh.size > 1 or placement.own or (kept := first_like(fn)) is None:
        return None
    device, jitted, results, rows = placement.devices[0], _jitted(kept), [], []
    if not all(isinstance(leaf, jax.Array) and leaf.device == device for leaf in jax.tree.leaves(weights)):
        weights = placement.put(weights)
    with targeting(Target.of(device)), jax.default_device(device):
        for batch in map(as_batch, batches):
            if not 0 < count * bytes_in(batch) <= _MOST_BYTES:
                return None
            results.append(jitted(*weights, batch))
            rows.append(first_sizes(batch)[0])
    results = jax.tree.map(np.asarray, results)
    return None if any(np.isnan(x).any() for x in jax.tree.leaves(results)) else list(zip(results, rows, strict=True))


@lru_cache(maxsize=32)
def _jitted(fn: Callable[..., Result]) -> Callable[..., Metrics]:
    objective = Objective(fn)  # No layer of jaxnet draws noise in inference, so any key will do.
    return jax.jit(lambda params, buffers, batch: objective(params, buffers, batch, jax.random.key(0), False)[1][1])
