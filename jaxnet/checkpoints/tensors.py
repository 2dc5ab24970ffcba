"""One safetensors file, written and read a tensor at a time, with a manifest, checksums and a format version.

The library checks a file's layout, but it writes only tensors that are all in memory, and reads into buffers that JAX
would copy. A header holds at most 100 MB, so in format 2 long metadata is a tensor of JSON text. In format 3 some
leaves lie beside the file. A file has the lowest format that can hold it.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np
import safetensors

from jaxnet.checkpoints.atomic import FilePath, drafted
from jaxnet.checkpoints.pieces import PIECE_BYTES, pieces

FORMAT = 3
_MANIFEST, _FORMAT_KEY = "jaxnet", "jaxnet_format"
_LONG_METADATA, _MOST_INLINE_BYTES = "__jaxnet_metadata__", 1 << 20
RESERVED = ("__metadata__", _LONG_METADATA)
PARTS = ("frozen", "shards")
"""The entries of a manifest that name a file or a folder beside it, and the leaves which that holds."""

CODES = {"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}
"""The dtypes that every reader knows. Any other is written as bytes, and named in its leaf's note."""
CODES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES = {code: name for name, code in CODES.items()} | {"C64": "complex64", "F8_E4M3": "float8_e4m3fn"}
_DTYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_DTYPES |= {"F8_E8M0": "float8_e8m0fnu"}
_ALIGNMENT = 64  # A CPU device adopts such a buffer, and copies any other.


class DamagedFile(ValueError):
    """A file that is truncated, fails its checksum, or is no safetensors file at all."""


