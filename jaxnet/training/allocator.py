"""Keeping a CPU program's temporary memory from one call to the next.

XLA allocates it anew for each call, in one piece. glibc hands large pieces back to the system, so each call then waits
for fresh pages, which can take as long as the step itself. Pieces of up to 32 MiB it can be told to keep.
"""

import ctypes
import os
import platform
from functools import cache
from typing import Any

import jax

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
_HEAP = 64 << 20  # glibc unmaps a thread's empty heaps unless the padding is as large as one


def options_to_reuse_memory() -> dict[str, Any]:
    """Return compiler options that cut the temporaries into pieces which the allocator keeps."""
    return {"xla_multiheap_size_constraint_per_heap": 30 << 20} if jax.default_backend() == "cpu" and _glibc() else {}


def release_free_memory() -> None:
    """Hand what the allocator has kept back to the system."""
    if jax.default_backend() == "cpu" and (libc := _glibc()):
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    """Set up the allocator, unless it is another one or the user has tuned it."""
    tuned = {"MALLOC_TOP_PAD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & set(os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    libc = ctypes.CDLL(None)
    # The two thresholds are those that glibc reaches by itself. Setting the padding stops it from raising them.
    for setting, size in [(_MMAP_THRESHOLD, _HEAP // 2), (_TRIM_THRESHOLD, _HEAP), (_TOP_PAD, _HEAP)]:
        libc.mallopt(setting, size)
    return libc
