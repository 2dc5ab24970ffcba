"""The usual ways to put layers together."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.nn.core.checks import fault, require_axes
from jaxnet.nn.core.container import Container, run_model
from jaxnet.nn.core.layer import Key, LayerLike, Padded, altered, settle
from jaxnet.nn.core.masks import bare, checked, context_of, is_padded, with_context
from jaxnet.nn.core.stepwise import Call
from jaxnet.nn.core.unaware import run_function
from jaxnet.nn.fusing import fused
from jaxnet.nn.postponing import postponing
from jaxnet.tree import PyTree, joined


class Sequential(Container):
    """Layers one after another: the positional ones, then the named ones. Any function of one array is a layer.

    >>> from jaxnet import nn
    >>> model = Sequential(nn.Dense(8), jax.nn.relu, head=nn.Dense(2))
    >>> model
    Sequential(Dense(8), relu, head=Dense(2))
    >>> jax.tree.map(jnp.shape, model.init(jax.random.key(0), jnp.ones((1, 3))))
    {'dense_0': {'bias': (8,), 'kernel': (3, 8)}, 'head': {'bias': (2,), 'kernel': (8, 2)}}
    """

    reads_mask = reads_context = stepwise = True

    def combine(self, call: Call, x: PyTree) -> PyTree:
        for name, _ in self.children:
            x = call(name, x)
        return x

    def forward_with_masks(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> PyTree:
        return run_model(self._postponing(""), params, buffers, x, key, train)

    def _postponing(self, path: str) -> Container:
        if type(self).combine is not Sequential.combine or type(self).forward is not Container.forward:
            return self
        match self.children:
            case (*before, (name, Sequential() as last)):
                return altered(self, children=(*before, (name, last._postponing(joined(path, name)))))
        return altered(self, children=postponing(self.children, path))

    def _fused(self) -> Container:
        if type(self).combine is not Sequential.combine:
            return self
        return altered(self, children=fused(self.children))


class Residual(Container):
    """`x + layer(x)`, or `shortcut(x) + layer(x)`. Several layers run one after another, as in `Sequential`."""

    reads_mask = reads_context = stepwise = True

    def __init__(self, /, *layers: LayerLike, shortcut: LayerLike | None = None, **named: LayerLike) -> None:
        super().__init__(*layers, **named, **({} if shortcut is None else {"shortcut": shortcut}))

    def combine(self, call: Call, x: PyTree) -> PyTree:
        y = skipped = x
        for name, _ in self.children:
            if name == "shortcut":
                skipped = call(name, x)
            else:
                y = call(name, y)
        if (found := bare(y).shape) != (needed := bare(skipped).shape):
            raise fault(self, f"cannot add its layers' output {found} to {needed}. Give it a shortcut= of that shape.")
        if is_padded(y) and is_padded(skipped) and y.mask is skipped.mask:
            return Padded(jnp.add(skipped.values, y.values), y.mask)
        return run_function(self, lambda pair: pair[0] + pair[1], (skipped, y))


def concatenate(outputs: tuple[jax.Array, ...]) -> jax.Array:
    """Join arrays along their last axis."""
    return jnp.concatenate(outputs, axis=-1)


@dataclass(frozen=True, init=False, repr=False)
class Parallel(Container):
    """Branches that all get the same input. `merge` gets the tuple of their outputs, and by default joins features.

    >>> Parallel(jnp.negative, jnp.square).apply({}, jnp.array([[3.0]])).tolist()
    [[-3.0, 9.0]]
    >>> Parallel(jnp.negative, jnp.square, merge=sum).apply({}, jnp.array([[3.0]])).tolist()
    [[6.0]]
    """

    merge: Callable[[tuple[Any, ...]], Any]

    reads_mask = reads_context = True

    def __init__(
        self, /, *layers: LayerLike, merge: Callable[[tuple[Any, ...]], Any] = concatenate, **named: LayerLike
    ) -> None:
        super().__init__(*layers, **named)
        settle(self, merge=merge)

    def combine(self, call: Call, x: PyTree) -> PyTree:
        return run_function(self, self.merge, tuple(call(name, x) for name, _ in self.children))


@dataclass(frozen=True, init=False, repr=False)
class Masked(Sequential):
    """A `Sequential` over padded sequences, which gives for each example what it gives without its padding.

    A step is padding if its id, or every one of its features, equals `padding`, which may be NaN.

    >>> from jaxnet import nn
    >>> Masked(nn.GlobalAvgPool(), padding=0).apply({}, jnp.array([[[1.0], [3.0], [0.0]]])).tolist()
    [[2.0]]
    """

    padding: float

    def __init__(self, /, *layers: LayerLike, padding: float = 0, **named: LayerLike) -> None:
        super().__init__(*layers, **named)
        settle(self, padding=math.nan if math.isnan(padding) else padding)  # a NaN equals only the same object

    def mark_padding(self, x: PyTree) -> PyTree:
        values = bare(x)
        require_axes(self, values, "(batch, time) or (batch, time, features)", 2, 3)
        real = ~jnp.isnan(values) if math.isnan(self.padding) else values != self.padding
        real = real.any(-1) if values.ndim == 3 else real
        real = real & context_of(x).mask if is_padded(x) else real
        return checked(self, with_context(x, mask=real))


def Tied[C: Container](layer: C, paths: Mapping[str, str]) -> C:
    """Return the container with the layer or weight at each path using the params at another. No path changes.

    >>> from jaxnet import nn
    >>> model = Tied(Sequential(first=nn.Dense(3), second=nn.Dense(3)), {"second/kernel": "first/kernel"})
    >>> jax.tree.map(jnp.shape, model.init(jax.random.key(0), jnp.ones((1, 3))))
    {'first': {'bias': (3,), 'kernel': (3, 3)}, 'second': {'bias': (3,)}}
    """
    if not isinstance(layer, Container):
        raise TypeError(f"Tied takes the container that holds both layers, such as an nn.Sequential, not {layer!r}.")
    names = dict(layer.children)
    if unknown := [path for pair in paths.items() for path in pair if path.partition("/")[0] not in names]:
        raise ValueError(f"Tied got the path {unknown[0]!r}, but the layers here are {', '.join(names)}.")
    return altered(layer, tied=(*layer.tied, *paths.items()))
