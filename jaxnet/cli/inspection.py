"""`jaxnet inspect`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxnet as jn
from jaxnet.cli.scoring import class_counts
from jaxnet.datasets import Data
from jaxnet.datasets.examples import listed
from jaxnet.datasets.files import suffix
from jaxnet.datasets.opening import existing
from jaxnet.datasets.tables import parsing
from jaxnet.datasets.tables.cells import Cells, categories_of
from jaxnet.datasets.tables.features import kind_of, width_of
from jaxnet.datasets.tables.rows import drop_rows_without_data

_MOST_LINES = 30


def overview(source: str, target: str | None, header: bool | None, **options: Any) -> list[str]:
    """Describe data as `jaxnet train` would see it; a table with no target yet, by its columns."""
    if target is None and (suffix(source) in parsing.SUFFIXES or header is not None):
        return list(_columns(parsing.read_cells(existing(source), [], header)))
    data = jn.datasets.load(source, target=target, header=header, **options)
    return [str(data), *data.notes, *_shapes(data), *_targets(data), "Sample:", _sample(data)]


def _shapes(data: Data) -> Iterator[str]:
    for part, arrays in data.arrays.items():
        named = {"tokens": arrays} if data.encoding.kind == "text" else dict(zip("xy", arrays, strict=True))
        yield f"{part}: " + ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in named.items())
    if data.encoding.columns:
        described = [
            f"{c['name']} ({kind_of(c)}{f', {width_of(c)} features' * (width_of(c) > 1)})"
            for c in data.encoding.columns
        ]
        yield f"Columns: {listed(described)}"


def _targets(data: Data) -> Iterator[str]:
    is_text = data.encoding.kind == "text"
    targets = [arrays if is_text else arrays[1] for arrays in data.arrays.values()]
    if data.task == "regression":
        y = _in_own_units(data, np.concatenate(targets))
        yield f"Target: from {y.min():.6g} to {y.max():.6g}, mean {y.mean():.6g}, standard deviation {y.std():.6g}"
        return
    counts = np.stack([class_counts(y, len(data.classes)) for y in targets], axis=1)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_LINES])
    names = [repr(data.classes[at]) if is_text else data.classes[at] for at in shown]
    width = max(map(len, [*names, "class"]))
    yield f"{'class':{width}}" + "".join(f"{part:>12}" for part in (*data.arrays, "all"))
    for name, row in zip(names, counts[shown], strict=True):
        yield f"{name:{width}}" + "".join(f"{count:12d}" for count in (*row, row.sum()))
    if len(counts) > len(shown):
        yield f"... and {len(counts) - len(shown):,} rarer ones"


def _sample(data: Data) -> str:
    if data.encoding.kind == "text":
        return data.decode(data.arrays["train"][:300])
    x, y = (array[0] for array in data.arrays["train"])
    label = data.classes[int(y)] if data.classes else _in_own_units(data, y)
    if data.encoding.kind == "images" and x.shape[-1] in (1, 3):
        return f"{jn.ascii_image(x)}\ny = {label}"
    return f"x = {np.array2string(x, precision=3, threshold=50, suppress_small=True)}\ny = {label}"


def _in_own_units(data: Data, y: np.ndarray) -> np.ndarray:
    """Decode targets without the noise that standardising in float32 leaves, which would show 0 as 1e-06."""
    y = data.encoding.decode_targets(y)
    if data.encoding.kind != "table":
        return y
    return y.round(5 - int(np.ceil(np.log10(data.encoding.target_scale)))) + 0.0


def _columns(cells: Cells) -> Iterator[str]:
    notes = drop_rows_without_data(cells)
    yield from (f"{cells.path}: a table of {len(cells):,} rows and {len(cells.names):,} columns", *notes)
    names = cells.names[:_MOST_LINES]
    for at, name in enumerate(names):
        numbers, text = cells.numbers(at), cells.text(at)
        missing = text == "" if numbers is None else np.isnan(numbers)
        if missing.all():
            content = "empty"
        elif numbers is None:
            categories = categories_of(text)
            counts = [f"{category} ({(text == category).sum():,})" for category in categories[:5]]
            content = f"text, {len(categories):,} distinct: {', '.join(counts)}" + ", ..." * (len(categories) > 5)
        else:
            content = f"numbers from {np.nanmin(numbers):.6g} to {np.nanmax(numbers):.6g}"
        yield f"{name:{max(map(len, names))}}  {content}" + f"; {missing.sum():,} missing" * bool(missing.any())
    if len(cells):
        yield "Sample: " + listed([cells.text(at)[0] for at in range(len(names))], _MOST_LINES)
    yield "Name the column to predict with --target."
