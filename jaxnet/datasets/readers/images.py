"""Image files, and folders of them with one sub-folder per class."""

import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxnet.datasets.examples import Examples
from jaxnet.datasets.files import check_size
from jaxnet.datasets.readers.folders import labelled_parts
from jaxnet.errors import import_extra, positive_int

_GREY_MODES = ("1", "L", "LA", "I", "F")
_LARGEST_KEPT, _DEFAULT_SIDE = 256, 64


def read_image_folder(
    folder: Path, size: int | Sequence[int] | None, channels: int | None = None, depth: int | None = None
) -> Examples:
    """Read every class of every part, at one size, and in colour unless all the images are grey."""
    notes: list[str] = []
    files = labelled_parts(folder, notes)
    height, width, found_channels, found_depth = _common_shape(
        [path for part in files.values() for path in part], size, notes
    )
    shape, depth = (height, width, channels or found_channels), depth or found_depth
    check_size(folder, sum(map(len, files.values())) * math.prod(shape), "Choose a smaller size.")
    parts = {
        name: (read_images(list(part), shape, depth), np.array(list(part.values()))) for name, part in files.items()
    }
    return Examples(parts, task="multiclass", notes=notes, facts={"depth": depth})


def typical_side(folder: Path) -> int:
    """Return the median of the shorter sides of some training images."""
    paths, sides = list(labelled_parts(folder, [])["train"]), []
    for path in paths[:: len(paths) // 50 + 1]:
        with _opened(path) as image:
            sides.append(min(image.size))
    return statistics.median_high(sides)


def read_images(paths: Sequence[Path], shape: Sequence[int], depth: int = 16) -> np.ndarray:
    """Decode image files into one uint8 array of `(len(paths), *shape)`. Wide pixels have `depth` bits."""
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ValueError(f"{paths[0]} is an image, which cannot be turned into an input of shape {tuple(shape)}.")
    images = np.empty((len(paths), *shape), np.uint8)

    def fill(rows: np.ndarray) -> None:
        for row in rows:
            images[row] = _decode(paths[row], depth, *shape)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, np.array_split(np.arange(len(paths)), len(paths) // 32 + 1)))
    return images


def _common_shape(paths: list[Path], size: int | Sequence[int] | None, notes: list[str]) -> tuple[int, int, int, int]:
    """Return the height, width, channels and depth. All images share one depth, so that a dark one stays dark."""
    sizes, channels, depths = [], 1, []
    for path in paths:
        with _opened(path) as image:  # reads the header alone, unless more is asked for
            if (wide := _wide_pixels(image, path)) is not None:
                depths.append(max(int(wide.max()).bit_length(), 8))
            may_stay = size is None and image.width != image.height and max(image.size) <= _LARGEST_KEPT
            sizes.append((_upright(image) if may_stay else image).size[::-1])
            if image.mode.partition(";")[0] not in _GREY_MODES:
                channels = 3
    depth = max(depths, default=16)
    if size is not None:
        sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        return positive_int("size", sides[0]), positive_int("size", sides[1]), channels, depth
    if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
        return sizes[0][0], sizes[0][1], channels, depth
    side = min(_DEFAULT_SIDE, statistics.median_high(map(min, sizes)))
    notes.append(f"The images are large or differ in size, so they are resized to {side}×{side}. Set size to choose.")
    return side, side, channels, depth


def _upright(image: Any) -> Any:
    return import_extra("PIL.ImageOps", "images").exif_transpose(image)


def _wide_pixels(image: Any, path: Path) -> np.ndarray | None:
    """Return the upright pixels of a newly opened image if they have more than 8 bits, without any alpha."""
    if image.mode.startswith("I"):
        return np.asarray(_upright(image), np.int64)
    if not image.tile or not (layout := re.search(r"'RGB[AX]?;16([BLN])'", repr(image.tile[0].args))):
        return None
    # Pillow keeps only the high byte of a colour. Told that the bytes lie the other way round, it keeps the low one.
    stored = layout[0].strip("'")
    swapped = stored[:-1] + ("L" if layout[1] == "B" else "B")
    with _opened(path) as again:
        again.tile = [
            tile._replace(args=swapped if tile.args == stored else (swapped, *tile.args[1:])) for tile in again.tile
        ]
        return (np.asarray(_upright(image), np.int64) << 8 | np.asarray(_upright(again)))[..., :3]


def _decode(path: Path, depth: int, height: int, width: int, channels: int) -> np.ndarray:
    pil = import_extra("PIL.Image", "images")
    with _opened(path) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # a JPEG decodes several times faster at a lower scale
        wide, image = _wide_pixels(image, path), _upright(image)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown; save the arrays as .npz")
        if wide is not None:  # Pillow would clip grey to 255, not scale it
            pixels = np.clip(wide >> (depth - 8), 0, 255).astype(np.uint8)
            image = pil.fromarray(np.dstack([pixels, image.getchannel("A")]) if image.mode == "RGBA" else pixels)
        if image.has_transparency_data:
            image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), pil.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pil = import_extra("PIL.Image", "images")
    try:
        with pil.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, pil.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error}). Mend, convert or remove it.") from error
