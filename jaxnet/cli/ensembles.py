"""The default for tables: several small networks that train as one sweep, and answer together."""

from dataclasses import dataclass
from functools import partial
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

MEMBERS_PER_KIND = 4
# Smooth members do best on a noisy target, and sharp ones on an exact one. Their mean is near the better on both.
_KINDS: dict[str, tuple[LayerLike, ...]] = {"smooth": (jax.nn.silu, nn.Dropout(0.15)), "sharp": (jax.nn.relu,)}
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
    """The mean of its members' quantities, or the logits of their mean probabilities.

    Params hold the members of each kind, stacked, under its name.
    """

    kinds: tuple[tuple[str, nn.Layer], ...]
    task: Task

    def init(self, key: Key, x: Any) -> PyTree:
        keys = jax.random.split(key, MEMBERS_PER_KIND)
        return {kind: jax.vmap(partial(member.init, x=x))(keys) for kind, member in self.kinds}

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        outputs = jnp.concatenate([jax.vmap(partial(member.apply, x=x))(params[kind]) for kind, member in self.kinds])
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
    pieces, dense, head = Pieces(tuple(quantiles)), nn.Dense(128), nn.Dense(encoding.outputs)
    kinds = [(kind, nn.Sequential(pieces, dense, *after, dense, *after, head=head)) for kind, after in _KINDS.items()]
    return Ensemble(tuple(kinds), encoding.task)
