"""Comparing a run with a folder in format 1, which records less than is needed to show every run the same."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxnet.batches import bytes_in
from jaxnet.checkpoints.arithmetic import REWORDED, Arithmetic, libraries, losses_in
from jaxnet.checkpoints.data import Data, batch_digest
from jaxnet.checkpoints.findings import Finding, differs, unknown
from jaxnet.checkpoints.fingerprints import digest
from jaxnet.devices.hosts import on_host
from jaxnet.engine.state import TrainState
from jaxnet.pipeline import Dataset
from jaxnet.programs.outlines import outline, spelled_out
from jaxnet.tree import PyTree

_MOST_HASHED_BYTES = 1 << 30
_HASHED_BATCHES = 64
_PADDING = (
    "If its model reads padded input, the cause may be that an earlier jaxnet let the padding count; "
    "jn.load(jn.Checkpoints(folder).latest()) still reads its state"
)


def data_findings(stored: Mapping[str, Any], data: Data) -> Iterator[Finding]:
    batches, first = data.feed.batches, data.first_batch()
    ours = {"length": str(data.feed.length), "dtypes": [str(leaf.dtype) for leaf in jax.tree.leaves(first)]}
    stride = 0
    if isinstance(batches, list):
        stride = 1 + len(batches) * bytes_in(first) // _MOST_HASHED_BYTES
        ours["content"] = digest(map(batch_digest, batches[::stride]))
    elif isinstance(batches, Dataset):
        arrays = [array for array in jax.tree.leaves(batches.stored_arrays()) if not array.dtype.hasobject]
        stride = 1 + bytes_in(arrays) // _MOST_HASHED_BYTES
        ours["content"] = digest(array[::stride] for array in arrays)
        if batches.source is not None:
            each = itertools.chain.from_iterable(batches.row_blocks(data.epoch))
            ours["order"] = digest(rows.astype(np.int64) for rows in itertools.islice(each, _HASHED_BATCHES))
    if stored["data"][data.name] != ours or data.starts_otherwise(stored["first_batches"][data.name]):
        yield differs(data.name)
    elif stride != 1 or not (isinstance(batches, list) or "order" in ours):
        yield unknown(f"an earlier jaxnet recorded too little of its {data.name}")


def arithmetic_findings(
    stored: Mapping[str, Any], arithmetic: Arithmetic, start: PyTree, *, same_batch: bool
) -> Iterator[Finding]:
    """The step's formula was recorded in one platform's forms, so the recorded trial must answer for it."""
    update = arithmetic.traced_update()
    if update is None or digest(spelled_out(outline(update.jaxpr))) != stored["programs"].get("optimiser"):
        comparable = update is not None and stored["toolchain"][:2] == libraries()
        yield differs("optimiser") if comparable else REWORDED
    if not same_batch:
        yield REWORDED
        return
    state, metrics = arithmetic.step(start)
    loss = sum(losses_in(metrics).values())
    for found in arithmetic.judged_by(stored["trial"][:1], [loss], stored["toolchain"][3]):
        yield found._replace(text=f"{found.text}. {_PADDING}") if found.certain else found
    ends = start, arithmetic.step(state)[0]
    before, after = (map(on_host, jax.tree.leaves(s.params if isinstance(s, TrainState) else s)) for s in ends)
    with np.errstate(invalid="ignore"):
        moved = sum(np.nansum(np.abs(b - a)) for a, b in zip(before, after, strict=True) if a.dtype.kind == "f")
    if not np.isclose(moved, stored["trial"][1], rtol=1e-4, atol=0):
        yield REWORDED  # No gap is sure: Adam makes whole steps of mere rounding, and bfloat16's sums have changed.
