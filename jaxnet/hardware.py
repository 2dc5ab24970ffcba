"""What jaxnet asks of the machine, beyond JAX's devices. Traced programs may depend on the answers."""

import os


def usable_cores() -> int:
    """Count the CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
