"""Batches on their way to the devices, in blocks of many steps.

An index plan whose arrays fit is *resident*: the arrays are sent once and a block is only row numbers. Everything else
is *streamed*: a background thread stacks batches and sends them while the last block computes.
"""

import inspect
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.batches import as_batch, batch_rows, bytes_in, first_sizes, has_rows, signature
from jaxnet.devices.placement import Placement
from jaxnet.engine.passes import Pass, leave_open, left_open
from jaxnet.engine.state import TrainState
from jaxnet.pipeline import Dataset
from jaxnet.pipeline.prefetch import in_background
from jaxnet.reports.averages import is_metric
from jaxnet.tree import PyTree

_MOST_STEPS = 1024
_MOST_BYTES = 16 << 20
_LONGEST_WAIT = 0.2
"""Seconds after which a block leaves part full, so that a slow source does not hold training up."""


@dataclass(frozen=True)
class Block:
    """Up to `capacity` batches of one shape. The capacity follows from that shape, so one program serves them all.

    Attributes:
        count: How many entries of `stack` are real.
        batch: The shapes of one batch.
        stack: One entry per step, on the devices.
        stored: The resident arrays, if any.
        select: Makes a batch from `stored` and one entry.
    """

    count: int
    batch: PyTree
    stack: PyTree
    stored: PyTree
    select: Callable[[PyTree, PyTree], PyTree]

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.stack)[0])

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return first_sizes(self.batch)

    def batch_at(self, index: Any, stored: PyTree, stack: PyTree) -> PyTree:
        return self.select(stored, jax.tree.map(lambda entries: entries[index], stack))


class _Share(NamedTuple):
    """This host's part of a batch: for each leaf, the rows of the whole batch, or None if it is not split."""

    local: PyTree
    rows: tuple[int | None, ...]


