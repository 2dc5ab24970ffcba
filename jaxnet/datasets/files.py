"""Opening data files, with errors that name the file."""

import bz2
import gzip
import io
import lzma
import math
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 16 * 2**30

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file, unpacking it if its content is gzip, bzip2 or xz."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise ValueError(f"{path} is empty.")
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype html", b"<html", b"<?xml")):
        raise ValueError(f"{path} is an HTML page, not data: a download saved a web page. Fetch the raw file.")
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
    with opener(path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
            if getattr(error, "errno", None):  # a fault of the system, not of the file
                raise
            raise ValueError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error


def open_text(path: Path) -> io.TextIOWrapper:
    """Open text in UTF-8, UTF-16 or Windows-1252, with any line ends."""
    import charset_normalizer  # as pooch: training from arrays works without it

    content = bytearray()
    with open_bytes(path) as file:
        while piece := file.read(2**24):
            content += piece
            check_size(path, len(content))
    text = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf).best()
    if text is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it again as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(str(text).encode()), encoding="utf-8")


def check_size(path: Path, size: int, fix: str = "Give larger data to Dataset.from_arrays as an np.memmap.") -> None:
    """Refuse data that would take more than `MAX_BYTES` of memory."""
    if size > MAX_BYTES:
        raise ValueError(f"{path} would take {size / 2**30:,.0f} GiB, over the limit of {MAX_BYTES >> 30} GiB. {fix}")


def visible(folder: Path) -> list[Path]:
    """List a folder in order, without hidden entries and what archivers and notebooks leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "__pycache__")))


def suffix(path: Path | str) -> str:
    """Return the lower-case extension under any compression's: `.csv` for `TRAIN.CSV.gz`."""
    path = Path(path)
    return Path(path.stem).suffix.lower() if path.suffix.lower() in (".gz", ".bz2", ".xz") else path.suffix.lower()
