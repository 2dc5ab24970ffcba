"""Opening data files, with errors that name the file."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 16 * 2**30
_PIECE = 2**16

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


def text_pieces(path: Path) -> Iterator[str]:
    """Yield text in UTF-8, UTF-16 or Windows-1252 piece by piece, with Unix line ends."""
    import charset_normalizer  # as pooch: training from arrays works without it

    with open_bytes(path) as file:
        # The library holds all that it is given several times over, so it gets the first piece that is not ASCII.
        sample = bytearray(next(filterfalse(bytes.isascii, iter(lambda: file.read(_PIECE), b"")), b""))
        while not sample[-1:].isascii() and (rest_of_character := file.read(2)):
            sample += rest_of_character
        # With no chunks to judge by their looks, it takes the first that fits. So valid UTF-8 is always UTF-8.
        found = charset_normalizer.from_bytes(
            sample, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
        ).best()
        refusal = ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it again as UTF-8.")
        if found is None:
            raise refusal
        file.seek(0)
        text, length = io.TextIOWrapper(file, found.encoding.replace("utf_8", "utf_8_sig")), 0
        try:
            while piece := text.read(_PIECE):
                check_size(path, length := length + len(piece))
                yield piece
        except UnicodeDecodeError as error:
            raise refusal from error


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