class Feed:
    """The passes over `batches`, which is a `Dataset` or any iterable of batches."""

    def __init__(self, batches: Iterable[Any], placement: Placement, *, resident: bool, name: str = "batches") -> None:
        if isinstance(batches, tuple | Mapping | str) or hasattr(batches, "shape") or not _is_iterable(batches):
            raise TypeError(
                f"{name} must be a Dataset, a list or another iterable of batches, but is a {type(batches).__name__}. "
                "For arrays, use jn.Dataset.from_arrays((x, y)).batch(64)."
            )
        self.batches, self.name, self._placement = batches, name, placement
        self.source = batches.source if isinstance(batches, Dataset) else None
        self.one_shot = isinstance(batches, Iterator)
        # An iterator written by hand may well start again in its `__iter__`.
        self.cannot_restart = self.one_shot and not inspect.isfunction(type(batches).__iter__)
        self.length = _length(batches)
        self._first_sizes: tuple[int, ...] | None = None
        self._may_reside = resident and self.source is not None
        self._pass: Pass | None = None
        # What training has drawn ahead from an iterator cannot be had again.
        self._new_pass = partial(Pass, batches, copying=resident and self.one_shot)
        self._share = cache(placement.share)
        self._x64 = jax.enable_x64.value  # A thread does not inherit it.

    def over(self, batches: Iterable[Any]) -> "Feed":
        """Return a feed with passes of its own. Where both read the same resident arrays, they share one copy."""
        feed = Feed(batches, self._placement, resident=self._may_reside)
        if feed.source is self.source:
            feed._stored = self._stored
        return feed

    def first_batch(self, epoch: int, *, anew: bool = False) -> PyTree:
        """Look at the first batch of a pass. The pass stays open, unless `anew` asks to start it again."""
        if anew and not self.one_shot:
            self._pass = None
        if self._pass is None or self._pass.epoch != epoch:
            self._pass = self._new_pass(epoch)
        for first in self._pass.first():
            if not jax.tree.leaves(first):
                raise ValueError(f"The first of {self.name} is {first!r}, which holds no array.")
            return as_batch(first)
        raise self.empty()

    def empty(self) -> ValueError:
        if self.one_shot:
            return ValueError(f"{self.name} is an iterator that has run out. Pass a Dataset or a list instead.")
        return ValueError(f"{self.name} is empty: a pass over it gave no batch.")

    def blocks(self, epoch: int, offset: int = 0, limit: int | None = None) -> Generator[Block, None, None]:
        """Yield a pass from batch number `offset` on. Past `limit` batches, nothing more is taken from a stream."""
        if self._stored is not None:
            return (self._resident_block(rows) for rows in self._row_blocks(epoch, offset))
        if self.source is not None:
            return in_background(self._stacked(itertools.islice(self._gathered(epoch, offset), limit)), 1)
        return self._streamed(epoch, offset, limit)

    def go_on_from(self, state: TrainState) -> bool:
        """Take up the pass over these batches that `state` left open, and tell whether a run can go on inside it."""
        if (found := left_open(state.offset)) is None or found.batches is not self.batches:
            return not self.one_shot
        self._pass = found
        if self.cannot_restart:  # What is left of it makes the next pass.
            found.begin_at(int(state.offset), found.epoch + 1)
        return not self.cannot_restart

    def leave_with(self, state: TrainState) -> None:
        """Keep an unfinished pass over a stream open for as long as `state` lives, so that it is not read again."""
        found, self._pass, offset = self._pass, None, int(state.offset)
        keeps_no_place = self.source is None and not isinstance(self.batches, Sequence)
        if keeps_no_place and found and found.epoch == int(state.epoch) and offset and found.reaches(offset):
            found.forget_before(offset)
            leave_open(state.offset, found)

    def block_at(self, epoch: int, offset: int) -> Block | None:
        """Return a block of one batch where that takes nothing from a stream: any of a plan, or the first."""
        if self._stored is not None:
            return self._resident_block(next(self._row_blocks(epoch, offset))[:1])
        return next(self._stacked([self._share_of(self.first_batch(epoch))])) if offset == 0 else None

    def weight_of(self, block: Block, metrics: Mapping[str, Any]) -> int:
        """Return what a batch of `block` weighs in the average of a metric that does not give its own weight."""
        sizes = block.sizes
        if not all(map(is_metric, metrics.values())):
            first = self._first_sizes = self._first_sizes or sizes
            # While all lengths keep their proportions, it does not matter which of them counts the examples.
            if [size * first[0] for size in sizes] != [size * sizes[0] for size in first]:
                raise ValueError(
                    f"Averages weigh each batch by its examples, but their number is unclear in {self.name}: one "
                    f"batch has arrays of length {' and '.join(map(str, first))}, and another of length "
                    f"{' and '.join(map(str, sizes))}. Use jn.supervised, which counts the targets, or return the "
                    "loss and each metric among an Objective's metrics as jn.Mean(value, examples)."
                )
        return sizes[0]

    def require_batches(self) -> None:
        """Refuse a `Dataset` of single examples, whose first axis would pass for a batch's."""
        if isinstance(self.batches, Dataset) and self.batches.unbatched:
            raise ValueError(
                f"{self.name} is a Dataset of single examples rather than batches. Add .batch(size) to it. If its "
                "elements are batches already, add .unbatch() first."
            )

    def row_numbers(self, epoch: int, offset: int) -> np.ndarray | None:
        """Return the rows of the stored arrays that make up a batch, if there are such."""
        return None if self.source is None else next(self._row_blocks(epoch, offset))[0]

    def _streamed(self, epoch: int, offset: int, limit: int | None) -> Generator[Block, None, None]:
        if self._pass is None or self._pass.epoch != epoch or not self._pass.reaches(offset):
            self._pass = self._new_pass(epoch)
        shares = map(self._share_of, itertools.islice(self._pass.read_from(offset), limit))
        with closing(in_background(self._stacked(shares), 1)) as blocks:
            for block in blocks:
                yield block
                offset += block.count
                self._pass.forget_before(offset)

    def _row_blocks(self, epoch: int, offset: int) -> Iterator[np.ndarray]:
        assert isinstance(self.batches, Dataset)
        for run in self.batches.row_blocks(epoch, offset):
            capacity = self._capacity(4 * run.shape[1])
            yield from (run[start : start + capacity] for start in range(0, len(run), capacity))

    @staticmethod
    def _capacity(bytes_per_step: int) -> int:
        return min(_MOST_STEPS, max(1, _MOST_BYTES // max(1, bytes_per_step)))

    @cached_property
    def _stored(self) -> PyTree:
        if not self._may_reside or self.source is None:
            return None
        arrays = self.source.arrays
        on_disk = any(isinstance(array, np.memmap) for array in jax.tree.leaves(arrays))
        return None if on_disk else self._placement.store(arrays)

    def _resident_block(self, rows: np.ndarray) -> Block:
        assert self.source is not None
        stack = np.zeros((self._capacity(4 * rows.shape[1]), rows.shape[1]), np.int32)
        stack[: len(rows)] = rows
        one_row = as_batch(self.source.gather(self.source.arrays, rows[0, :1]))
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows.shape[1], *x.shape[1:]), x.dtype), one_row)
        return Block(len(rows), batch, self._placement.send(stack, None), self._stored, self.source.gather)

    def _gathered(self, epoch: int, offset: int) -> Iterator[_Share]:
        assert self.source is not None
        for run in self._row_blocks(epoch, offset):
            for rows in run[:, self._share(run.shape[1])]:  # Each host reads only its own rows.
                with jax.enable_x64(self._x64):
                    local = as_batch(self.source.gather(self.source.arrays, rows))
                yield _Share(local, (run.shape[1],) * len(jax.tree.leaves(local)))

    def _share_of(self, batch: Any) -> _Share:
        with jax.enable_x64(self._x64):
            leaves, structure = jax.tree.flatten(as_batch(batch))
        rows = batch_rows(leaves)
        if rows == 0:
            raise ValueError(f"{self.name} holds a batch with no rows.")
        local = [leaf[self._share(rows)] if has_rows(leaf, rows) else leaf for leaf in leaves]
        return _Share(
            jax.tree.unflatten(structure, local), tuple(rows if has_rows(leaf, rows) else None for leaf in leaves)
        )

    def _stacked(self, shares: Iterable[_Share]) -> Iterator[Block]:
        wait = -math.inf  # The first batch goes alone, so that training starts at once.
        for _, group in itertools.groupby(shares, lambda share: (signature(share.local), share.rows)):
            for first in group:
                capacity, deadline = self._capacity(bytes_in(first.local)), time.perf_counter() + wait
                stacks = [_aligned_empty((capacity, *x.shape), x.dtype) for x in jax.tree.leaves(first.local)]
                count = 0
                try:
                    for share in itertools.chain([first], group):
                        for stack, leaf in zip(stacks, jax.tree.leaves(share.local), strict=True):
                            stack[count] = leaf  # Copied at once: the producer may refill its buffer.
                        count += 1
                        if count == capacity or time.perf_counter() > deadline:
                            break
                finally:  # The batches before an error are trained on too.
                    yield self._streamed_block(count, stacks, first)
                # Hosts must cut their blocks alike, so there the clock has no say.
                wait = math.inf if self._placement.many_hosts else _LONGEST_WAIT

    def _streamed_block(self, count: int, stacks: list[np.ndarray], like: _Share) -> Block:
        structure = jax.tree.structure(like.local)

        def select(_: None, entry: list[jax.Array]) -> PyTree:
            return jax.tree.unflatten(structure, [x if n is None else x[:n] for x, n in zip(entry, rows, strict=True)])

        rows = like.rows
        shapes = [x.shape[1:] if n is None else (n, *x.shape[2:]) for x, n in zip(stacks, rows, strict=True)]
        batch = jax.tree.unflatten(
            structure, [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, stacks, strict=True)]
        )
        with jax.enable_x64(self._x64):
            return Block(count, batch, list(map(self._placement.send, stacks, rows)), None, select)


def _is_iterable(batches: Any) -> bool:
    return isinstance(batches, Iterable) or hasattr(batches, "__getitem__")


def _length(batches: Iterable[Any]) -> float | None:
    if isinstance(batches, Dataset):
        return batches.cardinality
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over an iterable has the method but no answer.
        return None


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate on a 64-byte boundary, which a CPU device adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
