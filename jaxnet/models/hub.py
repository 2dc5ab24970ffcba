"""Finding and reading the files of a published model, on the Hugging Face hub or in a folder."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxnet.errors import import_extra

type Source = str | os.PathLike[str]

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


def is_folder(name: Source) -> bool:
    """Tell a folder, even a missing one, from a name on the hub."""
    return Path(name).expanduser().exists() or not isinstance(name, str) or name.startswith((".", "/", "~"))


def find_optional(name: Source, filename: str) -> Path | None:
    """Return the path of one of a model's files, which may download it, or None if the model has no such file."""
    if is_folder(name):
        path = Path(name).expanduser() / filename
        return path if path.is_file() else None
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        return Path(hub.hf_hub_download(name, filename))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # A mirror may answer without the hub's own code for a missing file.
        # Without a network, the cache still knows which files the hub has said that it lacks.
        if isinstance(error, hub.errors.LocalEntryNotFoundError) and hub.try_to_load_from_cache(name, filename):
            return None
        raise OSError(
            f"{name} is no folder, and its {filename} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the network and the name (such as distilbert/distilgpt2), or pass a "
            "folder with it."
        ) from error


def find(name: Source, filename: str) -> Path:
    """Return the path of a file that a model must have."""
    if path := find_optional(name, filename):
        return path
    raise FileNotFoundError(f"{name} is not a {'folder' if is_folder(name) else 'model'} that holds {filename}.")


def read_json(path: Path | None) -> dict[str, Any]:
    """Return the settings in a file. A file that is not there has none."""
    return settings_in(path.read_bytes(), str(path)) if path else {}


def settings_in(content: bytes, file: str) -> dict[str, Any]:
    """Return the JSON object that a file holds."""
    try:
        return dict(json.loads(content))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is not a model's JSON configuration: {error}") from error


class Tensor(NamedTuple):
    """One tensor of a safetensors file, which stays on the disk until it is read."""

    path: Path
    name: str
    entry: dict[str, Any]  # its line in the file's header
    start: int  # where the file's data begin

    def read(self) -> np.ndarray:
        if self.entry["dtype"] not in FLOATS:
            return safetensors.safe_open(self.path, framework="numpy").get_tensor(self.name)
        # Straight into memory that JAX can keep. By way of safetensors, an embedding would be there twice.
        value = aligned(self.entry["shape"], FLOATS[self.entry["dtype"]])
        with self.path.open("rb") as file:
            file.seek(self.start + self.entry["data_offsets"][0])
            if file.readinto(value.reshape(-1).view(np.uint8).data) != value.nbytes:
                raise ValueError(f"{self.path} changed while it was being read. Load it again.")
        return value


def aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An empty array at a multiple of 64 bytes, which JAX on a CPU takes over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def open_tensors(name: Source) -> list[Tensor]:
    """List a model's tensors, be they in one file or in shards."""
    try:
        paths = [find(name, WEIGHTS)]
    except OSError as error:  # Offline, a file that is not there looks like one that is out of reach.
        if not (shards := read_json(find_optional(name, INDEX)).get("weight_map")):
            error.add_note("jaxnet reads no pickles. To convert a pytorch_model.bin, load and save it in transformers.")
            raise
        paths = [find(name, Path(shard).name) for shard in sorted(set(shards.values()))]
    tensors = []
    for path in paths:
        try:
            names = safetensors.safe_open(path, framework="numpy").offset_keys()  # which also checks the header
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}). Delete it and fetch it again.") from error
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            tensors += [Tensor(path, name, header[name], file.tell()) for name in names]
    return tensors
