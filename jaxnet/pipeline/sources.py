"""Stored arrays, and how a row number picks an element from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnet.pipeline.arrays import as_array, count_rows, refuse_unclear_list
from jaxnet.pipeline.nests import Nest, combine, describe, map_leaves

_LONGEST_STORED_RANGE = 2**20


@dataclass(frozen=True, eq=False)
class AsInt32:
    """Tokens that are stored in fewer bytes, but are int32 to a model and to the digests that tell runs apart."""

    stored: np.ndarray
    dtype = np.dtype(np.int32)

    @property
    def size(self) -> int:
        return self.stored.size

    def __getitem__(self, chosen: slice) -> "AsInt32":
        return AsInt32(self.stored[chosen])

    def pieces(self) -> Iterator[np.ndarray]:
        return (self.stored[at : at + 2**16].astype(self.dtype) for at in range(0, self.size, 2**16))


@dataclass(frozen=True, eq=False)
class Source:
    """What an index plan reads from.

    Attributes:
        arrays: The stored NumPy arrays or memory maps, uncopied.
        gather: `gather(arrays, rows)` picks the elements with those row numbers; `rows` has any shape.
        length: The number of rows.
        traceable: Whether `gather` is pure indexing, and so works on traced JAX arrays too.
        overlapping: Whether neighbouring rows share data.
        meaning: What `arrays` stand for, if they are a compact form of it.
    """

    arrays: Nest
    gather: Callable[[Nest, Any], Nest]
    length: int
    traceable: bool = True
    overlapping: bool = False
    meaning: AsInt32 | None = None

    def __repr__(self) -> str:
        return f"<Source of {describe(self.arrays)}>"

    def layout(self, shape: tuple[int, ...] = ()) -> Nest:
        """Return arrays with the dtypes and shapes that rows of this shape gather, without reading any."""
        nothing = self.gather(self.arrays, np.zeros((0, *shape), np.intp))
        return map_leaves(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape[1:]), nothing)


def _gather_rows(arrays: Nest, rows: Any) -> Nest:
    def pick(leaf: Any) -> Any:
        # `take` is up to twice as fast as indexing, but would first copy the whole of an array that is strided.
        if type(leaf) is np.ndarray and leaf.flags.c_contiguous and leaf.flags.aligned:
            return leaf.take(rows, 0)
        return leaf[rows]

    return map_leaves(pick, arrays)


def of_arrays(nest: Nest) -> Source:
    """Row i is the slice i of each array."""
    arrays = map_leaves(as_array, nest)
    if type(nest) is list and len(nest) in (2, 3) and arrays.ndim > 1:  # as long as (x, y) or (x, y, weights)
        refuse_unclear_list("from_arrays got", nest)
    return Source(arrays, _gather_rows, count_rows(arrays))


def of_range(numbers: range) -> Source:
    """Row i is the number i of a range. A long range is computed and never stored."""
    if len(numbers) <= _LONGEST_STORED_RANGE:
        return of_arrays(np.arange(numbers.start, numbers.stop, numbers.step))
    return Source((), lambda _, rows: numbers.start + numbers.step * rows, len(numbers), traceable=False)


def of_tokens(tokens: Any, length: int, *, overlapping: bool) -> Source:
    """Row i is the window of `length` tokens from offset i, with the same window one token later."""
    meaning = tokens if isinstance(tokens, AsInt32) else None
    tokens = meaning.stored if meaning else as_array(tokens)
    if tokens.ndim == 0 or len(tokens) <= length:
        raise ValueError(f"Windows of {length} need an array of at least {length + 1} tokens, not {describe(tokens)}.")
    steps = np.arange(length, dtype=np.int32)

    def gather(tokens: Any, rows: Any) -> tuple[Any, Any]:
        window = rows[..., None] + steps
        x, y = tokens[window], tokens[window + 1]
        return (x.astype(np.int32), y.astype(np.int32)) if meaning else (x, y)

    return Source(tokens, gather, len(tokens) - length, len(tokens) < 2**31, overlapping, meaning)


def side_by_side(sources: Sequence[Source], rebuild: Callable[[Sequence[Nest]], Nest]) -> Source:
    """Row i is the row i of every source, put into a nest by `rebuild`."""

    def gather(arrays: Nest, rows: Any) -> Nest:
        return rebuild([source.gather(part, rows) for source, part in zip(sources, arrays, strict=True)])

    return Source(
        tuple(source.arrays for source in sources),
        gather,
        min(source.length for source in sources),
        all(source.traceable for source in sources),
        any(source.overlapping for source in sources),
    )


def end_to_end(first: Source, second: Source) -> Source:
    """The rows of one source and then those of another with the same shapes, in the wider of their dtypes."""

    def gather(arrays: Nest, rows: np.ndarray) -> Nest:
        early = rows < first.length

        def merge(parts: Sequence[np.ndarray]) -> Any:
            merged = np.empty((*rows.shape, *parts[0].shape[1:]), np.result_type(*parts))
            merged[early], merged[~early] = parts
            return merged[()]

        parts = [first.gather(arrays[0], rows[early]), second.gather(arrays[1], rows[~early] - first.length)]
        return combine(merge, parts)

    overlapping = first.overlapping or second.overlapping
    return Source((first.arrays, second.arrays), gather, first.length + second.length, False, overlapping)
