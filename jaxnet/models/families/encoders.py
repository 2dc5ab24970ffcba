"""The parts that BERT, DistilBERT and RoBERTa share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet import nn
from jaxnet.models.families.family import INIT, Config, Head, Layers, activation, blocks, dropout
from jaxnet.models.language import Unembed
from jaxnet.nn.core.checks import add_bias, fault
from jaxnet.nn.core.layer import Key
from jaxnet.nn.core.masks import against, bare, is_padded, split_padded
from jaxnet.nn.core.stepwise import Call
from jaxnet.nn.initializers import full
from jaxnet.tree import PyTree


class Tokens(nn.Container):
    """Embeds ids, or `{"ids": ids, "types": types}`. Ids alone are all of type 0."""

    reads_mask = reads_context = stepwise = True

    def combine(self, call: Call, x: PyTree) -> PyTree:
        if isinstance(x, Mapping) and x.keys() != {"ids", "types"}:
            raise fault(self, f"takes ids, or a dict of ids and types, but got {', '.join(x)}. Pass a mask in Padded.")
        ids, types = (x["ids"], x["types"]) if isinstance(x, Mapping) else (x, None)
        y = call("tokens", ids)
        if "types" not in dict(self.children):
            return y
        total = bare(y) + bare(call("types", jnp.zeros_like(bare(ids)) if types is None else types))
        return nn.Padded(total, y.mask) if is_padded(y) else total


@dataclass(frozen=True, repr=False)
class FirstStep(nn.Layer):
    """The first real step of each sequence."""

    reads_mask = True

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        x, mask = split_padded(self, x)
        if mask is None:
            return x[:, 0], buffers
        return jnp.take_along_axis(x, against(mask.argmax(1, keepdims=True), x), axis=1)[:, 0], buffers


@dataclass(frozen=True, repr=False)
class Shift(nn.Layer):
    """Add a learned `bias`."""

    stepwise = postponable = True

    def init(self, key: Key, x: Any) -> PyTree:
        return {"bias": full(x.shape[-1], 0, x.dtype)}

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        return add_bias(params, x, True), buffers


def encoder(config: Config, positions: nn.Layer, attention_out_dropout: bool = True) -> Layers:
    """Embeddings, then blocks that normalise after each branch. `config` is in BERT's words."""
    width, rate = config["hidden_size"], config["hidden_dropout_prob"]
    norm, types = nn.LayerNorm(epsilon=config["layer_norm_eps"]), config["type_vocab_size"]
    tables = {"tokens": config["vocab_size"]} | ({"types": types} if types else {})
    attention = nn.Attention(
        config["num_attention_heads"], dropout=config["attention_probs_dropout_prob"], kernel_init=INIT, out_init=INIT
    )
    block = nn.Sequential(
        attend=nn.Residual(attention=attention, **dropout(rate * attention_out_dropout)),
        attend_norm=norm,
        mlp=nn.Residual(
            up=dense(config["intermediate_size"]), activation=activation(config), down=dense(width), **dropout(rate)
        ),
        mlp_norm=norm,
    )
    return {
        "embed": Tokens(**{name: nn.Embed(rows, width, INIT) for name, rows in tables.items()}),
        "positions": positions,
        "norm": norm,
        **dropout(rate),
        **blocks([block] * config["num_hidden_layers"]),
    }


def ending(config: Config, head: Head, bend: Callable[[Any], Any], rate: float) -> Layers:
    """The layers after the blocks. A classifier has a hidden layer, the activation `bend` and dropout of `rate`."""
    hidden, drop = dense(config["hidden_size"]), dropout(rate, "head_dropout")
    match head.kind:
        case "features":
            return {"first": FirstStep()}
        case "classes":
            layers = nn.Sequential(hidden=hidden, activation=bend, **dropout(rate), out=dense(len(head.labels)))
            return {"first": FirstStep(), "head": layers}
        case "tags":
            return {**drop, "head": dense(len(head.labels))}
        case "spans":
            return {"spans": dense(2)}
        case "words":
            norm = nn.LayerNorm(epsilon=config["layer_norm_eps"])
            transform = nn.Sequential(hidden=hidden, activation=activation(config), norm=norm)
            return {"transform": transform, "logits": Unembed(config["vocab_size"]), "shift": Shift()}
    return {}


def classifier_dropout(config: Config) -> float:
    return config["hidden_dropout_prob"] if config.get("classifier_dropout") is None else config["classifier_dropout"]


def dense(features: int) -> nn.Dense:
    return nn.Dense(features, kernel_init=INIT)
