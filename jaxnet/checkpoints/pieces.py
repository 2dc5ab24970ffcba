"""Reading an array's bytes without copying it whole, and without keeping a memory map in memory."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

PIECE_BYTES = 4 << 20


def pieces(array: np.ndarray) -> Iterator[memoryview]:
    """Yield the bytes of an array in C order, a few megabytes at a time."""
    rows = np.atleast_1d(array)
    at_once = PIECE_BYTES // max(1, rows[:1].nbytes, abs(rows.strides[0]))
    if not at_once and rows.ndim > 1:
        for row in rows:
            yield from pieces(row)
        return
    for start in range(0, len(rows), at_once or 1):
        yield np.ascontiguousarray(rows[start : start + (at_once or 1)]).reshape(-1).view(np.uint8).data
        _release_pages(array)


def _release_pages(array: Any) -> None:
    """The pages of a memory map that were read would count as this process's memory from then on."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    # A copy-on-write map would lose its changes.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(array.base, "madvise"):
        array.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
