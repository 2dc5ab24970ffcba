"""From a name or a path to the reader that suits it."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxnet.datasets import named
from jaxnet.datasets.encoding import Encoding
from jaxnet.datasets.examples import Examples
from jaxnet.datasets.files import suffix
from jaxnet.datasets.readers.cifar import find_cifar, read_cifar
from jaxnet.datasets.readers.idx import find_idx_files, read_idx_folder
from jaxnet.datasets.readers.images import read_image_folder, typical_side
from jaxnet.datasets.readers.npz import read_npz
from jaxnet.datasets.tables import parsing
from jaxnet.datasets.tables.rows import read_table

_TEXT_SUFFIXES = {".txt", ".text", ".md"}


def read(
    source: str | os.PathLike[str],
    target: str | None,
    task: str | None,
    size: int | Sequence[int] | None,
    header: bool | None,
    like: Encoding | None,
) -> Examples | Path:
    """Read labelled examples, or find a text."""
    name = _as_name(source)
    path = None if name == "digits" else named.locate(name) if name in named.NAMES else existing(source)
    kind = "digits" if path is None else _kind(path, has_target=target is not None or header is not None)
    if like is None and target is not None and kind != "table":
        raise ValueError(f"target names a column of a table, but {source} is no table.")
    if like is None and size is not None and kind != "images":
        raise ValueError(f"size resizes a folder of images, but {source} is none.")
    if path is None:
        examples = named.read_digits()
    elif kind == "text":
        return path
    elif kind == "table":
        if like and like.kind != "table":
            raise ValueError(f"{source} is a table, but the model was trained on {like.kind}.")
        examples = read_table(path, target, task, header, like)
    elif kind == "images":
        if like and like.kind != "images":
            raise ValueError(f"{source} is a folder, but the model was not trained on images.")
        examples = (
            read_image_folder(path, like.shape[:2], like.shape[2], like.depth)
            if like
            else read_image_folder(path, size)
        )
    elif kind == "cifar":
        examples = read_cifar(find_cifar(path) or path)
    else:
        examples = read_npz(path) if kind == "npz" else read_idx_folder(path)
    if name in named.NAMES and Path(source).exists() and Path(source).resolve() != (path and path.resolve()):
        examples.notes.append(f"This is the data set named {name}. For the one in this folder, write ./{source}.")
    if name in named.DOWNLOADS and named.DOWNLOADS[name].classes:
        return dataclasses.replace(examples, classes=named.DOWNLOADS[name].classes)
    return examples


def usual_side(source: str) -> int:
    """Return the shorter side of a folder's images as they are stored, and 0 for any other source."""
    if _as_name(source) in named.NAMES or not (path := existing(source)).is_dir() or _kind(path, False) != "images":
        return 0
    return typical_side(path)


def _as_name(source: str | os.PathLike[str]) -> str:
    return source.lower().replace("_", "-").replace("cifar-", "cifar") if isinstance(source, str) else ""


def existing(source: str | os.PathLike[str]) -> Path:
    """Return `source` as a path that exists."""
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise FileNotFoundError(
            f"{str(source)!r} does not exist. Give a file, a folder, or one of the names {', '.join(named.NAMES)}."
        )
    return path


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the source's name before the errors of code that sees only arrays."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if f"{source} " in str(error):
            raise
        raise ValueError(f"In {source}: {error}") from error


def _kind(path: Path, has_target: bool) -> str:
    if path.is_dir():
        return "idx" if find_idx_files(path) else "cifar" if find_cifar(path) else "images"
    if suffix(path) == ".npz":
        return "npz"
    if suffix(path) in (".tar", ".tgz"):
        return "cifar"
    if suffix(path) in parsing.SUFFIXES or (has_target and suffix(path) in (".txt", "")):
        return "table"
    if suffix(path) in _TEXT_SUFFIXES:
        return "text"
    raise ValueError(
        f"{path} is in no format that jaxnet reads. Give a table (.csv, .tsv, .xlsx, .jsonl, .parquet), an "
        ".npz or .txt file, or the folder that holds the IDX files, the CIFAR-10 batches or a sub-folder per class."
    )
