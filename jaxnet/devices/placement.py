"""Where the state and the batches live: on one device, or over a mesh of many."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jaxnet.batches import batch_rows, bytes_in, has_rows
from jaxnet.devices.explicit import specs_of, under_own_axes
from jaxnet.devices.hosts import largest_on_any_host
from jaxnet.dtypes import is_key, narrow
from jaxnet.tree import PyTree

type Devices = Sequence[jax.Device] | jax.Device | Mesh | None

_CPU_ROOM = 2 << 30
"""A CPU reports no free memory, and gains little from a second copy of large data."""


@dataclass(frozen=True)
class Placement:
    """A mesh, of one device or more, and the axis of it that batches are split over.

    Attributes:
        mesh: Where a run works. Its axes are Auto, since Explicit ones refuse the gather and uneven batches.
        own: The user's mesh, if there is one, on which results come back.
        ambient: What `jax.set_mesh` had set when the call began.
    """

    mesh: Mesh
    own: Mesh | None = None
    ambient: Mesh | None = None

    @classmethod
    def of(cls, devices: Devices, tree: PyTree, ambient: Mesh | None = None) -> "Placement":
        """Use `devices`, or else the `ambient` mesh, or else the devices that `tree` is on."""
        shardings = [leaf.sharding for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        widest = max(shardings, key=lambda sharding: (sharding.num_devices, _is_split(sharding)), default=None)
        widest = widest or jax.device_put(np.float32(0)).sharding
        held: Any = widest.mesh if isinstance(widest, NamedSharding) else list(widest.device_set)
        given = devices if devices is not None else ambient or held
        mesh = _auto_mesh(given)
        if not isinstance(given, Mesh):  # A list of all the devices of a mesh that is in use stands for that mesh.
            in_use = filter(None, (ambient, held if _is_split(widest) else None))
            given = next((each for each in in_use if set(each.devices.flat) == set(mesh.devices.flat)), given)
            mesh = _auto_mesh(given)
        order = list(held.devices.flat) if _is_split(widest) else []
        if set(order) == set(mesh.devices.flat) and order != list(mesh.devices.flat):  # One program has one order.
            return cls(Mesh(held.devices.reshape(mesh.devices.shape), mesh.axis_names), None, ambient)
        return cls(mesh, given if isinstance(given, Mesh) else None, ambient)

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        return tuple(self.mesh.devices.flat)

    @property
    def abstract_mesh(self) -> jax.sharding.AbstractMesh:
        """What lets a loss constrain its arrays by axis name alone."""
        return self.mesh.abstract_mesh if self.mesh.size > 1 else jax.sharding.AbstractMesh((), ())

    @property
    def many_hosts(self) -> bool:
        return self.mesh.is_multi_process

    @property
    def axis(self) -> str:
        return batch_axis(self.mesh.axis_names)

    def sharding(self, *spec: str | tuple[str, ...] | None) -> Sharding:
        if self.mesh.size == 1:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def put(self, tree: PyTree, *, fsdp: bool = False) -> PyTree:
        """Place arrays: those that the user has split stay so, and the rest are replicated or, under `fsdp`, split."""
        return jax.tree.map(lambda leaf: move(owned(leaf), self._sharding_for(leaf, fsdp)), narrow(tree))

    def handed_back(self, tree: PyTree) -> PyTree:
        """Return the same arrays on the user's own mesh. Nothing is copied."""
        own = self.own
        if own is None or (own == self.mesh and own.size > 1):
            return tree

        def relabelled(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array) or leaf.sharding.device_set != set(self.devices):
                return leaf
            if _is_split(leaf.sharding) and leaf.sharding.mesh != self.mesh:  # type: ignore[attr-defined]
                return leaf
            sharding = NamedSharding(own, getattr(leaf.sharding, "spec", PartitionSpec()))
            parts = [shard.data for shard in leaf.addressable_shards]
            return jax.make_array_from_single_device_arrays(leaf.shape, sharding, parts)

        with jax.set_mesh(None):
            return jax.tree.map(relabelled, tree)

    def calling_back[R](self, callback: Callable[..., R]) -> Callable[..., R]:
        """Let a callback see the state on the user's own mesh, and that mesh set if it was."""

        def called(state: PyTree, *rest: Any) -> R:
            with jax.set_mesh(self.ambient):
                return callback(self.handed_back(state), *rest)

        return called

    def with_own_axes[F: Callable[..., Any]](self, fn: F, first: PyTree, batch_at: int) -> F:
        """Let `fn`, of arrays like `first` and of a batch, name the Explicit axes of the user's mesh."""
        return under_own_axes(fn, self.own.abstract_mesh, self.axis, specs_of(first), batch_at) if self.own else fn

    def store(self, arrays: PyTree) -> PyTree:
        """Keep data on the devices: whole on each if that fits, or else a share of its rows. None if neither fits."""
        size, hosts = bytes_in(arrays), self.many_hosts
        too_large = [float(not self.has_room(part)) for part in (size, size // self.mesh.size)]
        too_large = largest_on_any_host(*too_large) if hosts else too_large

        def stored(array: np.ndarray) -> jax.Array:
            if not too_large[0]:
                return from_host(array, self.sharding())
            rows = -(-len(array) // self.mesh.size)

            def share(index: Any) -> np.ndarray:
                part = array[index]
                return np.pad(part, [(0, rows - len(part))] + [(0, 0)] * (part.ndim - 1)) if len(part) < rows else part

            shape = (rows * self.mesh.size, *array.shape[1:])
            return jax.make_array_from_callback(shape, self.sharding(self.mesh.axis_names), share)

        return None if all(too_large) else jax.tree.map(stored, narrow(arrays))

    def _sharding_for(self, leaf: Any, fsdp: bool) -> Sharding:
        own, spec = getattr(leaf, "sharding", None), PartitionSpec()
        if isinstance(own, NamedSharding) and _is_split(own) and own.device_set == set(self.devices):
            if (mesh := _auto_mesh(own.mesh)) != self.mesh:  # type: ignore[arg-type]
                return NamedSharding(mesh, own.spec)
            spec = own.spec
        return self.sharding(*(self.with_fsdp(spec, leaf.shape) if fsdp else spec))

    def with_fsdp(self, spec: PartitionSpec, shape: tuple[int, ...]) -> PartitionSpec:
        """Add the batches' axis to a spec that lacks it, at the longest of an array's free axes that divides."""
        names, parts = [*spec, *[None] * (len(shape) - len(spec))], self.mesh.shape[self.axis]
        free = [at for at, size in enumerate(shape) if names[at] is None and size % parts == 0]
        if not free or self.axis in jax.tree.leaves(names):
            return spec
        at = max(free, key=shape.__getitem__)
        return PartitionSpec(*names[:at], self.axis, *spec[at + 1 :])

    def split(self, batch: PyTree) -> PyTree:
        """Inside a compiled program, spread a batch's rows over the devices, evenly or not."""
        if self.mesh.size == 1:
            return batch
        rows, sharding = batch_rows(batch), self.sharding(self.axis)
        return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, sharding) if has_rows(x, rows) else x, batch)

    def share(self, rows: int) -> np.ndarray | slice:
        """Return which of a batch's rows this host sends. The last repeats until all devices have as many."""
        padded = self._padded(rows)
        if padded == rows and not self.many_hosts:
            return slice(None)
        slices = self.sharding(self.axis).addressable_devices_indices_map((padded,)).values()
        return np.minimum(np.unique([np.arange(padded)[index] for index in slices]), rows - 1)

    def send(self, stack: np.ndarray, rows: int | None) -> jax.Array:
        """Send a stack of arrays: this host's `share` of batches of `rows` rows, or with no `rows` whole ones."""
        if rows is None:
            return jax.make_array_from_process_local_data(self.sharding(), stack, stack.shape)
        shape = (len(stack), self._padded(rows), *stack.shape[2:])
        return jax.make_array_from_process_local_data(self.sharding(None, self.axis), stack, shape)

    def _padded(self, rows: int) -> int:
        return rows + -rows % self.mesh.shape[self.axis]

    def has_room(self, size: int) -> bool:
        """Tell whether each device can hold `size` more bytes and keep half its free memory for the step."""
        room = math.inf
        for device in self.mesh.local_devices:
            stats = device.memory_stats() or {}
            known = "bytes_limit" in stats
            room = min(
                room, (stats["bytes_limit"] - stats["bytes_in_use"]) / 2 if known else _CPU_ROOM / self.mesh.size
            )
        return size <= room


@contextmanager
def placed(devices: Devices, tree: PyTree) -> Iterator[Placement]:
    """Choose the placement for a call. A mesh from `jax.set_mesh` counts as `devices`, and is set aside meanwhile."""
    ambient = jax.sharding.get_mesh()
    with jax.set_mesh(None):
        yield Placement.of(devices, tree, None if ambient.empty else ambient)


def batch_axis(names: Sequence[str]) -> str:
    """Return the axis of a mesh that batches are split over."""
    return next((name for name in names if name in ("data", "batch")), names[0])


def _auto_mesh(devices: Devices) -> Mesh:
    if isinstance(devices, Mesh):
        return Mesh(devices.devices, devices.axis_names)
    listed = list(devices) if isinstance(devices, Sequence) else [devices]
    if not listed or not all(isinstance(d, jax.Device) for d in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"devices must be a mesh or a list of distinct devices from jax.devices(), not {devices!r}.")
    return Mesh(np.array(listed), ("data",))


def _is_split(sharding: Sharding) -> bool:
    return isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated


def from_host(array: np.ndarray, sharding: Sharding) -> jax.Array:
    """Send each of this host's devices its part. `jax.device_put` would first gather all hosts' copies to compare."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def move(leaf: Any, sharding: Sharding) -> jax.Array:
    """`jax.device_put`, also from one host's devices to those of all, where JAX checks that the hosts agree."""
    if sharding.is_fully_addressable or not isinstance(leaf, jax.Array) or not leaf.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    if is_key(leaf):
        return jax.random.wrap_key_data(move(jax.random.key_data(leaf), sharding), impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(leaf), sharding)


def owned(leaf: Any) -> Any:
    """Return a leaf that a run can keep."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()  # A CPU device may adopt the caller's buffer, which the caller may then change.
    # A weak type would become a strong one in the first step, and no longer fit the compiled program.
    return jax.lax.convert_element_type(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
