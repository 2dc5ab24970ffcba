"""The default for tables: several small networks that train as one sweep, and answer together."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet import nn
from jaxnet.datasets import Encoding
from jaxnet.datasets.tables.features import width_of
from jaxnet.dtypes import Task
from jaxnet.nn.core.layer import Key, LayerLike
from jaxnet.tree import PyTree

MEMBERS = 8
_PIECE_HEIGHT = 0.5  # beside the number itself, whose deviation is 1; more would fit the noise of a small table


@dataclass(frozen=True, repr=False)
class Pieces(nn.Layer):
    """Add a ramp between each two neighbouring quantiles of a feature, so that a step in it is easy to learn.

    Beyond the outer quantiles all of a feature's ramps go on at their mean slope, so that a trend does too.
    """

    quantiles: tuple[tuple[int, tuple[float, ...]], ...]  # by the feature's place

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        ramps = [(at, q[i], q[i + 1], q[0], q[-1]) for at, q in self.quantiles for i in range(len(q) - 1)]
        places, low, high, least, most = np.array(ramps, np.float32).reshape(-1, 5).T
        values = jnp.asarray(x)[:, places.astype(int)]
        pieces = ((values - low) / (high - low)).clip(0, 1) + (values - values.clip(least, most)) / (most - least)
        return jnp.concatenate([x, (_PIECE_HEIGHT * (pieces - 0.5)).astype(x.dtype)], axis=1), buffers


@dataclass(frozen=True, repr=False)
class Ensemble(nn.Layer):
    """The mean of its members' quantities, or the logits of their mean probabilities. Params are stacked."""

    member: nn.Layer
    task: Task

    def init(self, key: Key, x: Any) -> PyTree:
        return jax.vmap(lambda key: self.member.init(key, x))(jax.random.split(key, MEMBERS))

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        outputs = jax.vmap(lambda own: self.member.apply(own, x))(params)
        if self.task == "regression":
            return outputs.mean(0), buffers
        if self.task == "multiclass":
            return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0), buffers
        yes, no = (jax.nn.logsumexp(jax.nn.log_sigmoid(logits), 0) for logits in (outputs, -outputs))
        return yes - no, buffers


def ensemble(encoding: Encoding) -> Ensemble:
    """Make the ensemble for a table."""
    places = np.cumsum([0, *map(width_of, encoding.columns)]).tolist()
    quantiles = [
        (at, tuple(c["quantiles"])) for at, c in zip(places, encoding.columns, strict=False) if "quantiles" in c
    ]
    hidden: list[LayerLike] = [nn.Dense(128), jax.nn.silu, nn.Dropout(0.15)]
    return Ensemble(
        nn.Sequential(Pieces(tuple(quantiles)), *hidden, *hidden, head=nn.Dense(encoding.outputs)), encoding.task
    )
