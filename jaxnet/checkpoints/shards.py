"""Arrays that are split between hosts, as an Orbax checkpoint of which each host writes and reads its own shards."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxnet.checkpoints.tensors import DamagedFile, specs_in
from jaxnet.devices.hosts import largest_on_any_host
from jaxnet.errors import import_extra

_BYTES_AT_ONCE = 16 << 20


def orbax() -> Any:
    return import_extra("orbax.checkpoint", "hosts")


def begin_writing(folder: Path, arrays: Mapping[str, jax.Array]) -> tuple[dict[str, Any], Callable[[], None]]:
    """Start to write, on all hosts together. Return a record for `read`, and a function that waits for the end."""
    ocp = orbax()
    leaves = {name: [array.dtype.name, array.shape, _checksum(array)] for name, array in arrays.items()}
    # Trained weights hardly compress.
    writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(compression=ocp.options.CompressionPreset.NONE))
    writer.save(folder.absolute(), args=ocp.args.PyTreeSave({_key(name): array for name, array in arrays.items()}))
    return {"name": folder.name, "leaves": leaves}, writer.close


def read(
    folder: Path, record: Mapping[str, Any], shardings: Mapping[str, Sharding | None]
) -> Iterator[tuple[str, Any]]:
    """Yield the arrays that `shardings` names, checked. One without a sharding is a NumPy array."""
    ocp, specs = orbax(), specs_in(record)
    names = [name for name in specs if name in shardings]
    together = any(not sharding.is_fully_addressable for sharding in filter(None, map(shardings.get, names)))
    # No barrier, at which the others would wait for a host that found its shards damaged.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    reader = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    ends = dict(zip(names, itertools.accumulate(specs[name].nbytes for name in names), strict=True))
    for _, group in itertools.groupby(names, lambda name: ends[name] // _BYTES_AT_ONCE):
        keys = {_key(name): name for name in group}
        how = {
            key: ocp.ArrayRestoreArgs(sharding=shardings[name]) if shardings[name] else ocp.RestoreArgs(np.ndarray)
            for key, name in keys.items()
        }
        found, failure = {}, None
        try:
            wanted = ocp.args.PyTreeRestore(dict.fromkeys(keys, 0), how, partial_restore=True)
            found = reader.restore(import_extra("etils.epath", "hosts").Path(folder.absolute()), args=wanted)
        except Exception as error:  # Orbax raises many kinds, plain `Exception` among them.
            if any(word in f"{error!r} {error.__cause__!r}" for word in ("RESOURCE_EXHAUSTED", "MemoryError")):
                raise
            failure = error
        if largest_on_any_host(bool(failure))[0] if together else failure:
            raise DamagedFile(f"{folder} is damaged: {failure or 'another host cannot read it'}.") from failure
        for key, name in keys.items():
            if _checksum(found[key]) != record["leaves"][name][2]:
                raise DamagedFile(f"{folder} is damaged: the checksum of {name} does not match.")
            yield name, found.pop(key)


def _key(name: str) -> str:
    return name or "/"  # Orbax needs a name for a state that is one array.


def _checksum(array: Any) -> int:
    """Orbax does not notice changed bytes. This sum does, and is the same however the array is split."""
    return int(_mixed_sum(array.view(f"u{min(array.dtype.itemsize, 4)}") if isinstance(array, np.ndarray) else array))


@jax.jit
def _mixed_sum(array: jax.Array) -> jax.Array:
    words = array.view(f"u{min(array.dtype.itemsize, 4)}").astype(np.uint32)
    for axis in range(words.ndim):  # Adding each word's position makes a swap show.
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) * 0x9E3779B1 % 2**32)
        words += jax.lax.broadcasted_iota(np.uint32, words.shape, axis) * stride
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    return jnp.sum(words ^ words >> 13, dtype=np.uint32)
