"""Telling whether a checkpoint belongs to this run: by its settings, its start, its data and its arithmetic."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxnet.checkpoints import format1
from jaxnet.checkpoints.arithmetic import Arithmetic
from jaxnet.checkpoints.data import Data
from jaxnet.checkpoints.findings import Finding, differs
from jaxnet.checkpoints.fingerprints import digest
from jaxnet.devices.hosts import on_host, split_between_hosts, summed_over_hosts
from jaxnet.engine.state import TrainState
from jaxnet.tree import PyTree, named_leaves

_DIRECTION = np.tile(np.cos(np.arange(4093.0) ** 2), 16)


@dataclass(frozen=True)
class Identity:
    """What makes a run the run it is.

    Attributes:
        facts: Values that must be equal, under the names that an error gives them.
        start: The state before the first step.
        data: The training data, and then any other.
        arithmetic: None where the user's own settings name the run. They also answer for what cannot be compared.
        judged_every: The steps between early stopping's looks, if they are not epochs.
    """

    facts: Mapping[str, Any]
    start: PyTree
    data: Sequence[Data]
    arithmetic: Arithmetic | None
    judged_every: int | None

    @cached_property
    def record(self) -> dict[str, Any]:
        """The run, described in JSON."""
        return {
            "facts": json.loads(json.dumps(self.facts)),
            "start": [_sketch(leaf) for leaf in jax.tree.leaves(self.start)],
            "data": {data.name: data.record() for data in self.data},
            "arithmetic": self.arithmetic and self.arithmetic.record,
            "judged_every": self.judged_every,
        }

    @property
    def metrics(self) -> list[str] | None:
        """The names of the step's metrics, if it has been run."""
        return None if self.arithmetic is None else list(self.arithmetic.trial()[0])

    def finding(self, stored: Mapping[str, Any], version: int, start: PyTree) -> Finding | None:
        """Return a sure difference from a stored record, else a doubt, or None if the runs are shown to be the same.

        `start` is this run's, with the shapes of the stored run's moments in place of those that differ.
        """
        doubt = None
        for found in self._findings(stored, version, start):
            if found.certain:  # Later comparisons rely on the earlier ones.
                return found
            doubt = doubt or found
        return doubt if self.arithmetic else None

    def _findings(self, stored: Mapping[str, Any], version: int, start: PyTree) -> Iterator[Finding]:
        ours, arithmetic, named = self.record, self.arithmetic, self.arithmetic is None
        kept = [one is other for one, other in zip(*map(jax.tree.leaves, (start, self.start)), strict=True)]
        if not all(kept):
            ours = ours | {"facts": ours["facts"] | {"optimiser": _optimiser_fact(start)}}
            arithmetic = arithmetic and replace(arithmetic, start=start)
        for name in ours["facts"] | stored["facts"]:
            if stored["facts"].get(name) != ours["facts"].get(name):
                yield differs(name)
        if named == bool(stored["programs" if version == 1 else "arithmetic"]):
            yield differs("identity")
        if stored.get("judged_every", self.judged_every) != self.judged_every:
            yield differs("early stopping")
        for (old, size), (new, _) in compress(zip(stored["start"], ours["start"], strict=True), kept):
            if abs(old - new) > 1e-5 * size:  # Another processor may round an initialiser differently.
                yield differs("starting point")
        for name in stored["data"].keys() ^ ours["data"].keys():
            yield differs(name)
        first_batch = ours["data"]["data"]["first_batch"]
        if version == 1:
            for data in self.data:
                yield from format1.data_findings(stored, data)
            if arithmetic:
                same_batch = stored["first_batches"]["data"] == first_batch
                yield from format1.arithmetic_findings(stored, arithmetic, self.start, same_batch=same_batch)
            return
        for data in self.data:
            yield from data.findings(stored["data"][data.name], ours["data"][data.name], named=named)
        if arithmetic:
            # A loader's first batch may have another length each time.
            batches = {name: _reshaped(batch, stored["data"][name]) for name, batch in arithmetic.batches.items()}
            same_batch = stored["data"]["data"]["first_batch"] == first_batch
            yield from arithmetic.findings(stored["arithmetic"], batches, same_batch=same_batch)


def state_facts(state: PyTree) -> dict[str, Any]:
    if not isinstance(state, TrainState):
        return {"model (the state's shapes)": _shape_digest(state)}
    return {
        "model": _shape_digest((state.params, state.buffers)),
        "optimiser": _optimiser_fact(state),
        "seed": digest([on_host(state.key)]),
    }


def _optimiser_fact(state: TrainState) -> str:
    return _shape_digest(jax.tree.leaves(state.opt_state))


def _reshaped(batch: PyTree, stored: Mapping[str, Any]) -> PyTree:
    shapes = iter(stored["shapes"])
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(next(shapes), leaf.dtype), batch)


def _shape_digest(tree: PyTree) -> str:
    return digest(f"{path} {leaf.dtype} {leaf.shape}" for path, leaf in named_leaves(tree))


def _sketch(leaf: jax.Array) -> tuple[float, float]:
    """Return a projection that any real change moves, and the size to measure a move against."""
    if not jax.dtypes.issubdtype(leaf.dtype, np.floating):
        return int(digest([on_host(leaf)]), 16), 0
    if split_between_hosts(leaf):
        own = [shard for shard in leaf.addressable_shards if shard.replica_id == 0]
        each = (_sums(on_host(shard.data), [part.start or 0 for part in shard.index], leaf.shape) for shard in own)
        projection, squares = summed_over_hosts(sum(each, np.zeros(2)))
    else:
        projection, squares = _sums(on_host(leaf), [], leaf.shape)
    return float(projection), float(np.sqrt(squares))


def _sums(part: np.ndarray, corner: list[int], shape: tuple[int, ...]) -> np.ndarray:
    """Project and square the part of an array of `shape` that begins at `corner`, a little at a time."""
    sums, flat = np.zeros(2), part.reshape(-1)
    for start in range(0, len(flat), len(_DIRECTION)):
        if not (values := flat[start : start + len(_DIRECTION)]).any():
            continue
        values, direction = values.astype(np.float64), _DIRECTION[: len(values)]
        values[~np.isfinite(values)] = 0
        if part.shape != shape:
            within = np.unravel_index(np.arange(start, start + len(values)), part.shape)
            places = np.ravel_multi_index([at + first for at, first in zip(within, corner, strict=True)], shape)
            direction = _DIRECTION[places % len(_DIRECTION)]
        sums += (values * direction).sum(), (values**2).sum()
    return sums
