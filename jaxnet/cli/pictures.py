"""The pictures in a run's folder."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxnet as jn
from jaxnet.checkpoints.atomic import write_atomically
from jaxnet.cli.prediction import likeliest
from jaxnet.datasets import Data


def draw(folder: Path, history: jn.History, logits: np.ndarray | None, data: Data) -> None:
    """Save the curves, and for a classifier its confusion matrix and the test images that it got most wrong."""
    try:
        for name, figure in _figures(history, logits, data):
            figure.savefig(picture := io.BytesIO(), format="png")
            write_atomically(folder / f"{name}.png", picture.getvalue())
    except ModuleNotFoundError as error:  # the run itself is whole
        print(f"No pictures were drawn. {error}")


def _figures(history: jn.History, logits: np.ndarray | None, data: Data) -> Iterator[tuple[str, Any]]:
    yield "curves", jn.plot.curves(history)
    if data.task == "regression" or logits is None:
        return
    x, y = data.arrays["test"]
    labels = y.astype(int)
    yield "confusion", jn.plot.confusion(labels, likeliest(logits)[0], classes=data.classes)
    if data.encoding.kind == "images" and x.shape[-1] in (1, 3):
        yield "mistakes", jn.plot.mistakes(x, labels, logits, classes=data.classes)
