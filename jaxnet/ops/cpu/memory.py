"""Control over what XLA's CPU back end keeps in memory, within a program and between calls."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxnet.devices.target import target

REUSED_BYTES = 30 << 20
"""glibc gives a larger block back to the system when it is freed, so that each call has to fault it in anew."""
_MOST_KEPT_BYTES = 128 << 20


def stored(x: Array, zero: Array | int = 0) -> Array:
    """Return `x`, computed once into memory, in row-major order, instead of again inside every loop that reads it.

    XLA fuses loops without regard for repeated work or for vector code. It cannot fuse through a scatter, and one that
    adds nothing, in place, is free. With `optimization_barrier` instead, convolutional networks take 1.4 times as long.
    It also waits for the integer `zero`.
    """
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim + 1)), (), (0,))
    # Two updates, as one would become a fusible slice; unequal, as XLA would spend a loop on filling them.
    places, nothing = np.array([[1], [0]], np.int32), np.array([0.0, -0.0], x.dtype).reshape(2, *(1,) * x.ndim)
    return lax.scatter_add(x, places + zero, nothing, numbers, mode="drop")


def compiler_options(largest_array: int, devices: int) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # XLA uses half of AVX-512's width unless asked.
    # XLA prints warnings about an array that fits no block, and cannot store a program that has several blocks.
    if largest_array <= REUSED_BYTES and not jax.config.values["jax_compilation_cache_dir"]:
        options["xla_multiheap_size_constraint_per_heap"] = REUSED_BYTES
    if target().crowded:  # Sharing a loop or a product out among threads would only cost.
        options |= {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_experimental_ynn_fusion_type": ""}
    return options


def hoards_memory(compiled: jax.stages.Compiled) -> bool:
    """Tell whether the temporaries are too large to keep between calls, which each of XLA's threads would do."""
    memory = compiled.memory_analysis()
    return memory is not None and memory.temp_size_in_bytes > _MOST_KEPT_BYTES
