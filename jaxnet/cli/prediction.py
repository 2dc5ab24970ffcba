"""What a finished run makes of new inputs: `jaxnet predict` and `jaxnet sample`."""

import csv
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxnet as jn
from jaxnet.cli.pretrained import text_columns, tokens
from jaxnet.cli.runs import TrainedModel
from jaxnet.datasets import load_inputs
from jaxnet.datasets.opening import existing
from jaxnet.datasets.readers import text
from jaxnet.datasets.tables.parsing import find_columns
from jaxnet.datasets.unlabelled import read_rows
from jaxnet.models.text.chatting import template_of

TEXTS_PER_BATCH = 16


def predict(folder: Path, files: list[Path], ids: list[str], every_class: bool, devices: list[jax.Device]) -> None:
    """Print a row of CSV for each example in `files`, with its cells in the columns `ids`. Remarks go to stderr."""
    run, notes = TrainedModel.open(folder), list[str]()
    encoding = run.encoding
    if encoding.is_language:
        raise ValueError(f"{folder} was trained on text. To have it write some, run jaxnet sample.")
    if ids and encoding.kind != "table":
        raise ValueError(f"--id names a column of a table, but {folder} was trained on {encoding.kind}.")
    if every_class and encoding.task == "regression":
        raise ValueError(f"--probabilities is for classes, but {folder} predicts a quantity.")
    inputs, origins = zip(*(_read(file, run, ids, notes) for file in files), strict=True)
    outputs = _outputs(run, np.concatenate(inputs), devices)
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
    ids = [f"input_{name}" if name in ("file", "row", *header) else name for name in ids]  # or one would hide another
    writer.writerow(["file", "row", *map(as_text, [*ids, *header])])
    places = (place for places in origins for place in places)
    writer.writerows([*place, *result] for place, result in zip(places, results, strict=True))


def _outputs(run: TrainedModel, inputs: np.ndarray, devices: list[jax.Device]) -> np.ndarray:
    x: Any = inputs
    if run.tokenize:
        x = jn.Dataset.from_arrays(tokens(run.tokenize, inputs.T)).batch(TEXTS_PER_BATCH).map(jn.models.trim)
    return jn.predict(run.model, run.params, x, buffers=run.buffers, devices=devices)


def _read(file: Path, run: TrainedModel, ids: list[str], notes: list[str]) -> tuple[np.ndarray, list[list[object]]]:
    """Return the inputs, which for an encoder are cells of text, and the cells that begin each one's row."""
    encoding = run.encoding
    if not ids and not run.tokenize:
        inputs, origins = load_inputs(file, encoding, notes)
        return inputs, [[as_text(name), row] for name, row in origins]
    cells = read_rows(existing(file), encoding, notes)

    def written(names: list[str]) -> list[np.ndarray]:
        return [cells.written(at) for at in find_columns(file, cells.names, names)]

    rows = zip((cells.rows + 1).tolist(), *(map(as_text, column) for column in written(ids)), strict=True)
    inputs = np.column_stack(written(text_columns(encoding))) if run.tokenize else encoding.encode_inputs(cells, notes)
    return inputs, [[as_text(str(file)), *row] for row in rows]


def sample(folder: Path, prompt: str, length: int, temperature: float, top_k: int | None, seed: int) -> str:
    """Return a tuned model's answer, or else the prompt and its continuation, which by default starts a new line."""
    run = TrainedModel.open(folder)
    if not run.encoding.is_language:
        raise ValueError(f"{folder} was not trained on text, so it cannot write any. Use jaxnet predict.")
    write = partial(
        jn.models.sample, run.model, run.params, length=length, key=seed, temperature=temperature, top_k=top_k
    )
    if tokenize := run.tokenize:
        if not prompt:
            raise ValueError(f"{folder} was trained to answer. Give it something to answer with --prompt.")
        asked = tokenize.chat(prompt) if template_of(tokenize.files) else tokenize.encode(prompt)
        return tokenize.decode(write(asked, stop=tokenize.stop)[len(asked) :], special=False)
    alphabet = run.encoding.classes
    start = text.encode(alphabet, prompt or ("\n" if "\n" in alphabet else alphabet[0]))
    return text.decode(alphabet, write(start)[0 if prompt else 1 :])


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
