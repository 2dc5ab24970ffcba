"""The stages that only reorder and select. Each is both arithmetic on positions and a loop over a stream."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnet.pipeline import shuffling
from jaxnet.pipeline.arrays import stack, stack_padded
from jaxnet.pipeline.nests import Nest, combine
from jaxnet.pipeline.stages import NO_ROW, Cardinality, Reordering, Reshuffling

_STAND_IN_BUFFER = 1024


@dataclass(eq=False)
class Pin(Reordering):
    """One pass of the parent, whatever the epoch."""

    epoch: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reshuffling = None

    def stream(self, epoch: int) -> Iterator[Nest]:
        return self.parent.elements(self.epoch)

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self.parent.rows(self.epoch, positions)


@dataclass(eq=False)
class Shuffle(Reordering):
    """A new order in each epoch from `first_epoch` on."""

    buffer: int | None
    seed: int
    first_epoch: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cardinality == math.inf:
            self.source = None
        if not self.repeated:
            self.reshuffling = Reshuffling(self.seed, self.buffer or _STAND_IN_BUFFER, full=self.buffer is None)
        # Two shuffles with one seed must be independent: the same swap made twice undoes itself.
        self._entropy = (self.seed, self.parent.count(Shuffle))
        self._latest: tuple[int, Callable[[np.ndarray], np.ndarray]] | None = None

    def stream(self, epoch: int) -> Iterator[Nest]:
        if epoch < self.first_epoch:
            return self.parent.elements(epoch)
        return shuffling.shuffled(self.parent.elements(epoch), self.buffer, (*self._entropy, epoch))

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if epoch < self.first_epoch:
            return self.parent.rows(epoch, positions)
        latest = self._latest  # read once, as another thread may be in another epoch
        if latest is None or latest[0] != epoch:
            assert isinstance(self.cardinality, int)
            permute = shuffling.permutation(self.cardinality, self.buffer, (*self._entropy, epoch))
            latest = self._latest = (epoch, permute)
        return self.parent.rows(epoch, latest[1](positions))


@dataclass(eq=False)
class Sample(Reordering):
    """New draws with replacement in each epoch. `bounds` are the running sums of the chances, and end in 1."""

    bounds: np.ndarray
    draws: int
    seed: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cardinality, self.repeated, self.reshuffling = self.draws, True, None

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        numbers = shuffling.uniform(positions, (self.seed, self.parent.count(Sample), epoch))
        return self.parent.rows(epoch, self.bounds.searchsorted(numbers, "right"))


@dataclass(eq=False)
class Repeat(Reordering):
    """Several passes of the parent, or with `times=None`, passes without end."""

    times: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.repeated, self.reshuffling = True, None
        if self.times == 0 or self.cardinality == 0:
            self.cardinality = 0
        elif self.times is None:
            self.cardinality = math.inf
        elif self.cardinality is not None:
            self.cardinality *= self.times

    def _parent_epoch(self, epoch: int, lap: int) -> int:
        return epoch * (self.times or 2**64) + lap

    def stream(self, epoch: int) -> Iterator[Nest]:
        for lap in itertools.count() if self.times is None else range(self.times):
            empty = True
            for element in self.parent.elements(self._parent_epoch(epoch, lap)):
                empty = False
                yield element
            if empty and self.times is None:
                return

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if not isinstance(self.parent.cardinality, int):
            return self.parent.rows(self._parent_epoch(epoch, 0), positions)
        laps, places = np.divmod(positions, self.parent.cardinality)
        if not self.count(RANDOM):
            return self.parent.rows(0, places)
        rows = np.empty((len(positions), *self.shape), np.intp)
        by_lap = np.argsort(laps, kind="stable")
        for group in np.split(by_lap, np.flatnonzero(np.diff(laps[by_lap])) + 1):
            rows[group] = self.parent.rows(self._parent_epoch(epoch, int(laps[group[0]])), places[group])
        return rows


@dataclass(eq=False)
class Batch(Reordering):
    """Stacks of consecutive elements. `padding` is the padded shapes and the padding values."""

    size: int
    drop_remainder: bool = False
    padding: tuple[Nest, Nest] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding is not None:
            self.source = None
        width = self.size
        if isinstance(length := self.cardinality, int):
            self.cardinality = _count_groups(length, self.size, self.drop_remainder)
            width = min(width, max(length, 1))
        self.shape = (width, *self.shape)
        if self.reshuffling:
            self.reshuffling = self.reshuffling._replace(buffer=max(2, self.reshuffling.buffer // self.size))

    def stream(self, epoch: int) -> Iterator[Nest]:
        for group in _groups(self.parent.elements(epoch), self.size, self.drop_remainder):
            yield combine(stack, group) if self.padding is None else combine(stack_padded, group, *self.padding)

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        places = positions[:, None] * self.shape[0] + np.arange(self.shape[0])
        present = places < self.parent.cardinality
        rows = np.full((len(positions), *self.shape), NO_ROW)
        rows[present] = self.parent.rows(epoch, places[present])
        return rows


@dataclass(eq=False)
class Select(Reordering):
    """Some groups of consecutive elements, as `Batch` would cut them: a slice, or a mask over all groups."""

    chosen: slice | np.ndarray
    size: int = 1
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.chosen, np.ndarray):
            self._groups: range | np.ndarray = np.flatnonzero(self.chosen)
        elif isinstance(length := self.cardinality, int):
            self._groups = range(_count_groups(length, self.size, self.drop_remainder))[self.chosen]
        else:
            self._groups = range(sys.maxsize)[self.chosen]
        self.cardinality = self._count()

    def _count(self) -> Cardinality:
        length, groups = self.parent.cardinality, self._groups
        if len(groups) == 0:
            return 0
        if length is None or (length == math.inf and isinstance(self.chosen, slice) and self.chosen.stop is None):
            return length
        return (len(groups) - 1) * self.size + int(min(self.size, length - int(groups[-1]) * self.size))

    def stream(self, epoch: int) -> Iterator[Nest]:
        if self.cardinality == 0:
            return iter(())
        groups = _groups(self.parent.elements(epoch), self.size, self.drop_remainder)
        if isinstance(self.chosen, np.ndarray):
            return itertools.chain.from_iterable(itertools.compress(groups, self.chosen))
        chosen = self.chosen
        return itertools.chain.from_iterable(itertools.islice(groups, chosen.start, chosen.stop, chosen.step))

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        ranks, places = np.divmod(positions, self.size)
        groups = self._groups
        numbers = groups.start + groups.step * ranks if isinstance(groups, range) else groups[ranks]
        return self.parent.rows(epoch, numbers * self.size + places)


@dataclass(eq=False)
class Lanes(Reordering):
    """Deals the parent's elements into contiguous lanes, and takes every `stride`-th of each lane in turn."""

    lanes: int
    stride: int
    steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cardinality = self.lanes * self.steps

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        step, lane = np.divmod(positions, self.lanes)
        return self.parent.rows(epoch, (lane * self.steps + step) * self.stride)


RANDOM = (Shuffle, Sample)
"""The stages whose order changes from epoch to epoch."""


def _count_groups(length: int, size: int, drop_remainder: bool) -> int:
    return length // size if drop_remainder else -(-length // size)


def _groups(elements: Iterable[Any], size: int, drop_remainder: bool) -> Iterator[list[Any]]:
    group = []
    for element in elements:
        group.append(element)
        if len(group) == size:
            yield group
            group = []
    if group and not drop_remainder:
        yield group
