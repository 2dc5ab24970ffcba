"""What every stage of a pipeline provides, and how a pass over one is read."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxnet.pipeline.arrays import unequal_shapes
from jaxnet.pipeline.nests import Nest
from jaxnet.pipeline.sources import Source

type Cardinality = int | float | None  # a count, math.inf, or None for unknown

NO_ROW = -1
_ROWS_PER_BLOCK = 2**18
_PASSES_PER_BLOCK = 256  # each pass over a tiny repeated set costs a permutation


class Reshuffling(NamedTuple):
    """How an order changes between epochs. A stream imitates a `full` shuffle with `buffer` elements."""

    seed: int
    buffer: int
    full: bool


class Stage:
    """One step of a pipeline. Every stage can `stream`; one that has a `source` can also compute its `rows`."""

    parents: tuple["Stage", ...] = ()
    cardinality: Cardinality = None
    source: Source | None = None
    shape: tuple[int, ...] = ()  # of the rows behind one element: () for an example, (size,) for a batch
    repeated: bool = False
    reshuffling: Reshuffling | None = None  # set where a selection would change between epochs, and so leak

    def stream(self, epoch: int) -> Iterator[Nest]:
        """Yield one pass by consuming the parents' elements."""
        raise NotImplementedError

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the source's rows for these positions in a pass. `NO_ROW` fills up a short batch."""
        raise NotImplementedError

    def elements(self, epoch: int) -> Iterator[Nest]:
        """Yield one pass, straight from the source where there is one."""
        if self.source is None:
            yield from self.stream(epoch)
            return
        arrays, gather = self.source.arrays, self.source.gather
        for block in self.row_blocks(epoch):
            for index in range(len(block)):
                yield gather(arrays, block[index, ...])  # indexing by an array copies, even by one without axes

    def row_blocks(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """Yield the rows of a pass from the element `start` on, in runs of elements of one shape."""
        assert self.source is not None and self.cardinality is not None
        rows_per_block = min(_ROWS_PER_BLOCK, _PASSES_PER_BLOCK * self.source.length)
        step = max(1, rows_per_block // int(np.prod(self.shape)))
        while start < self.cardinality:
            stop = int(min(start + step, self.cardinality))
            yield from _runs(self.rows(epoch, np.arange(start, stop)))
            start = stop

    def count(self, kind: type["Stage"] | tuple[type["Stage"], ...]) -> int:
        """Count the stages of one kind in the pipeline that ends here."""
        return sum(isinstance(stage, kind) for stage in self.upstream())

    def upstream(self) -> Iterator["Stage"]:
        """Yield this stage and all before it."""
        yield self
        for parent in self.parents:
            yield from parent.upstream()


@dataclass(eq=False)
class Rows(Stage):
    """The rows of a source, in order."""

    source: Source = field()  # without the default that `Stage` has

    def __post_init__(self) -> None:
        self.cardinality = self.source.length

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        return positions


@dataclass(eq=False)
class Transform(Stage):
    """A stage with one parent, from which it takes its properties unless it sets others."""

    parent: Stage

    def __post_init__(self) -> None:
        self.parents = (self.parent,)
        self.cardinality = self.parent.cardinality
        self.repeated = self.parent.repeated
        self.reshuffling = self.parent.reshuffling


@dataclass(eq=False)
class Reordering(Transform):
    """A transform that only moves elements about, and so keeps an index plan a plan."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source, self.shape = self.parent.source, self.parent.shape


def _runs(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Cut a block wherever its elements change shape, and trim `NO_ROW` away."""
    present = rows != NO_ROW
    if present.all():
        yield rows
        return
    axes = range(1, rows.ndim)
    shapes = np.stack([present.any(tuple(set(axes) - {axis})).sum(1) for axis in axes], axis=1)
    changes = np.flatnonzero((shapes[1:] != shapes[:-1]).any(1)) + 1
    ragged = np.flatnonzero(present.sum(tuple(axes)) != shapes.prod(1))
    for start, stop in itertools.pairwise(sorted({0, *changes, *ragged, len(rows)})):
        if start in ragged:
            raise unequal_shapes("a full batch", "a short one")
        yield rows[(slice(start, stop), *map(slice, shapes[start]))]
