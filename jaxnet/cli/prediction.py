"""What a finished run makes of new inputs: `jaxnet predict` and `jaxnet sample`."""

import csv
import re
import sys
from pathlib import Path

import jax
import numpy as np

import jaxnet as jn
from jaxnet.cli.runs import TrainedModel
from jaxnet.datasets import Encoding, load_inputs
from jaxnet.datasets.opening import existing
from jaxnet.datasets.readers import text
from jaxnet.datasets.tables.parsing import find_columns
from jaxnet.datasets.unlabelled import read_rows


def predict(folder: Path, files: list[Path], ids: list[str], every_class: bool, devices: list[jax.Device]) -> None:
    """Print a row of CSV for each example in `files`, with its cells in the columns `ids`. Remarks go to stderr."""
    run, notes = TrainedModel.open(folder), list[str]()
    encoding = run.encoding
    if encoding.kind == "text":
        raise ValueError(f"{folder} was trained on text. To have it write some, run jaxnet sample.")
    if ids and encoding.kind != "table":
        raise ValueError(f"--id names a column of a table, but {folder} was trained on {encoding.kind}.")
    if every_class and encoding.task == "regression":
        raise ValueError(f"--probabilities is for classes, but {folder} predicts a quantity.")
    inputs, origins = zip(*(_read(file, encoding, ids, notes) for file in files), strict=True)
    outputs = jn.predict(run.model, run.params, np.concatenate(inputs), buffers=run.buffers, devices=devices)
    if encoding.task == "regression":
        header = ["prediction"] if encoding.outputs == 1 else [f"prediction_{at}" for at in range(encoding.outputs)]
        results = [[f"{value:.8g}" for value in row] for row in encoding.decode_targets(outputs)]
    else:
        header, names = ["class", "probability"], [as_text(name) for name in encoding.classes]
        results = [[names[label], f"{chance:.4f}"] for label, chance in zip(*likeliest(outputs), strict=True)]
    if every_class:
        header += [f"probability_{name}" for name in encoding.classes]
        results = [[*row, *(f"{p:.6g}" for p in ps)] for row, ps in zip(results, probabilities(outputs), strict=True)]
    for note in dict.fromkeys(notes):
        print(note, file=sys.stderr)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", "row", *map(as_text, [*ids, *header])])
    places = (place for places in origins for place in places)
    writer.writerows([*place, *result] for place, result in zip(places, results, strict=True))


def _read(file: Path, encoding: Encoding, ids: list[str], notes: list[str]) -> tuple[np.ndarray, list[list[object]]]:
    """Return the inputs, and the cells that begin each one's row."""
    if not ids:
        inputs, origins = load_inputs(file, encoding, notes)
        return inputs, [[as_text(name), row] for name, row in origins]
    cells = read_rows(existing(file), encoding, notes)
    carried = [map(as_text, cells.written(at)) for at in find_columns(file, cells.names, ids)]
    rows = zip((cells.rows + 1).tolist(), *carried, strict=True)
    return encoding.encode_inputs(cells, notes), [[as_text(str(file)), *row] for row in rows]


def sample(folder: Path, prompt: str, length: int, temperature: float, top_k: int | None, seed: int) -> str:
    """Return the prompt and its continuation. With no prompt the model starts as on a new line."""
    run = TrainedModel.open(folder)
    if run.encoding.kind != "text":
        raise ValueError(f"{folder} was not trained on text, so it cannot write any. Use jaxnet predict.")
    alphabet = run.encoding.classes
    start = text.encode(alphabet, prompt or ("\n" if "\n" in alphabet else alphabet[0]))
    tokens = jn.models.sample(run.model, run.params, start, length, key=seed, temperature=temperature, top_k=top_k)
    return text.decode(alphabet, tokens if prompt else tokens[1:])


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Return each class's probability. A single logit speaks for class 1 of two."""
    if logits.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
    odds = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def likeliest(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the likeliest class of each row and its probability."""
    chances = probabilities(logits)
    return chances.argmax(axis=1), chances.max(axis=1)


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula.

    >>> as_text("=1+1"), as_text("-1")
    ("'=1+1", '-1')
    """
    cell = cell.replace("\r", " ")  # the csv module would leave it unquoted
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell
