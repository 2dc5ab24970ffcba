import struct

import numpy as np
import pytest

from jaxnet.datasets import named

TYPE_BYTES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setattr(named, "cache_folder", lambda: tmp_path / "cache")
    for name, download in named.DOWNLOADS.items():
        monkeypatch.setitem(named.DOWNLOADS, name, named.Download((), download.files, download.classes))


@pytest.fixture
def idx_bytes():
    def encode(array):
        header = struct.pack(f">HBB{array.ndim}I", 0, TYPE_BYTES[array.dtype.name], array.ndim, *array.shape)
        return header + array.astype(array.dtype.newbyteorder(">")).tobytes()

    return encode


@pytest.fixture
def idx_files(idx_bytes):
    """The four files of a tiny MNIST, by name. Each image is filled with its label."""
    files = {}
    for part, count in (("train", 20), ("t10k", 10)):
        labels = np.arange(count, dtype=np.uint8) % 10
        files[f"{part}-images-idx3-ubyte"] = idx_bytes(np.broadcast_to(labels[:, None, None], (count, 4, 5)))
        files[f"{part}-labels-idx1-ubyte"] = idx_bytes(labels)
    return files
