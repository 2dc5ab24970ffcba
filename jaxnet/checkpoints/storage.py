"""Pytrees of arrays as safetensors files.

Each leaf is a tensor named by its path. One JSON manifest in the file's metadata holds what safetensors cannot: the
tree's structure, what each leaf was, and the user's metadata.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxnet.checkpoints import shards
from jaxnet.checkpoints.atomic import FilePath
from jaxnet.checkpoints.migration import as_asked, as_stored, placement_of
from jaxnet.checkpoints.tensors import CODES, RESERVED, Spec, TensorFile, begin_writing, opened
from jaxnet.devices.hosts import on_host, split_between_hosts
from jaxnet.dtypes import is_key
from jaxnet.engine.weights import Weights
from jaxnet.tree import PyTree, named_leaves, path_name, select

_SCALARS = (bool, int, float, complex, str)


def save(path: FilePath, tree: PyTree, metadata: Any = None) -> None:
    """Write any pytree of arrays to a safetensors file, atomically, with `metadata` that JSON can hold."""
    begin_saving(path, tree, metadata, {})()


def begin_saving(path: FilePath, tree: PyTree, metadata: Any, parts: Mapping[str, Any]) -> Callable[[], None]:
    """Read the leaves that no part holds. Return what completes the file, in any thread."""
    arrays, notes = {}, {}
    for name, leaf in uniquely_named(tree).items():
        array, notes[name] = encode(name, leaf)
        if any(name in part["leaves"] for part in parts.values()):
            continue
        if split_between_hosts(array):
            raise ValueError(f"{name} is spread over hosts. Save it with fit's checkpoint=, and use jn.consolidate.")
        arrays[name] = array
    manifest = {"tree": _structure(tree, iter(notes)), "leaves": notes, "metadata": metadata, **parts}
    specs = {name: Spec(array.dtype, array.shape) for name, array in arrays.items()}
    return begin_writing(path, manifest, specs, ((name, on_host(array)) for name, array in arrays.items()))


def load(path: FilePath, like: PyTree = None) -> PyTree:
    """Read a tree back, bit for bit.

    Without `like`, dicts, lists, tuples and None return as they were, other nodes as dicts, and a safetensors file
    from elsewhere as a flat dict. `like` is a tree of arrays or `jax.ShapeDtypeStruct`s that the file must match, and
    gives the result its node types and shardings. 64-bit values that JAX would narrow return as NumPy arrays.
    """
    with opened(path) as file:
        if like is None:
            notes, arrays = file.manifest["leaves"], _arrays(file, dict.fromkeys(file.specs))
            return _rebuild(file.manifest["tree"], {name: _decode(array, notes[name]) for name, array in arrays})
        names = uniquely_named(like)
        if names.keys() < file.specs.keys():
            extra = _some([name for name in file.specs if name not in names])
            raise ValueError(f"{path} holds {extra}, which the template lacks. jn.restore loads part of a file.")
        return _filled(file, like, names)


def restore(path: FilePath, into: PyTree, only: str | Iterable[str] = "*") -> PyTree:
    """Return `into` with the leaves that match `only` read from a file, as in `only=["*", "!head"]` to fine-tune.

    Where `into` is `Weights`, a pattern names a layer's params and its buffers together.
    """
    if isinstance(into, Weights):
        layers = select(dict(named_leaves(into.params) + named_leaves(into.buffers)), only)
        chosen = {f"{part}/{name}".rstrip("/") for part in into._fields for name in layers}
    else:
        chosen = select(into, only)
    if not chosen:
        raise ValueError(f"only={only!r} leaves nothing to restore from {path}.")
    names = [name for name, (at, _) in zip(uniquely_named(into), named_leaves(into), strict=True) if at in chosen]
    with opened(path) as file:
        return _filled(file, into, names)


def consolidate(checkpoint: FilePath, path: FilePath) -> None:
    """Copy a checkpoint to one plain safetensors file, with the frozen weights and the shards that lie beside it.

    It goes leaf by leaf, so one process can do it for a state that is larger than its memory.
    """
    with opened(checkpoint) as file:
        manifest = {"tree": file.manifest["tree"], "leaves": file.manifest["leaves"], "metadata": file.metadata}
        begin_writing(path, manifest, file.specs, _arrays(file, dict.fromkeys(file.specs)))()


def read_metadata(path: FilePath) -> Any:
    """Return the metadata given to `save`, checked."""
    with opened(path) as file:
        file.check_header()
        return file.metadata


def _filled(file: TensorFile, like: PyTree, names: Collection[str]) -> PyTree:
    """Return `like` with the leaves of these names read from a file."""
    stored = as_stored(like, {name: file.specs[name] for name in names if name in file.specs})
    leaves = uniquely_named(like) | dict(read_leaves(file, stored, names))
    return as_asked(jax.tree.unflatten(jax.tree.structure(like), leaves.values()), like)


def read_leaves(file: TensorFile, like: PyTree, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yield leaves one at a time, checked against those of `like` and placed like them."""
    leaves, notes = uniquely_named(like), file.manifest["leaves"]
    wanted = {name: leaves[name] for name in names}
    for name, leaf in wanted.items():
        _check(file, name, leaf)
    shardings = {name: placement_of(leaf) for name, leaf in wanted.items()}
    for name, array in _arrays(file, shardings):
        if notes[name]["kind"] in ("python", "key") or type(wanted[name]) in _SCALARS:
            yield name, _decode(array, notes[name], shardings[name])
        else:
            on_device = isinstance(wanted[name], (jax.Array, jax.ShapeDtypeStruct))
            yield name, _decode(array, {"kind": "jax" if on_device else "numpy"}, shardings[name])


