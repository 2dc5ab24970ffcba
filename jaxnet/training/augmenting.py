"""Augmentation that changes the targets too."""

from dataclasses import replace
from typing import Any

import jax

from jaxnet.training.objective import Objective, PlainLoss, Result, as_objective
from jaxnet.training.supervision import Model
from jaxnet.tree import PyTree


def augmented(objective: Objective | PlainLoss, layer: Model) -> Objective:
    """Pass each whole batch, with its targets, through a layer without weights before the objective sees it.

    That serves `nn.Mixup` and `nn.CutMix`, and crops and flips that move an image and its mask together. The layer is
    in inference mode whenever the objective is.
    """
    inner = as_objective(objective)
    if not hasattr(layer, "forward"):
        raise TypeError("augmented takes one layer. Put several layers, or a function, in an nn.Sequential.")

    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool, *step: Any) -> Result:
        own_key, key = jax.random.split(key)
        return inner(params, buffers, layer.forward({}, {}, batch, key=own_key, train=train)[0], key, train, *step)

    def init_buffers(batch: PyTree) -> PyTree:
        return inner.first_buffers({}, layer.forward({}, {}, batch, key=jax.random.key(0), train=False)[0])

    return replace(inner, fn=fn, init_buffers=inner.init_buffers and init_buffers)
