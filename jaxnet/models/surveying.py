"""What sampling has to know of a model before it runs. That is asked on every call, so it must not grow with depth."""

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet import nn
from jaxnet.models.decoding import Decoder
from jaxnet.nn.core.caches import cache_of
from jaxnet.nn.core.container import infer_shapes
from jaxnet.nn.core.layer import Key, altered, declares
from jaxnet.programs.fixed import is_fixed
from jaxnet.tree import PyTree


def context_of(model: nn.Layer) -> int:
    """Return the most steps that the model has positions for."""
    return min([sys.maxsize, *(layer.context for layer in _layers(model) if isinstance(layer, nn.PositionEmbed))])


def reads_padding(model: nn.Layer) -> bool:
    """Tell whether every layer that keeps a cache is known to leave padding out of it.

    `reads_mask` does not show that: a user's layer may well read the mask only where it has no cache.
    """
    keepers = (layer for layer in _layers(model) if declares(layer, "init_cache"))
    return all(each.init_cache.__module__.startswith("jaxnet.") or declares(each, "reads_context") for each in keepers)


def keeps_cache(model: nn.Layer, rows: int, steps: int) -> bool:
    """Tell whether the model can run one step at a time, and refuse one that gives no logits."""
    try:
        return (_remembered if is_fixed(model) else _has_cache)(model, rows, 1)
    except Exception:  # It may take no single step, as a convolution without padding does.
        return _has_cache(model, rows, steps)


def _has_cache(model: nn.Layer, rows: int, steps: int) -> bool:
    def ask(model: nn.Layer) -> PyTree:
        root = infer_shapes(model, jax.ShapeDtypeStruct((rows, steps), jnp.int32))
        if getattr(root.output, "ndim", None) != 3:
            found = jax.tree.map(jnp.shape, root.output)
            raise ValueError(f"Sampling needs logits (batch, time, vocabulary), but the model gives {found}.")
        return jax.eval_shape(lambda: cache_of(root, steps))

    return _briefly(ask, model) is not None


_remembered = lru_cache(maxsize=32)(_has_cache)


def arithmetic_of(decoder: Decoder, params: PyTree, buffers: PyTree, tokens: Any) -> Hashable:
    """Return a value that changes with anything that the model's code reads, such as a global."""
    if is_fixed(decoder.model):
        return None
    return _briefly(lambda model: replace(decoder, model=model).arithmetic(params, buffers, tokens), decoder.model)


def _briefly[T](ask: Callable[[nn.Layer], T], model: nn.Layer) -> T:
    """Ask a model without its repeated blocks, which run the same code as the first of them."""
    try:
        return ask(_shortened(model))
    except Exception:  # The blocks change the shape, or the whole model has a fault to report.
        return ask(model)


class _Skipped(nn.Layer):
    stepwise = True

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[Any, PyTree]:
        return x, buffers


def _shortened(layer: nn.Layer) -> nn.Layer:
    if not isinstance(layer, nn.Sequential) or type(layer).combine is not nn.Sequential.combine:
        return layer
    blocks, children = list[nn.Layer](), []
    for name, child in layer.children:
        repeated = child in blocks
        blocks += [child] * (not repeated and isinstance(child, nn.Container | nn.Remat))
        children.append((name, _Skipped() if repeated else _shortened(child)))
    return altered(layer, children=tuple(children))


def _layers(layer: nn.Layer) -> Iterator[nn.Layer]:
    yield layer
    within = jax.tree.leaves(object.__getstate__(layer))
    for inner in {id(value): value for value in within if isinstance(value, nn.Layer)}.values():
        yield from _layers(inner)
