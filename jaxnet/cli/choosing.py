"""From the flags of `jaxnet train` to its data and its settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxnet import models
from jaxnet.cli import pretrained, runs
from jaxnet.cli.answers import load_answers
from jaxnet.cli.hardware import say
from jaxnet.cli.recipes import Settings
from jaxnet.datasets import Data, load
from jaxnet.datasets.opening import usual_side
from jaxnet.models.hub import open_tensors

PHOTO_MODEL = "timm/resnet18.a1_in1k"
_LEAST_PHOTO_SIDE, _PHOTO_SIDE = 64, 224
_NARROW = 384  # A wider encoder needs a lower rate, in proportion.


def choose(source: str, out: Path | None, reading: dict[str, Any], flags: dict[str, Any]) -> tuple[Data, Settings]:
    """Read the data as the model needs it, and fill in the `flags` that are None."""
    if older := runs.older_run(out, source, reading, flags):
        return older
    name, config = flags["model"], None
    if name is None and min(usual_side(source), reading["size"] or _PHOTO_SIDE) >= _LEAST_PHOTO_SIDE:
        # A run that began without a network goes on as it began.
        name, config = (None, None) if runs.model_in(out) == "cnn" else _photo_model()
    if name is None or not pretrained.is_published(name):
        data = load(source, **reading, validation=runs.VALIDATION, standardize=True)
        return data, Settings.suiting(data, **flags)
    reads, config = ("images", config) if config else pretrained.describe(name)
    data = _data_for(name, reads, config, source, reading)
    settings = Settings.suiting(data, **flags | {"model": name}, published=True)
    if reads == "table" and flags["learning_rate"] is None:
        width = max(config.get("hidden_size") or config.get("dim", 768), _NARROW)
        settings = replace(settings, learning_rate=settings.learning_rate * _NARROW / width)
    return data, settings


def _photo_model() -> tuple[str | None, dict[str, Any] | None]:
    try:
        _, config = pretrained.describe(PHOTO_MODEL)
        open_tensors(PHOTO_MODEL)
    except (OSError, ModuleNotFoundError) as error:
        cause = "The hub cannot be reached; check the network." if isinstance(error, OSError) else error
        say(f"Could not download {PHOTO_MODEL}. {cause} Training from scratch instead, which is less accurate.")
        return None, None
    return PHOTO_MODEL, config


def _data_for(name: str, reads: str, config: dict[str, Any], source: str, reading: dict[str, Any]) -> Data:
    if reads == "answers":
        if unfit := [flag for flag in ("task", "size", "split_by", "header") if reading[flag] is not None]:
            raise ValueError(f"--{unfit[0].replace('_', '-')} is not for a language model such as {name}.")
        return load_answers(source, models.tokenizer(name), runs.VALIDATION, reading["target"], (*reading["drop"],))
    if reads == "images" and usual_side(source) and not reading["size"]:
        side = config.get("image_size", _PHOTO_SIDE)  # DINOv2's is that of its last and largest training images.
        reading = reading | {"size": side if config.get("model_type") == "vit" else min(side, _PHOTO_SIDE)}
    data = load(source, **reading, validation=runs.VALIDATION, standardize=True)
    if data.encoding.kind != reads:
        wanted = "images" if reads == "images" else "a table with a column of text and a --target"
        raise ValueError(f"--model {name} learns from {wanted}, but {source} holds {data.encoding.kind}.")
    if reads == "images":
        return data
    texts = pretrained.text_columns(data.encoding)
    if unread := [column["name"] for column in data.encoding.columns if column["name"] not in texts]:
        # Rows that differ only there are equal to the model, and must stay on one side of the split.
        reading = reading | {"drop": [*reading["drop"], *unread]}
        data = load(source, **reading, validation=runs.VALIDATION)
    return pretrained.tokenized(data, models.tokenizer(name))
