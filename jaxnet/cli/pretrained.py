"""`--model OWNER/NAME`: fetching a published model, and what of it is trained on which data."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp

import jaxnet as jn
from jaxnet import nn
from jaxnet.cli.hardware import say
from jaxnet.cli.networks import BUILT_IN, Start
from jaxnet.datasets import Data, Encoding
from jaxnet.datasets.examples import listed
from jaxnet.datasets.tables.features import kind_of
from jaxnet.errors import import_extra
from jaxnet.models import Tokenizer, hub
from jaxnet.models.importing import family_of

type Reads = Literal["images", "table", "answers"]
"""The kind of data that an image model, a text encoder and a language model learn from."""


def is_published(model: str) -> bool:
    """Tell a name on the hub, or a model's folder, from the name of a model that starts from random weights."""
    return model.lower() not in BUILT_IN and ("/" in model or Path(model).is_dir())


def describe(name: str) -> tuple[Reads, dict[str, Any]]:
    """Return what a model learns from, and its configuration. Say so if it has to be downloaded."""
    if not hub.is_folder(name):
        client = import_extra("huggingface_hub", "pretrained")
        if not any(isinstance(client.try_to_load_from_cache(name, file), str) for file in (hub.WEIGHTS, hub.INDEX)):
            cache = import_extra("huggingface_hub.constants", "pretrained").HF_HUB_CACHE
            say(f"Downloading {name} from the Hugging Face hub to {cache}")
    config = hub.read_json(hub.find(name, "config.json"))
    family = family_of(config)
    writes = not family.architectures.get("words", "MaskedLM").endswith("MaskedLM")
    return "images" if family.sees_images else "answers" if writes else "table", config


def start(name: str, encoding: Encoding, seed: int) -> Start:
    """Load a model to tune: a language model's adapters, all of an encoder, or an image model's last block."""
    if encoding.kind == "answers":
        model, params = jn.models.pretrained(name)
        if model.origin.head.kind != "words":
            raise ValueError(f"{name} has no head that writes text. Choose the language model that it was made from.")
        return Start(*nn.lora(model, params, jax.random.key(seed), rank=8, where="block_*"), None, ("!*/lora_*",))
    labels = encoding.classes[-encoding.outputs :] or encoding.outputs
    model, params = jn.models.pretrained(name, classes=labels, per_token=False)
    if encoding.kind == "table":
        return Start(model, params, None)
    params["head"] = jax.tree.map(jnp.zeros_like, params["head"])  # A random one would first have to be unlearnt.
    last = [layer for layer, _ in model.children if layer.startswith(("block_", "stage_"))][-1]
    # BatchNorm stays frozen, since the statistics of small batches would shift what the head reads.
    frozen = [layer for layer in params if layer not in (last, "head")] + ["*batch_norm*"] * bool(
        model.origin.statistics
    )
    buffers = model.init_buffers(jax.ShapeDtypeStruct((1, *encoding.shape), jnp.uint8))
    return Start(model, params, buffers, tuple(frozen), _augmentation(encoding))


def _augmentation(encoding: Encoding) -> nn.Layer | None:
    """Shift images, and mirror those in colour. Grey ones are often script, and a quantity may be a position."""
    if encoding.task == "regression":
        return None
    height, width, channels = encoding.shape
    return nn.Sequential(nn.RandomCrop((height, width), min(height, width) // 14), nn.RandomFlip(channels == 3))


def text_columns(encoding: Encoding) -> list[str]:
    """Name the columns that an encoder reads. Sentences that often repeat pass for categories."""
    texts, categories = ([c["name"] for c in encoding.columns if kind_of(c) == kind] for kind in ("text", "categories"))
    if not texts and len(categories) != 1:
        raise ValueError(
            f"This model reads text, but no column holds sentences: {listed([c['name'] for c in encoding.columns])}. "
            "Leave out --model, or --drop all but the column to read."
        )
    return texts or categories


def tokens(tokenize: Tokenizer, columns: Iterable[Any]) -> nn.Padded:
    """Tokenize each row's cells as one text."""
    return tokenize(["\n".join(cells) for cells in zip(*columns, strict=True)])


def tokenized(data: Data, tokenize: Tokenizer) -> Data:
    """Put the tokens of a table's text in the place of its features."""
    names = text_columns(data.encoding)
    arrays = {
        part: (tokens(tokenize, [data.column(name, part) for name in names]), y) for part, (_, y) in data.arrays.items()
    }
    parts: dict[str, Any] = {part: jn.Dataset.from_arrays(pair) for part, pair in arrays.items()}
    note = (
        f"The model reads only the text in {listed(list(map(repr, names)))}, up to {tokenize.limit()} tokens of a row."
    )
    return replace(data, arrays=arrays, notes=(*data.notes, note), **parts)
