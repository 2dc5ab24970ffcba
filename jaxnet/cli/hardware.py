"""Starting JAX: on which devices, with which other hosts, and with its compilation cache."""

import glob
import os
import re
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

import jaxnet as jn
from jaxnet.datasets.named import cache_folder

_CACHE_BYTES = 2**30
_INSTALL = {
    "gpu": 'In your copy of jaxnet, run pip install ".[cuda13]", or ".[cuda12]" for an older driver or card.',
    "tpu": 'On a TPU machine, run pip install ".[tpu]" in your copy of jaxnet.',
}


@dataclass(frozen=True)
class Cluster:
    """How to find the other processes of a run."""

    detect: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def join(self) -> None:
        given = [value is not None for value in (self.coordinator, self.processes, self.process_id)]
        if not self.detect and not any(given):
            return
        if not self.detect and not all(given):
            raise ValueError("--coordinator, --processes and --process-id go together. Give all three.")
        if self.coordinator is not None:
            address = re.fullmatch(r".+:(\d{1,5})", self.coordinator)
            if not address or not 0 < int(address[1]) < 2**16:
                raise ValueError(f"--coordinator must be HOST:PORT, but got {self.coordinator!r}.")
        try:
            jn.join_hosts(self.coordinator, self.processes, self.process_id)
        except (RuntimeError, ValueError) as error:
            advice = (
                "" if all(given) else " If JAX detects no cluster, give --coordinator, --processes and --process-id."
            )
            raise ConnectionError(f"Could not join the other hosts: {error}{advice}") from error


def start(kind: str | None, cluster: Cluster | None = None) -> list[jax.Device]:
    """Return all the devices of a kind, or of the best kind, on all hosts."""
    if kind == "cpu":
        jax.config.update("jax_platforms", "cpu")  # or JAX would take a GPU's memory all the same
    _use_compilation_cache()
    if cluster:
        cluster.join()
    try:
        devices = jax.devices(kind)
    except RuntimeError as error:
        if kind not in _INSTALL:
            raise OSError(f"JAX cannot start: {error}") from error
        advice = (kind == "gpu" and _idle_gpu()) or _INSTALL[kind]
        raise ValueError(f"--device {kind}: JAX sees no {kind.upper()}. {advice}") from error
    if kind is None and devices[0].platform == "cpu" and (remark := _idle_gpu()):
        print(remark, file=sys.stderr)
    return devices


def in_brief(devices: list[jax.Device]) -> str:
    """Describe devices in a few words, as in `4 x NVIDIA H100 (gpu) on 2 hosts`."""
    first, hosts = devices[0], len({device.process_index for device in devices})
    kind = first.platform if first.device_kind == first.platform else f"{first.device_kind} ({first.platform})"
    return f"{len(devices)} x " * (len(devices) > 1) + kind + f" on {hosts} hosts" * (hosts > 1)


def listing() -> list[str]:
    """Describe each device in a line."""
    devices = start(None)
    lines = [f"JAX {jax.__version__} sees {in_brief(devices)}"]
    for device in devices:
        limit = (device.memory_stats() or {}).get("bytes_limit")
        lines.append(
            f"{device.platform}:{device.id}  {device.device_kind}" + (f"  {limit / 2**30:.1f} GiB" if limit else "")
        )
    return lines


def say(*lines: object) -> None:
    """Print, on the first host alone."""
    if lines and jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)


def _idle_gpu() -> str | None:
    """Say so if the NVIDIA driver knows a GPU, to be called when JAX does not."""
    with suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            names = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=10, check=True).stdout
            if names.strip():
                hidden = [name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ]
                advice = f"Check {' and '.join(hidden)}. " * bool(hidden) + _INSTALL["gpu"]
                return f"This machine has a GPU that JAX cannot use ({names.partition(' (')[0].strip()}). {advice}"
    return None


def _use_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder() / "compiled"
        with suppress(OSError):  # a read-only home costs time, and nothing else
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
                _drop_unreadable_entries(folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # by default, quick ones are not kept


def _drop_unreadable_entries(folder: Path) -> None:
    """A kill or a full disk can cut an entry short. JAX then only warns, and writes it anew only if it is gone."""
    show = warnings.showwarning

    def drop_or_show(message: Warning | str, *where: Any, **options: Any) -> None:
        if found := re.match(r"Error reading persistent compilation cache entry for '(.*?)'", str(message)):
            for entry in folder.glob(f"{glob.escape(found[1])}-*"):
                entry.unlink(missing_ok=True)
        else:
            show(message, *where, **options)

    warnings.showwarning = drop_or_show  # type: ignore[assignment]
