"""Keeping a CPU program's temporary memory from one call to the next.

XLA allocates it anew for each call, in one piece. glibc hands large pieces back to the system, so each call then waits
for fresh pages, which can take as long as the step itself. Pieces of under 64 MiB it can be told to keep.
"""

import ctypes
import os
import platform
from functools import cache
from typing import Any

import jax

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
_HEAP = 64 << 20  # a thread's heap, which glibc unmaps when it is empty unless the padding is as large
_PIECE = 60 << 20


@cache
def keep_free_memory() -> ctypes.CDLL | None:
    """Set up the allocator and return it, unless it is another one, the user has tuned it, or no CPU computes."""
    tuned = {"MALLOC_TOP_PAD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & set(os.environ)
    tuned_otherwise = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or tuned_otherwise or platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu":
        return None
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _HEAP // 2)  # the most that glibc takes before 2.35
    for setting in (_MMAP_THRESHOLD, _TRIM_THRESHOLD, _TOP_PAD):
        libc.mallopt(setting, _HEAP)
    return libc


def release_free_memory() -> None:
    """Hand what the allocator has kept back to the system."""
    if libc := keep_free_memory():
        libc.malloc_trim(0)


def options_to_keep_memory(largest_array: int) -> dict[str, Any]:
    """Return compiler options that cut the temporaries into pieces which the allocator keeps.

    Arrays of over half a piece would pack badly, and XLA logs a warning for each that exceeds one.
    """
    fits = keep_free_memory() and largest_array <= _PIECE // 2
    return {"xla_multiheap_size_constraint_per_heap": _PIECE} if fits else {}
