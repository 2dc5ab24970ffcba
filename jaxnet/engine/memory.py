"""When memory is short: setting arrays aside, and saying what did not fit."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
import numpy as np

from jaxnet.batches import bytes_in
from jaxnet.devices.hosts import on_host
from jaxnet.dtypes import is_key
from jaxnet.engine.state import TrainState
from jaxnet.programs.compiling import release_freed_memory
from jaxnet.tree import PyTree

_MOST_HOARDED_BYTES = 16 << 20
_hoarded = 0


def note_freed(like: PyTree) -> None:
    """Count the source of a copy as freed. Left to itself, glibc would hoard a whole state that is copied by leaf."""
    global _hoarded
    if (_hoarded := _hoarded + bytes_in(like)) >= _MOST_HOARDED_BYTES:
        release_freed_memory()
        _hoarded = 0


class Shelf:
    """Keeps one tree of arrays in a temporary file rather than in memory. Each host keeps its own shards."""

    def __init__(self, tree: PyTree, chosen: Sequence[bool]) -> None:
        """The leaves that are not `chosen` stay where they are."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        leaves, structure = jax.tree.flatten(tree)
        kept = [self._written(leaf) if goes else leaf for leaf, goes in zip(leaves, chosen, strict=True)]
        self._tree = jax.tree.unflatten(structure, kept)

    def _written(self, leaf: jax.Array) -> jax.Array | jax.ShapeDtypeStruct:
        if is_key(leaf):
            return leaf.copy()
        try:
            for shard in leaf.addressable_shards:
                self._file.write(on_host(shard.data).reshape(-1).view(np.uint8))
            self._file.flush()  # A full disk must show while the state is still there.
        except OSError as error:
            error.add_note(
                "The best state waits in a temporary file. Pass checkpoint=, or set TMPDIR to a larger disk."
            )
            raise
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)

    def take(self) -> PyTree:
        self._file.seek(0)
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else self._read(leaf), self._tree)

    def _read(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        shape, parts = like.sharding.shard_shape(like.shape), []
        for device in like.sharding.addressable_devices_indices_map(like.shape):
            part = np.frombuffer(self._file.read(math.prod(shape) * like.dtype.itemsize), like.dtype).reshape(shape)
            parts.append(jax.block_until_ready(jax.device_put(part, device)))
            note_freed(part)
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)


class OutOfMemory(jax.errors.JaxRuntimeError, MemoryError):
    """A device ran out of memory in training. The message says what takes it up, and how to use less."""


@contextmanager
def explaining_memory(state: Callable[[], PyTree], working: Callable[[], int | None] = lambda: None) -> Iterator[None]:
    """Turn a device's lack of memory into `OutOfMemory`. `working` gives the bytes that a step needs while it runs."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, OutOfMemory) or not any(s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        tree, activations = state(), working()
        parts = {"params": tree.params, "optimiser state": tree.opt_state} if isinstance(tree, TrainState) else {}
        sizes = [f"{name} {_size(_bytes_per_device(part))}" for name, part in (parts or {"state": tree}).items()]
        sizes.append(f"activations and gradients {_size(activations) if activations else 'unknown until it compiles'}")
        explained = OutOfMemory(
            f"Training ran out of device memory. On each device, a step needs: {', '.join(sizes)}. For fewer "
            "activations, pass microbatches=4 or precision='bfloat16', wrap blocks in nn.Remat, or use smaller "
            "batches. For a smaller state, pass fsdp=True with several devices, or freeze= what need not be trained. "
            f"JAX said: {str(error).splitlines()[0]}"
        )
        for name in vars(error).keys() & {"state", "history", "__notes__"}:
            setattr(explained, name, getattr(error, name))
        raise explained from error


def _bytes_per_device(tree: PyTree) -> int:
    shapes = [(x.sharding.shard_shape(x.shape) if x.sharding else x.shape, x.dtype) for x in jax.tree.leaves(tree)]
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)


def _size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:,.{int(power > 0)}f} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