class Spec(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def specs_in(part: Mapping[str, Any]) -> dict[str, Spec]:
    """Return the leaves of one of a manifest's `PARTS`."""
    return {name: Spec(np.dtype(dtype), tuple(shape)) for name, (dtype, shape, *_) in part["leaves"].items()}


def begin_writing(
    path: FilePath,
    manifest: Mapping[str, Any],
    specs: Mapping[str, Spec],
    arrays: Iterable[tuple[str, np.ndarray]],
) -> Callable[[], None]:
    """Hand the arrays, in any order, to the system's file cache. Return what completes the file without them."""
    byte, long = np.dtype(np.uint8), b""
    specs = {n: s if s.dtype.name in CODES else Spec(byte, (*s.shape, s.dtype.itemsize)) for n, s in specs.items()}
    manifest = {_FORMAT_KEY: 1, **manifest}
    if len(text := json.dumps(manifest["metadata"], default=_jsonable).encode()) > _MOST_INLINE_BYTES:
        long, specs[_LONG_METADATA] = text, Spec(byte, (len(text),))
        manifest |= {_FORMAT_KEY: 2, "metadata": None}
    if manifest.keys() & PARTS:
        manifest[_FORMAT_KEY] = FORMAT
    manifest = json.loads(json.dumps(manifest, default=_jsonable))  # as a reader will see it
    manifest["header_crc32"] = _checksum(manifest, specs, lambda name: [long] * (name == _LONG_METADATA))

    entries = _entries(specs)

    def header(checksum: int) -> bytes:
        own = {_MANIFEST: json.dumps({**manifest, "crc32": checksum})}
        return json.dumps({"__metadata__": own, **entries}, separators=(",", ":")).encode()

    room = math.ceil(len(header(2**32)) / 8) * 8
    starts = {name: 8 + room + entry["data_offsets"][0] for name, entry in entries.items()}
    with ExitStack() as stack:
        file = stack.enter_context(drafted(path))
        if long:
            file.seek(starts[_LONG_METADATA])
            file.write(long)
        for name, array in arrays:
            file.seek(starts[name])
            file.writelines(pieces(array))
        rest = stack.pop_all()

    def finish() -> None:
        with rest:
            checksum = _checksum(manifest, specs, lambda name: _pieces_of(file, starts[name], specs[name].nbytes))
            file.seek(0)
            file.write(room.to_bytes(8, "little") + header(checksum).ljust(room))

    return finish


def write_plain(
    path: FilePath, metadata: Mapping[str, str], specs: Mapping[str, Spec], read: Callable[[str], np.ndarray]
) -> None:
    """Write a file without a manifest, for other libraries."""
    entries = _entries(specs)
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with drafted(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in entries:
            file.writelines(pieces(read(name)))


def _entries(specs: Mapping[str, Spec]) -> dict[str, Any]:
    entries, end, codes = dict[str, Any](), 0, {name: code for code, name in _DTYPES.items()}
    for name in sorted(specs, key=lambda name: (-specs[name].dtype.itemsize, name)):  # so that each is aligned
        (dtype, shape), start, end = specs[name], end, end + specs[name].nbytes
        entries[name] = {"dtype": codes[dtype.name], "shape": shape, "data_offsets": [start, end]}
    return entries


@contextmanager
def opened(path: FilePath) -> Iterator["TensorFile"]:
    """Read a file's header. An error in the block that comes from damage to the file is reported as that."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            with safetensors.safe_open(path, framework="numpy", backend="pread"):
                stored = TensorFile(path, file)
        except _NewerFormat:
            raise
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _damaged(path, error) from error
        try:
            yield stored
        except (ValueError, LookupError, TypeError, AttributeError):
            stored.check_header()
            raise


class _NewerFormat(ValueError):
    pass


class TensorFile:
    """An open file. One from elsewhere gets the manifest of a flat dict, and has no checksum.

    `specs` describes every leaf, also those that lie in `parts`.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        room = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(room))
        header = entries.pop("__metadata__", None) or {}
        if packed := {entry["dtype"] for entry in entries.values()} - _DTYPES.keys():
            raise NotImplementedError(f"{path} holds {min(packed)} tensors. Convert them to a dtype of 8 bits or more.")
        self._specs = {n: Spec(np.dtype(_DTYPES[e["dtype"]]), tuple(e["shape"])) for n, e in sorted(entries.items())}
        self._starts = {name: 8 + room + entry["data_offsets"][0] for name, entry in entries.items()}
        self._crc32: int | None = None
        self.parts: dict[str, Any] = {}
        if _MANIFEST not in header and not any(f'"{_FORMAT_KEY}"' in value for value in header.values()):
            flat, notes = [[name, name] for name in self._specs], {name: {"kind": "jax"} for name in self._specs}
            self.manifest: dict[str, Any] = {"tree": {"dict": flat}, "leaves": notes, "metadata": header}
            self.metadata, self.specs = header, self._specs
            return
        self.manifest = json.loads(header[_MANIFEST])
        if (version := self.manifest[_FORMAT_KEY]) > FORMAT:
            raise _NewerFormat(f"{path} has format {version}, but this jaxnet reads {FORMAT}. Upgrade jaxnet.")
        self._crc32 = int(self.manifest.pop("crc32"))
        long = b"".join(self._pieces(_LONG_METADATA)) if _LONG_METADATA in entries else b""
        rest = dict(self.manifest)
        found = rest.pop("header_crc32", None)
        if found not in (None, _checksum(rest, self._specs, lambda name: [long] * (name == _LONG_METADATA))):
            raise ValueError("its checksum does not match")
        self.metadata = json.loads(long) if long else self.manifest["metadata"]
        self.specs = {name: self._as_noted(name) for name in self._specs if name != _LONG_METADATA}
        self.parts = {kind: self.manifest[kind] for kind in PARTS if kind in self.manifest}
        for part in self.parts.values():
            self.specs |= specs_in(part)

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor of this file itself. Damage shows only after the last, so read to the end."""
        checksum = zlib.crc32(json.dumps(self.manifest).encode())
        for name, spec in self._specs.items():
            content = np.empty(spec.nbytes + _ALIGNMENT, np.uint8)
            content = content[-content.ctypes.data % _ALIGNMENT :][: spec.nbytes]
            self._file.seek(self._starts[name])
            if self._file.readinto(content.data) != spec.nbytes:  # type: ignore[attr-defined]
                raise _damaged(self.path, "it ends early")
            if self._crc32 is not None:
                checksum = _with_tensor(checksum, name, spec, [content.data])
            if name in self.specs:
                yield name, content.view(self.specs[name].dtype).reshape(self.specs[name].shape)
        self._compare(checksum)

    def check_header(self) -> None:
        """Earlier versions of jaxnet wrote only one checksum, of the header and the tensors together."""
        if self._crc32 is not None and "header_crc32" not in self.manifest:
            self._compare(_checksum(self.manifest, self._specs, self._pieces))

    def _compare(self, checksum: int) -> None:
        if self._crc32 not in (None, checksum):
            raise _damaged(self.path, "its checksum does not match")

    def _pieces(self, name: str) -> Iterator[bytes]:
        return _pieces_of(self._file, self._starts[name], self._specs[name].nbytes)

    def _as_noted(self, name: str) -> Spec:
        spec, note = self._specs[name], self.manifest["leaves"][name]
        return Spec(np.dtype(note["dtype"]), spec.shape[:-1]) if "dtype" in note else spec


def _pieces_of(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    return (file.read(min(PIECE_BYTES, size - done)) for done in range(0, size, PIECE_BYTES))


def _checksum(manifest: Any, specs: Mapping[str, Spec], content: Callable[[str], Iterable[Any]]) -> int:
    checksum = zlib.crc32(json.dumps(manifest).encode())
    for name in sorted(specs):
        checksum = _with_tensor(checksum, name, specs[name], content(name))
    return checksum


def _with_tensor(checksum: int, name: str, spec: Spec, content: Iterable[Any]) -> int:
    checksum = zlib.crc32(json.dumps([name, str(spec.dtype), spec.shape]).encode(), checksum)
    for piece in content:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _damaged(path: Path, cause: object) -> DamagedFile:
    return DamagedFile(f"{path} is truncated, damaged or not a safetensors file: {cause}.")


def _jsonable(value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray, jax.Array)):
        return value.tolist()
    raise TypeError(f"Metadata and dict keys are stored as JSON, which cannot hold {value!r}. Convert it to text.")