def _arrays(file: TensorFile, shardings: Mapping[str, Sharding | None]) -> Iterator[tuple[str, Any]]:
    """Yield the named arrays of a file and its parts. Only shards come placed."""
    yield from ((name, array) for name, array in file.arrays() if name in shardings)
    for kind, part in file.parts.items():
        if shardings.keys().isdisjoint(part["leaves"]):
            continue
        if not (path := file.path.resolve().with_name(part["name"])).exists():
            raise FileNotFoundError(
                f"{file.path} needs {path.name} beside it. Copy both, or make one file of them with jn.consolidate."
            )
        if kind == "shards":
            yield from shards.read(path, part, shardings)
        else:
            with opened(path) as frozen:
                yield from _arrays(frozen, shardings)


def _check(file: TensorFile, name: str, like: Any) -> None:
    if name not in file.specs:
        raise ValueError(f"{file.path} has no {name}. It holds {_some(list(file.specs))}, so it is of another model.")
    found, note = file.specs[name], file.manifest["leaves"][name]
    if note["kind"] == "key":
        data = jax.ShapeDtypeStruct(found.shape, found.dtype)
        found = jax.eval_shape(partial(jax.random.wrap_key_data, impl=note["impl"]), data)
    expected = like if hasattr(like, "dtype") else np.asarray(like)
    # A Python number has a kind but no width, and a jitted step turns it into an array.
    loose = note["kind"] == "python" or type(like) in _SCALARS
    same_kind = loose and getattr(found.dtype, "kind", "") == getattr(expected.dtype, "kind", "")
    if found.shape != expected.shape or not (same_kind or found.dtype == expected.dtype):
        raise ValueError(
            f"{name} is {found.dtype}{list(found.shape)} in {file.path}, but {expected.dtype}{list(expected.shape)} "
            "here. To load only the other leaves, use jn.restore with only=[...]."
        )


def uniquely_named(tree: PyTree) -> dict[str, Any]:
    """Name leaves by path. Keys with slashes can give two leaves one path, and two names are reserved."""
    leaves: dict[str, Any] = {}
    for name, leaf in named_leaves(tree):
        while name in leaves or name in RESERVED:
            name += "'"
        leaves[name] = leaf
    return leaves


def _structure(node: PyTree, names: Iterator[str]) -> Any:
    if node is None:
        return None
    if jax.tree_util.all_leaves([node]):
        return next(names)
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if type(node) in (list, tuple):
        return {type(node).__name__: [_structure(child, names) for _, child in children]}
    keys = [path[0].key if isinstance(path[0], jax.tree_util.DictKey) else path_name(path) for path, _ in children]
    return {"dict": [[key, _structure(child, names)] for key, (_, child) in zip(keys, children, strict=True)]}


def _rebuild(structure: Any, leaves: dict[str, Any]) -> PyTree:
    if not isinstance(structure, dict):
        return None if structure is None else leaves[structure]
    ((kind, children),) = structure.items()
    if kind == "dict":
        return {_hashable(key): _rebuild(child, leaves) for key, child in children}
    return (list if kind == "list" else tuple)(_rebuild(child, leaves) for child in children)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def encode(name: str, leaf: Any) -> tuple[Any, dict[str, Any]]:
    """Return a leaf as a plain array, where it lies, and a note of what it was."""
    note: dict[str, Any] = {"kind": "python" if type(leaf) in _SCALARS else "numpy"}
    array: Any
    if is_key(leaf):
        array, note = jax.random.key_data(leaf), {"kind": "key", "impl": str(jax.random.key_impl(leaf))}
    elif isinstance(leaf, jax.Array):
        array, note = leaf if leaf.size else np.empty(leaf.shape, leaf.dtype), {"kind": "jax"}
    else:
        array = np.asarray(leaf)
    if array.dtype.hasobject or array.dtype.names:
        raise TypeError(f"Cannot save {name}: a {type(leaf).__name__} of dtype {array.dtype} is no plain array.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.name not in CODES:
        note["dtype"] = array.dtype.str if array.dtype.kind in "SU" else array.dtype.name
    return array, note


def _decode(array: Any, note: Mapping[str, Any], sharding: Sharding | None = None) -> Any:
    if note["kind"] == "python":
        return array.item()
    if note["kind"] == "numpy" or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    if sharding is None or sharding.is_fully_addressable:
        array = jax.device_put(array, sharding)
    elif isinstance(array, np.ndarray):  # `device_put` would send it to all hosts, to check that they agree.
        array = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return jax.random.wrap_key_data(array, impl=note["impl"]) if note["kind"] == "key" else array


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (", ..." if len(names) > 6 else "") if names else "no arrays"
