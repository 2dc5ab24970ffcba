"""`load`: read, hold out, and encode by what the training part alone shows."""

import os
import shlex
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxnet.datasets import opening, splitting, tasks
from jaxnet.datasets.encoding import Encoding
from jaxnet.datasets.examples import Examples, listed
from jaxnet.datasets.readers import text
from jaxnet.datasets.statistics import fit_encoding
from jaxnet.datasets.tables.cells import Cells
from jaxnet.datasets.tables.columns import choose_columns, giveaways
from jaxnet.datasets.tables.delimited import name_key
from jaxnet.datasets.tables.features import Column
from jaxnet.datasets.tables.parsing import find_columns
from jaxnet.dtypes import Task
from jaxnet.errors import positive_int
from jaxnet.pipeline import Dataset
from jaxnet.pipeline.sources import AsInt32

TEST_FRACTION, TEXT_TEST_FRACTION = 0.2, 0.1


@dataclass(frozen=True, repr=False, eq=False)
class Data:
    """A data set in parts. `train`, `test` and `validation` are `Dataset`s of `(x, y)`."""

    name: str
    train: Dataset
    test: Dataset
    validation: Dataset | None
    arrays: dict[str, Any]
    """The NumPy arrays behind each part: `(x, y)`, or a text's tokens."""
    encoding: Encoding
    notes: tuple[str, ...]
    """What was dropped, skipped or assumed, a line each."""
    _cells: Cells | None = None
    _rows: dict[str, np.ndarray] = field(default_factory=dict)

    def __repr__(self) -> str:
        is_text = self.encoding.is_language
        sizes = ", ".join(f"{len(part if is_text else part[1]):,} {name}" for name, part in self.arrays.items())
        if is_text:
            what = f"text of {len(self.classes)} distinct characters" if self.classes else "tokens of answers"
            return f"{self.name}: {what}; {sizes}"
        task = f"{self.task}, {len(self.classes)} classes" if self.classes else self.task
        return f"{self.name}: {self.encoding.kind} of shape {self.encoding.shape}; {sizes}; task {task}"

    @property
    def task(self) -> Task:
        """One of "multiclass", "binary" and "regression"."""
        return self.encoding.task

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes in the order of their ids; for a text, its characters."""
        return self.encoding.classes

    def column(self, name: str, part: str = "train") -> np.ndarray:
        """Return a table's column as it is written, with a string for each row of a part."""
        if self._cells is None:
            raise TypeError(f"column is for tables, but {self.name} holds {self.encoding.kind}.")
        (at,) = find_columns(self._cells.path, self._cells.names, [name])
        return self._cells.written(at)[self._rows[part]]

    def encode(self, characters: str) -> np.ndarray:
        """Turn text into tokens."""
        return text.encode(self._alphabet(), characters)

    def decode(self, tokens: ArrayLike) -> str:
        """Turn tokens into text."""
        return text.decode(self._alphabet(), tokens)

    def _alphabet(self) -> tuple[str, ...]:
        if self.encoding.kind != "text":
            raise TypeError(f"encode and decode are for text, but {self.name} holds {self.encoding.kind}.")
        return self.classes


