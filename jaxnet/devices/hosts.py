"""Runs that span several processes, on JAX's distributed runtime."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jaxnet.dtypes import is_key
from jaxnet.tree import PyTree

_SILENT_SECONDS = 10


def join_hosts(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Make this process one of a run's many. Call it before any other use of JAX, then pass `devices=jax.devices()`.

    With no arguments, JAX detects the cluster (Slurm, Open MPI, a TPU pod). Otherwise process 0 listens on
    `coordinator`, given as `HOST:PORT`, and on no other address unless `JAX_COORDINATOR_BIND_ADDRESS` names one.
    From here on an uncaught error ends the process at once, so that the others notice.
    """
    if processes is not None and process_id is not None and not 0 <= process_id < processes:
        raise ValueError(f"process_id must be from 0 to {processes - 1}, but got {process_id}.")
    coordinator, bind = coordinator or os.getenv("JAX_COORDINATOR_ADDRESS"), os.getenv("JAX_COORDINATOR_BIND_ADDRESS")
    if coordinator and not bind:
        coordinator = bind = _reachable(coordinator)
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method=None if None in (coordinator, processes, process_id) else "deactivate",
        coordinator_bind_address=bind,
        heartbeat_timeout_seconds=_SILENT_SECONDS,
    )
    show = sys.excepthook

    def show_and_leave(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        leave(1)

    sys.excepthook = show_and_leave


def _reachable(coordinator: str) -> str:
    """Debian and Ubuntu map a machine's own name to 127.0.1.1. Other hosts know it by its address on the network."""
    name, _, port = coordinator.rpartition(":")
    found = name
    with suppress(OSError):  # A name may come to resolve only later, and JAX waits for that.
        found = socket.gethostbyname(name)
    if found == name or name.lower() == "localhost" or not ipaddress.ip_address(found).is_loopback:
        return coordinator
    try:
        return f"{_outward_address()}:{port}"
    except OSError as error:
        raise ValueError(
            f"{name} is {found} on this machine, where no other host can reach it. "
            "Give the coordinator by its address on the network, or as localhost for one machine."
        ) from error


def _outward_address() -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(("192.0.2.1", 9))  # This only looks up the default route, and sends nothing.
        return probe.getsockname()[0]


def leave(status: int) -> NoReturn:
    """End the process now. An ordinary exit would wait minutes for the other hosts."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextmanager
def leaving_if_a_host_is_lost() -> Iterator[None]:
    """Turn a broken connection to another host into a message and an exit."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or not any(word in str(error).lower() for word in ("gloo", "nccl", "unavailable")):
            raise
        print(f"Lost contact with another host. Start the run again to resume it.\n{error}", file=sys.stderr)
        leave(1)


def largest_on_any_host(*values: float) -> list[float]:
    """Agree on some numbers. Every host must call this at the same point."""
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(axis=0).tolist()


def summed_over_hosts(values: np.ndarray) -> np.ndarray:
    """Add up float64 values, which travel as bytes lest JAX narrow them. Every host must call this together."""
    return multihost_utils.process_allgather(values.view(np.uint8)).view(np.float64).sum(axis=0)


def split_between_hosts(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated)


def on_host(leaf: Any) -> np.ndarray:
    """Return any array, a random key too, as a NumPy array. For a split one, every host must call this together."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return np.asarray(leaf)
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    leaf = on_every_host(leaf) if split_between_hosts(leaf) else leaf
    # JAX keeps the host's copy for as long as the array lives, so ask through a second array on the same buffers.
    parts = [leaf] if leaf.sharding.num_devices == 1 else [shard.data for shard in leaf.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, parts))


def on_every_host(tree: PyTree) -> PyTree:
    """Give each host a whole copy of arrays that lie on many. Every host must call this at the same point."""

    def local(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return leaf
        return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec())).addressable_data(0)  # type: ignore[attr-defined]

    return jax.tree.map(local, tree)
