"""Replacing a file so that a crash or a full disk leaves the old content or the new, never a part of either."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

type FilePath = str | os.PathLike[str]

_UNFINISHED = ".jaxnet-*.tmp"


@contextmanager
def drafted(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` when the block ends without an error."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(_UNFINISHED.replace("*", secrets.token_hex(8)))
    try:
        with temporary.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # only there can a folder be opened, to make the new name last
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: FilePath, content: bytes) -> None:
    with drafted(path) as file:
        file.write(content)


def remove_unfinished(folder: FilePath) -> None:
    """Delete what writes that were killed left behind, in a folder that nobody else is writing to."""
    for path in Path(folder).glob(_UNFINISHED):
        path.unlink(missing_ok=True)
