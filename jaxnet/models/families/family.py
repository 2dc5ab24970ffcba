"""What a family says about itself, and the model that is built from that."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxnet import nn
from jaxnet.checkpoints.fingerprints import digest
from jaxnet.devices.hosts import on_host
from jaxnet.dtypes import widened
from jaxnet.errors import positive_int
from jaxnet.models.families.pixels import prepare
from jaxnet.nn.adapters import LoRA
from jaxnet.nn.core import ties
from jaxnet.nn.core.layer import Lambda, LayerLike, settle
from jaxnet.nn.initializers import Normal
from jaxnet.nn.replacing import walk
from jaxnet.tree import PyTree, is_under

type Config = dict[str, Any]
type Layers = dict[str, LayerLike]
type Kind = Literal["states", "features", "classes", "tags", "spans", "words"]

INIT = Normal(0.02)
LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
# `auto_map` means that the model has code of its own.
NEVER: Config = {"auto_map": None, "quantization_config": None, "add_cross_attention": False, "pruned_heads": {}}


class Head(NamedTuple):
    """How a model ends.

    Attributes:
        kind: With no head it gives `states`, a vector for each token, or `features`, one for each example. A head
            gives logits: `classes` for each example, or for each token `tags`, the ends of `spans`, or `words`.
        labels: The names of its classes or tags.
        new: Whether the checkpoint's own head is left out.
        pooler: Whether the checkpoint has a trained layer between its first token and a classifier.
    """

    kind: Kind
    labels: tuple[str, ...] = ()
    new: bool = False
    pooler: bool = False

    @classmethod
    def of(cls, classes: int | Sequence[str]) -> "Head":
        """A new head for a number of classes or a list of their names. 0 means none."""
        if isinstance(classes, Iterable) and not isinstance(classes, str):
            labels = tuple(map(str, classes))
        else:
            labels = () if classes == 0 else numbered(positive_int("classes", classes))
        return cls("classes" if labels else "features", labels, new=True)


@dataclass(frozen=True, eq=False)
class Family:
    """Models that share their layers and the names of their tensors.

    Attributes:
        layers: Gives the model's named layers for the settings of a `config.json`.
        names: From the path of a layer or a leaf to its name on the hub. `#` stands for the number of a block.
        prefix: What the names of the body start with, in a checkpoint that has a head.
        architectures: transformers' class for each kind of head. The first serves a checkpoint that names none.
        defaults: The settings that `config.json` may leave out.
        fixed: The settings of which only one value is implemented.
        heads: A pattern for the tensors of any head, which a new one replaces.
        spare: A pattern for the tensors that play no part in the output, but that `save_pretrained` hands back.
        copies: The tensors that may repeat another, because the two are tied.
        tokens: The path of the embedding to which the layer `logits` may be tied.
        transposed: Whether dense kernels are stored as `(out, in)`.
    """

    layers: Callable[[Config, Head], Layers]
    names: Mapping[str, str] | Callable[[str], str]
    prefix: str
    architectures: Mapping[Kind, str]
    defaults: Config = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)
    heads: str = r"classifier\..*"
    spare: str = ""
    copies: Mapping[str, str] = field(default_factory=dict)
    tokens: str = "tokens"
    transposed: bool = True

    @property
    def sees_images(self) -> bool:
        return "num_channels" in self.defaults

    def tensor_name(self, path: str) -> str:
        """The name on the hub of the leaf at `path`."""
        layer, _, leaf = path.rpartition("/")
        if callable(self.names):
            return f"{self.names(layer)}.{LEAVES[leaf]}"
        number = "".join(re.findall(r"^block_(\d+)/", path))
        layer = layer.replace(f"block_{number}/", "block_#/")
        name = self.names.get(f"{layer}/{leaf}") or f"{self.names[layer]}.{LEAVES[leaf]}"
        return name.replace("#", number)

    def build(self, config: Config, head: Head, source: str | None = None) -> "Pretrained":
        """Return the model that `config` describes, or say which of its settings is not implemented."""
        settings = self.defaults | config
        require(settings, NEVER | self.fixed)
        model = Pretrained(**self.layers(settings, head))
        settle(model, origin=Origin(json.dumps(config), head, source), labelled=_last_of_head(model))
        tied = head.kind == "words" and settings["tie_word_embeddings"]
        return nn.Tied(model, {"logits": self.tokens}) if tied else model


class Origin(NamedTuple):
    """What a model keeps of its checkpoint. It is all text and bytes, so that models compare by value.

    Attributes:
        config: `config.json`, with an image model's `preprocessor_config.json` under the key `preprocessor`.
        source: The hub name or the folder, where the tokenizer's files are.
        statistics: The first buffers, as safetensors.
        norms: Each BatchNorm's path with a digest of the params that go with those statistics, in bfloat16 too.
        spare: The family's spare tensors, as safetensors.
    """

    config: str
    head: Head
    source: str | None
    statistics: bytes = b""
    norms: frozenset[tuple[str, str]] = frozenset()
    spare: bytes = b""


@dataclass(frozen=True, init=False, repr=False)
class Pretrained(nn.Sequential):
    """A `Sequential` of a known family, which `save_pretrained` can write."""

    origin: Origin
    labelled: nn.Layer | None  # the layer whose outputs the checkpoint's labels name

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class that the head tells apart. Those of a head that was replaced have only numbers."""
        if (last := _last_of_head(self)) is self.labelled:
            return self.origin.head.labels
        return numbered(last.features or 0) if isinstance(last, nn.Dense) else ()

    @property
    def config(self) -> Config:
        """A copy of the checkpoint's settings."""
        return json.loads(self.origin.config)

    def prepare(self, images: Iterable[Any]) -> np.ndarray:
        """Resize and crop images of any sizes as the checkpoint's authors did, and return them as one uint8 batch."""
        return prepare(self.config, images)

    def init_buffers(self, x: PyTree) -> PyTree:
        if not self.origin.statistics:
            return super().init_buffers(x)
        return jax.device_put(nested(safetensors.numpy.load(self.origin.statistics)))

    def stale_statistics(self, params: PyTree) -> list[str]:
        """The paths of the BatchNorms that have been trained, and that `init_buffers` therefore no longer fits."""
        found = norm_digests(self, params) if self.origin.statistics else {}
        return [path for path, own in found.items() if (path, own) not in self.origin.norms]


