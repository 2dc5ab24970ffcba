"""Plain text for character models."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jaxnet.datasets.files import check_size, text_pieces

_MOST_INT32 = 2**21
_TOO_LARGE = "Give larger texts to Dataset.from_tokens as an np.memmap."
# No accent or syllable is composed across the start of one of these: ASCII, punctuation and Chinese characters.
_UP_TO_A_SEAM = re.compile(r".*(?=[\x00-\x7f\u2002-\u206f\u3000-\u3029\u4e00-\u9fff])", re.DOTALL)


def read_tokens(path: Path, alphabet: tuple[str, ...] | None) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the alphabet, by default the file's distinct characters in order, and the file as positions in it.

    The file is read twice, so that only the tokens take memory. Those of a long text take as few bytes as they can.
    """
    seen, length = np.zeros(sys.maxunicode + 1, bool), 0
    for piece in _pieces(path):
        seen[_code_points(piece)] = True
        length += len(piece)
    alphabet = alphabet or tuple(map(chr, np.flatnonzero(seen)))
    dtype = np.dtype(np.int32 if length <= _MOST_INT32 else np.min_scalar_type(len(alphabet) - 1))
    check_size(path, length * dtype.itemsize, _TOO_LARGE)
    tokens, ids, done = np.empty(length, dtype), _ids_of(alphabet), 0
    for piece in _pieces(path):
        if (done := done + len(piece)) <= length:
            tokens[done - len(piece) : done] = _encoded(ids, piece)
    if done != length:
        raise ValueError(f"{path} changed while it was read. Load it again.")
    return alphabet, tokens


def _pieces(path: Path) -> Iterator[str]:
    """Yield a file as text with Unix line ends and composed accents."""
    held: list[str] = []
    for piece in text_pieces(path):
        if "\0" in piece:
            raise ValueError(f"{path} is not text: it holds zero bytes. Save it again as UTF-8.")
        if before := _UP_TO_A_SEAM.match(piece):
            yield unicodedata.normalize("NFC", "".join([*held, before.group()]))
            held, piece = [], piece[before.end() :]
        held.append(piece)
    yield unicodedata.normalize("NFC", "".join(held))


def encode(alphabet: tuple[str, ...], text: str) -> np.ndarray:
    """Turn text into int32 positions in `alphabet`."""
    return _encoded(_ids_of(alphabet), unicodedata.normalize("NFC", text))


def _ids_of(alphabet: tuple[str, ...]) -> np.ndarray:
    """Map each code point to its position, or to -1. The last entry stands for all that are higher."""
    points = _code_points("".join(alphabet))
    ids = np.full(points.max(initial=0) + 2, -1, np.int32)
    ids[points] = np.arange(len(alphabet))
    return ids


def _encoded(ids: np.ndarray, text: str) -> np.ndarray:
    tokens = ids.take(_code_points(text), mode="clip")
    if (tokens < 0).any():
        raise ValueError(f"The character {text[int(tokens.argmin())]!r} does not occur in the training text.")
    return tokens


def decode(alphabet: tuple[str, ...], tokens: ArrayLike) -> str:
    """Turn positions in `alphabet` back into text."""
    ids = np.asarray(tokens).ravel().tolist()
    if ids and not 0 <= min(ids) <= max(ids) < len(alphabet):
        raise ValueError(f"Tokens must lie in 0..{len(alphabet) - 1}, but these span {min(ids)}..{max(ids)}.")
    return "".join(alphabet[token] for token in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
