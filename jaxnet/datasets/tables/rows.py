"""Which rows of a table hold examples, and their targets."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from jaxnet.datasets import tasks
from jaxnet.datasets.encoding import Encoding
from jaxnet.datasets.examples import Examples, listed
from jaxnet.datasets.tables.cells import Cells, categories_of, category_ids, is_number
from jaxnet.datasets.tables.parsing import find_columns, read_cells


def read_table(path: Path, target: str | None, task: Any, header: bool | None, like: Encoding | None) -> Examples:
    """Read the rows that have a target, and that target as numbers or as the names of classes."""
    wanted = [target] if target else []
    cells = read_like(path, wanted, like) if like else read_cells(path, wanted, header)
    if not target:
        raise ValueError(f"Name the column of {path} to predict, with --target or target=: {listed(cells.names)}.")
    (at,) = find_columns(path, cells.names, wanted)
    if len(cells.names) < 2:
        raise ValueError(f"{path} has a single column, so there is nothing to predict {target!r} from.")
    notes, name = drop_rows_without_data(cells), cells.names[at]
    written, text = cells.written(at), cells.text(at)
    codes = [len(cell) == 2 and cell.isalpha() and cell.isupper() for cell in set(text) - {""}]
    if "NA" in written and ("NA" in like.classes if like else sum(codes) > len(codes) / 2):
        text = np.where(written == "NA", written, text)
        notes.append(f"Among codes of two letters, NA counts as a class of {name!r}. Leave a missing one empty.")
    # Codes such as 007 are names, though they read as numbers.
    coded = task != "regression" and any(map(re.compile(r"0\d+").fullmatch, text))
    y = None if coded else cells.numbers(at, required=task == "regression")
    kept = text != "" if y is None else ~np.isnan(y)
    if not kept.any():
        raise ValueError(f"{path} is empty: it has no rows with a value for {name!r}.")
    if not kept.all():
        held = listed(sorted(map(repr, set(written[~kept]))), 3)
        notes.append(f"Dropped {(~kept).sum():,} of {len(kept):,} rows, which have no {name!r}, only {held}.")
    if y is not None and cells.version > 1:
        signed = cells.percent(at)
        cells.refuse(at, signed.any() & ~signed & kept & (y != 0), "but others have a percent sign. Write all alike.")
        if _ends_in_its_sum(y[kept]):
            kept[np.flatnonzero(kept)[-1]] = False
            notes.append(f"Dropped the last row, whose {name!r} is the sum of the others.")
    cells.rows, text = cells.rows[kept], text[kept]
    if y is None:
        names = categories_of(text)
        y = np.array(names, object)[category_ids(text, names)]
    else:
        y = y[kept]
        task = task or tasks.infer_task(y, is_table=True)
        if task != "regression" and cells.version > 1:
            y = text if (y % 1).any() else _one_spelling(text, y, like.classes if like else ())
    facts: dict[str, Any] = {"decimal_mark": cells.decimal_mark}
    facts |= {"width": len(cells.names), "separator": cells.separator} if header is False else {}
    return Examples({"train": (cells, y)}, task, notes=notes, facts=facts)


def read_like(path: Path, wanted: list[str], like: Encoding) -> Cells:
    """Read a table as an earlier one was read. Numbered columns may lack the target."""
    cells = read_cells(path, wanted, like.width is None, like.version, like.separator)
    cells.usual_mark = cells.usual_mark or like.decimal_mark
    if like.width not in (None, len(cells.names)):
        if len(cells.names) + 1 != like.width:
            raise ValueError(
                f"{path} has {len(cells.names)} columns, but the model's headerless table had {like.width}."
            )
        cells.names = [name for at in range(like.width) if (name := str(at + 1)) != like.target]
    return cells


def _ends_in_its_sum(y: np.ndarray) -> bool:
    """Tell a last row of totals by its value, as its label may be in any language or absent."""
    others = y[:-1]
    stands_out = np.count_nonzero(others) >= 10 and abs(y[-1]) > 2 * np.abs(others).max()
    return bool(stands_out and np.isclose(y[-1], others.sum(), rtol=1e-3, atol=0))


def _one_spelling(text: np.ndarray, numbers: np.ndarray, known: tuple[str, ...]) -> np.ndarray:
    """Make 3 and 3.0 one class, under the name that it has already or else its commonest one."""
    number_of, counts = dict(zip(text, numbers, strict=True)), Counter(text)
    names = {number_of[cell]: cell for cell in sorted(counts, key=lambda cell: (counts[cell], -len(cell), cell))}
    names |= {float(name): name for name in known if is_number(name)}
    return np.array([cell if cell in known else names[number_of[cell]] for cell in text], object)


def drop_rows_without_data(cells: Cells) -> list[str]:
    """Take blank rows, repeats of the header and a last row of totals out of use, and return what to say of it."""
    notes = list(cells.notes)
    if (headers := _repeats_the_header(cells)).any():
        cells.rows = cells.rows[~headers]
        notes.append(f"Dropped rows that repeat the header: {headers.sum():,}.")
    filled = np.stack([cells.filled(at) for at in range(len(cells.names))], axis=1)
    cells.rows, filled = cells.rows[filled.any(axis=1)], filled[filled.any(axis=1)]
    if len(cells) > 1 and cells.plain(at := int(filled[-1].argmax())) is None:
        first = cells.text(at)
        if re.fullmatch(r"(grand )?(totals?|sum):?", first[-1], re.I) and (first == first[-1]).sum() == 1:
            cells.rows = cells.rows[:-1]
            notes.append(f"Dropped the last row, {first[-1]!r}.")
    return notes


def _repeats_the_header(cells: Cells) -> np.ndarray:
    """Find the rows that joining files, or appending to one, leaves behind."""
    words = [at for at, name in enumerate(cells.names) if name[:1].isalpha()]
    same = np.full(len(cells), len(words) > 1)
    for at in words:
        if same.any():
            same &= cells.text(at) == cells.names[at]
    return same