def load(
    source: str | os.PathLike[str] = "digits",
    *,
    target: str | None = None,
    task: Task | None = None,
    drop: str | Sequence[str] = (),
    split_by: str | None = None,
    header: bool | None = None,
    size: int | Sequence[int] | None = None,
    context: int = 64,
    validation: float = 0.0,
    standardize: bool = False,
    seed: int = 0,
    like: Encoding | None = None,
) -> Data:
    """Load a data set by name, or from a file or folder. Where it has no test part, a seeded one is held out.

    Args:
        source: "digits", "mnist", "fashion-mnist", "kmnist", "cifar10" or "tinyshakespeare"; a table, an `.npz` or
            `.txt` file; or a folder of IDX files, CIFAR-10 batches, or images with one sub-folder per class.
        target: The column of a table to predict.
        task: Overrides the task that the targets suggest.
        drop: Columns of a table not to learn from.
        split_by: A column of dates, whose latest rows are held out, or one that names groups, which stay whole.
        header: Whether a table has a row of names. Without one, its columns are "1", "2" and so on.
        size: The side, or the height and width, to which a folder's images are resized.
        context: The length of a text's windows.
        validation: The fraction of the training part to set aside, before any statistic is taken or window cut.
        standardize: Standardise the features and regression targets of arrays, as those of tables always are.
        seed: Chooses the rows that are held out.
        like: An earlier data set's `encoding`, to repeat in place of a new one. If the source holds other examples
            than that one did and has no test part, all of them are the test part.

    >>> load("digits")
    digits: images of shape (8, 8, 1); 1,438 train, 359 test; task multiclass, 10 classes
    """
    tasks.check_task(task)
    if not 0 <= validation < 1:
        raise ValueError(f"validation must be a fraction from 0 to below 1, but got {validation!r}.")
    if like is not None:
        target, task, seed = like.target, like.task, like.seed
    examples = opening.read(source, target, task, size, header, like)
    with opening.blaming(source):
        if like is None and target is None and (drop or split_by or header is not None):
            raise ValueError("drop, split_by and header are for a table with a target.")
        if isinstance(examples, Path):
            if task not in (None, "multiclass") or (like and like.kind != "text"):
                raise ValueError("a text serves only to predict its next character.")
            context = like.shape[0] if like else positive_int("context", context)
            return _text_data(str(source), examples, context, validation, like)
        parts = {name: (x, tasks.tidy_targets(y, task or examples.task)) for name, (x, y) in examples.parts.items()}
        examples, notes = replace(examples, parts=parts), examples.notes
        x, y = parts["train"]
        cells = x if isinstance(x, Cells) else None
        task = task or examples.task or tasks.infer_task(y, cells is not None)
        if like is not None and cells is not None:  # other data need not have that column
            split_by = like.split_by if like.split_by and name_key(like.split_by) in map(name_key, x.names) else None
        split_notes: list[str] = []
        groups = splitting.by_column(x, split_by, split_notes) if split_by else None
        if like is None:
            left_out = [target or "", *([drop] if isinstance(drop, str) else drop)]
            left_out += [split_by] if split_by and groups and not groups.in_order else []  # its values will be new
            columns = [] if cells is None else choose_columns(cells, left_out, notes)
            rows = _split(examples, task, validation, seed, groups, columns, split_notes)
            encoding = fit_encoding(examples, rows["train"], columns, task, standardize)
            encoding = replace(encoding, target=target, split_by=groups.column if groups else None, **examples.facts)
            if cells is not None and (leaks := giveaways(cells, columns, y, rows["train"], task == "regression")):
                notes.append(
                    f"{'Each of ' * (len(leaks) > 1)}{listed(leaks)} alone gives the target away. If it will not be "
                    f"known when you predict, leave it out with --drop {shlex.quote(leaks[0])}."
                )
        else:
            encoding = like
        arrays = {
            name: (encoding.encode_inputs(x, notes), encoding.encode_targets(y)) for name, (x, y) in parts.items()
        }
        checksum = _checksum([*(array for part in arrays.values() for array in part), *(groups or ())[:1]])
        if like is not None and checksum != like.checksum and "test" not in parts:
            rows, split_notes = {"train": np.arange(0), "test": np.arange(len(y))}, []
        elif like is not None:
            groups = splitting.Groups(np.arange(len(y))) if like.version == 1 else groups
            rows = _split(examples, task, validation, seed, groups, like.columns, split_notes)
    x, y = arrays["train"]
    arrays |= {name: (x[chosen], y[chosen]) for name, chosen in rows.items() if len(chosen) < len(y) or name != "train"}
    datasets = {name: Dataset.from_arrays(part) for name, part in arrays.items()}
    data = _data(str(source), datasets, arrays, replace(encoding, checksum=checksum, seed=seed), notes + split_notes)
    return replace(data, _cells=cells, _rows=rows)


def _split(
    examples: Examples,
    task: Task,
    validation: float,
    seed: int,
    groups: splitting.Groups | None,
    columns: list[Column],
    notes: list[str],
) -> dict[str, np.ndarray]:
    """Deal the rows of the files' training part out to the parts that the files lack."""
    x, y = examples.parts["train"]
    fractions = {"test": TEST_FRACTION, "validation": validation}
    if not (fractions := {name: share for name, share in fractions.items() if share and name not in examples.parts}):
        return {"train": np.arange(len(y))}
    labels = None if task == "regression" else tasks.distinct_labels(y)[1]
    if groups is None:
        groups = splitting.equal_rows(x, columns, notes)
    elif groups.column:
        groups = splitting.joined(groups, splitting.equal_rows(x, columns, []), notes)
    return splitting.split(groups, labels, fractions, seed)


def _text_data(name: str, path: Path, context: int, validation: float, like: Encoding | None) -> Data:
    alphabet, tokens = text.read_tokens(path, like.classes if like else None)
    encoding = Encoding("text", (context,), "multiclass", alphabet, checksum=_checksum(AsInt32(tokens).pieces()))
    is_new = like is not None and like.checksum != encoding.checksum
    held_out = {"test": 1.0} if is_new else {"test": TEXT_TEST_FRACTION, "validation": validation}
    if len(tokens) < (least := (context + 1) * (1 if is_new else 2 + bool(validation))):
        raise ValueError(f"{len(tokens):,} characters are too few: a context of {context} needs at least {least:,}.")
    arrays = {"train": tokens}
    for part, fraction in held_out.items():
        if fraction:  # tails, cut before any window is, so that no window spans two parts
            left = arrays["train"]
            end = min(int(len(left) * (1 - fraction)), len(left) - context - 1)
            arrays["train"], arrays[part] = left[:end], left[end:]
    datasets = {
        part: Dataset.from_tokens(AsInt32(tokens), context, stride=1 if part == "train" else context)
        for part, tokens in arrays.items()
        if len(tokens)
    }
    return _data(name, {"train": datasets["test"].take(0), **datasets}, arrays, encoding, [])


def _data(name: str, parts: dict[str, Dataset], arrays: dict[str, Any], encoding: Encoding, notes: list[str]) -> Data:
    arrays = {part: arrays[part] for part in ("train", "validation", "test") if part in arrays}
    return Data(name, parts["train"], parts["test"], parts.get("validation"), arrays, encoding, tuple(notes))


def _checksum(arrays: Iterable[np.ndarray]) -> str:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return f"{total:08x}"