def norm_digests(model: Pretrained, params: PyTree, dtype: Any = np.float32) -> dict[str, str]:
    """A digest of each BatchNorm's params. While they stay, so do its statistics, since freezing keeps both."""
    return {
        path: digest(on_host(leaf).astype(dtype).astype(np.float32) for leaf in jax.tree.leaves(ties.at(params, path)))
        for path, layer in walk(model)
        if isinstance(layer, nn.BatchNorm)
    }


def _last_of_head(model: Pretrained) -> nn.Layer | None:
    last = None
    for path, layer in walk(model):
        if is_under(path, "head") and not isinstance(layer, Lambda | nn.Dropout):
            last = layer.layer if isinstance(layer, LoRA) else layer
    return last


def nested(leaves: Mapping[str, Any]) -> PyTree:
    """Turn `{path: leaf}` into nested dicts."""
    tree: dict[str, Any] = {}
    for path, value in leaves.items():
        tree = ties.put(tree, path, value)
    return tree


def require(config: Config, settings: Config) -> None:
    """Refuse a setting that has another value than the one that is implemented."""
    for name, implemented in settings.items():
        if config.get(name) not in (None, implemented):
            raise ValueError(f"The model has {name}={config[name]!r}, but jaxnet implements only {implemented!r}.")


def numbered(classes: int) -> tuple[str, ...]:
    """transformers' names for classes that have none."""
    return tuple(f"LABEL_{index}" for index in range(classes))


def blocks(layers: Iterable[nn.Layer]) -> Layers:
    return {f"block_{index}": layer for index, layer in enumerate(layers)}


def dropout(rate: float | None, name: str = "dropout") -> Layers:
    return {name: nn.Dropout(rate)} if rate else {}


def exact_gelu(x: jax.Array) -> jax.Array:
    """GELU through the error function, where `jax.nn.gelu` approximates it by default."""
    wide = widened(x)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": exact_gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activation(config: Config, setting: str = "hidden_act") -> Callable[[Any], Any]:
    if config[setting] not in ACTIVATIONS:
        raise ValueError(f"The model has {setting}={config[setting]!r}, but jaxnet has only {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[config[setting]]
