"""The loss and the scores of each task, and `jaxnet evaluate`."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn
from jaxnet.cli.answers import load_answers
from jaxnet.cli.prediction import TEXTS_PER_BATCH, probabilities
from jaxnet.cli.pretrained import tokenized
from jaxnet.cli.recipes import trimmed
from jaxnet.cli.runs import VALIDATION, TrainedModel
from jaxnet.datasets import Data, Encoding

_VALUES_PER_BATCH = 2**17
_MOST_CLASSES = 20


def objective(model: jn.nn.Layer, encoding: Encoding, smoothing: float = 0.0) -> jn.Objective:
    """Score classes by accuracy, and quantities by their root mean squared error in the target's own units."""
    if encoding.task == "multiclass":
        loss = partial(jn.losses.cross_entropy, smoothing=smoothing) if smoothing else jn.losses.cross_entropy
        return jn.supervised(model, loss, {"accuracy": jn.metrics.accuracy})
    if encoding.task == "binary":
        return jn.supervised(model, jn.losses.binary_cross_entropy, {"accuracy": jn.metrics.binary_accuracy})

    def rmse(outputs: np.ndarray, targets: np.ndarray) -> float:
        predicted, true = (encoding.decode_targets(y.reshape(len(y), -1)) for y in (outputs, targets))
        return math.sqrt(np.mean((predicted - true) ** 2))

    return jn.supervised(model, jn.losses.squared_error, {"rmse": jn.metrics.whole(rmse)})


def in_batches(data: Data, part: str) -> jn.Dataset:
    """Batch a part for evaluation, in equal batches if a near size allows, as each size is a program to compile."""
    examples = getattr(data, part)
    if isinstance(data.arrays[part][0], jn.nn.Padded):
        return trimmed(examples.batch(TEXTS_PER_BATCH))
    values = math.prod(data.encoding.shape) * {"text": 64, "answers": 1024}.get(data.encoding.kind, 1)
    most = min(max(_VALUES_PER_BATCH // values, 8), len(examples))
    return examples.batch(next((size for size in range(most, most // 2, -1) if len(examples) % size == 0), most))


def test(run: TrainedModel, data: Data, devices: list[jax.Device]) -> tuple[dict[str, float], np.ndarray | None]:
    """Return `test_loss` with `test_accuracy` or `test_rmse`, and the outputs. Those for a text would be too many."""
    batches, outputs = in_batches(data, "test"), None
    if data.encoding.is_language:
        scores = jn.evaluate(
            objective(run.model, data.encoding), run.params, batches, buffers=run.buffers, devices=devices
        )
    else:
        outputs = jn.predict(run.model, run.params, batches, buffers=run.buffers, devices=devices)
        as_they_are = objective(jn.nn.Sequential(jnp.asarray), data.encoding)
        scores = jn.evaluate(as_they_are, {}, [(outputs, data.arrays["test"][1])], devices=jax.local_devices()[:1])
    return {f"test_{name}": float(value) for name, value in scores.items()}, outputs


def context(data: Data, outputs: np.ndarray | None) -> dict[str, Any]:
    """Return what a score must be read beside: that of a constant guess, and R², or recall per class and AUC."""
    targets = {name: part if outputs is None else part[1] for name, part in data.arrays.items()}
    y = targets.pop("test")
    seen = list(targets.values()) if len(data.train) else [y]
    if data.task == "regression" and outputs is not None:
        true, known, predicted = (
            data.encoding.decode_targets(v.reshape(len(v), -1)) for v in (y, np.concatenate(seen), outputs)
        )
        baseline = {"baseline_rmse": math.sqrt(np.mean((true - known.mean(axis=0)) ** 2))}
        if not np.ptp(true, axis=0).all():
            return baseline
        return baseline | {"test_r2": float(1 - np.mean(np.mean((true - predicted) ** 2, axis=0) / true.var(axis=0)))}
    size = len(data.classes) or 1 + max(int(tokens.max()) for tokens in data.arrays.values())
    counts, present = sum(class_counts(part, size) for part in seen), class_counts(y, size)
    shares = np.maximum(counts, 0.5) / np.sum(counts)  # so that a class which training lacks has a finite loss
    scores: dict[str, Any] = {"baseline_loss": float(-np.log(shares) @ present / len(y))}
    scores["baseline_accuracy"] = float(present[np.argmax(counts)] / len(y))
    if outputs is not None:
        hits = class_counts(y[probabilities(outputs).argmax(axis=1) == y], size)
        scores["test_recall"] = {data.classes[at]: float(hits[at] / present[at]) for at in np.flatnonzero(present)}
        if len(data.classes) == 2 == np.count_nonzero(present):
            scores["test_auc"] = float(jn.metrics.auc(outputs, y))
    return scores


def class_counts(y: np.ndarray, size: int) -> np.ndarray:
    """Count each class, in pieces, since a long text's tokens would take eight times the memory as indices."""
    pieces = np.array_split(y, len(y) // 2**20 + 1)
    return np.sum([np.bincount(piece.astype(int), minlength=size) for piece in pieces], axis=0)


def report(scores: dict[str, float], beside: dict[str, Any]) -> Iterator[str]:
    """Write scores under the names that `metrics.json` gives them, with the main ones last."""

    def line(scores: dict[str, float]) -> str:
        return "  ".join(f"{name} {v:{'.4f' if 0.01 < abs(v) < 1e6 else '.4g'}}" for name, v in scores.items())

    yield line({name: value for name, value in beside.items() if name.startswith("baseline")}) + "  (a constant guess)"
    if recall := beside.get("test_recall"):
        lowest = sorted(recall, key=recall.get)[:_MOST_CLASSES]
        title = "test_recall" + f" of the worst {_MOST_CLASSES} classes" * (len(recall) > _MOST_CLASSES)
        yield "  ".join([title, *(f"{name}: {value:.4f}" for name, value in recall.items() if name in lowest)])
    yield line({name: beside[name] for name in ("test_auc", "test_r2") if name in beside} | scores)


def evaluate(folder: Path, source: str, devices: list[jax.Device]) -> None:
    """Print a run's scores on some data, which is preprocessed as the run's own was."""
    run = TrainedModel.open(folder)
    if run.tokenize and run.encoding.kind == "answers":
        data = load_answers(source, run.tokenize, VALIDATION, like=run.encoding)
    else:
        data = jn.datasets.load(source, like=run.encoding)
        data = tokenized(data, run.tokenize) if run.tokenize else data
    scores, outputs = test(run, data, devices)
    count = f"{len(data.test):,} " + {"text": "windows", "answers": "rows"}.get(data.encoding.kind, "examples")
    if len(data.train):
        scope = f"The test part of {source}: {count}."
    else:
        scope = f"All of {source}: {count}. It is not the run's own data; any that the run was trained on count too."
    print(scope, *data.notes, *report(scores, context(data, outputs)), sep="\n")
