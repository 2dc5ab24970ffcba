"""What a program is being traced for. Operations choose their forms by it, so it affects only speed and rounding."""

import os
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

_chosen = jax.make_user_context()  # `jit` traces anew when it changes


class Target(NamedTuple):
    """A platform as JAX lowers for it, such as "cpu" or "cuda", and an NVIDIA card's compute capability.

    On a `crowded` CPU, every core runs a program of its own, as in a sweep.
    """

    platform: str
    capability: float = 0.0
    crowded: bool = False

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
            return cls("cuda", float(device.compute_capability))
        return cls(device.platform)


def target() -> Target:
    """Return what `targeting` has set, or else JAX's default device."""
    if _chosen.value is not None:
        return _chosen.value
    device = jax.default_device.value
    return Target.of(device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0])


def targeting(chosen: Target) -> AbstractContextManager[None]:
    return _chosen(chosen)


def usable_cores() -> int:
    """Count the CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
