"""Language models: token ids `(batch, time)` to logits for the next token, `(batch, time, vocabulary)`."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from jaxnet import nn, ops
from jaxnet.errors import positive_int
from jaxnet.models.classifiers import dropout_layers
from jaxnet.nn.core.layer import Key, LayerLike
from jaxnet.nn.initializers import Normal
from jaxnet.tree import PyTree

GPT2_INIT = Normal(0.02)


def lstm(
    vocabulary: int,
    features: int = 128,
    embedding: int = 64,
    layers: int = 1,
    *,
    dropout: float = 0.0,
    stateful: bool = False,
) -> nn.Sequential:
    """A small recurrent model, as for characters. `stateful` is as for `nn.LSTM`.

    >>> lstm(65)
    Sequential(Embed(65, 64), LSTM(128), head=Dense(65))
    """
    recurrent = [nn.LSTM(features, stateful), *dropout_layers(dropout)] * positive_int("layers", layers)
    return nn.Sequential(nn.Embed(vocabulary, embedding), *recurrent, head=nn.Dense(vocabulary))


@dataclass(frozen=True, repr=False)
class Unembed(nn.Layer):
    """Logits as products with the rows of an embedding's kernel."""

    vocabulary: int

    stepwise = postponable = True

    def init(self, key: Key, x: Any) -> PyTree:
        return nn.Embed(self.vocabulary, x.shape[-1]).init(key, x)

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        return ops.dense(x, params["kernel"], transposed=True), buffers


def gpt(
    vocabulary: int,
    context: int,
    layers: int,
    heads: int,
    width: int,
    *,
    bias: bool = True,
    dropout: float = 0.0,
    classes: int | None = None,
) -> nn.Sequential:
    """A transformer as GPT-2: learned positions, LayerNorm before each branch, and tied output embedding.

    `dropout` acts on the embeddings and on each branch's output. With `classes`, a dense `head` on the last real token
    takes the place of the logits, which gives `(batch, classes)`.

    >>> model, ids = gpt(vocabulary=11, context=8, layers=1, heads=2, width=4), jax.numpy.zeros((3, 5), int)
    >>> nn.output_shape(model, ids).shape
    (3, 5, 11)
    """
    if positive_int("width", width) % positive_int("heads", heads):
        raise ValueError(f"A width of {width} cannot be split among {heads} heads.")
    # GPT-2's 0.02 suits its width of 768. Narrower models learn faster from the same variance per output.
    in_init = Normal(GPT2_INIT.std * math.sqrt(768 / width))
    # Each block adds two branches, whose sum should start equally large at any depth.
    out_init = Normal(in_init.std / math.sqrt(2 * positive_int("layers", layers)))
    norm, drop = nn.LayerNorm(bias=bias), dropout_layers(dropout)
    attention = nn.MultiHeadAttention(heads, causal=True, bias=bias, kernel_init=in_init, out_init=out_init)
    widen, narrow = nn.Dense(4 * width, bias, in_init), nn.Dense(width, bias, out_init)
    block = nn.Sequential(
        attend=nn.Residual(norm, attention, *drop), mlp=nn.Residual(norm, widen, jax.nn.gelu, narrow, *drop)
    )
    end: dict[str, LayerLike] = {"logits": Unembed(vocabulary)}
    if classes is not None:
        end = {"last": nn.LastStep(), "head": nn.Dense(classes, kernel_init=GPT2_INIT)}
    model = nn.Sequential(
        tokens=nn.Embed(vocabulary, width, GPT2_INIT),
        positions=nn.PositionEmbed(context, GPT2_INIT),
        **({"dropout": drop[0]} if drop else {}),
        **{f"block_{index}": block for index in range(layers)},
        norm=norm,
        **end,
    )
    return model if classes is not None else nn.Tied(model, {"logits": "tokens"})
