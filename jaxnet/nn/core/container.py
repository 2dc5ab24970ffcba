"""Layers made of layers. A container says once how its children combine; init, forward and shapes follow from that."""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, TypeGuard

import jax
import jax.numpy as jnp

from jaxnet.devices.sharding import rows_kept_split
from jaxnet.nn.core import masks, ties
from jaxnet.nn.core.checks import OTHER_MODEL, fault, within
from jaxnet.nn.core.dropped import note_dropped, with_dropped
from jaxnet.nn.core.layer import (
    Cache,
    Key,
    Lambda,
    Layer,
    LayerLike,
    altered,
    as_layer,
    declares,
    from_foreign,
    run_forward,
    settle,
)
from jaxnet.nn.core.masks import bare, distinct_masks, map_padded, masks_of, with_masks
from jaxnet.nn.core.stepwise import Call
from jaxnet.nn.core.unaware import combine_unaware, needs_context, run_alone, run_function, run_unaware
from jaxnet.ops.sums import reusable
from jaxnet.tree import PyTree, is_under, joined


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Container(Layer):
    """A layer with named children. A subclass writes `combine`, and gets `init`, paths and errors for free.

    A child is named by its keyword, else by kind and count. `combine` sees plain arrays, and its children get their
    masks all the same. With `reads_mask`, it takes, passes on and gets back `Padded` sequences.

    >>> from jaxnet import nn
    >>> class Gated(Container):
    ...     def combine(self, call, x):
    ...         return call("value", x) * jax.nn.sigmoid(call("gate", x))
    >>> sorted(Gated(value=nn.Dense(4), gate=nn.Dense(4)).init(jax.random.key(0), jax.numpy.ones((1, 3))))
    ['gate', 'value']
    """

    children: tuple[tuple[str, Layer], ...] = field(init=False, repr=False)

    tied: ClassVar[ties.Ties] = ()  # `Tied` sets it on its copy

    def __init__(self, /, *layers: LayerLike, **named: LayerLike) -> None:
        children, counts = {}, Counter[str]()
        for layer in map(as_layer, layers):
            children[f"{layer.kind}_{counts[layer.kind]}"] = layer
            counts[layer.kind] += 1
        for name, value in named.items():
            if name in children or "/" in name or not name:
                raise ValueError(f"A layer cannot be named {name!r}: names are unique, not empty and without a slash.")
            children[name] = as_layer(value)
        settle(self, children=tuple(children.items()))

    def combine(self, call: Call, x: PyTree) -> PyTree:
        """Compute the output, with `call(name, input)` to run a child."""
        raise NotImplementedError(f"{type(self).__name__} must define combine(call, x).")

    def widths(self, x: PyTree) -> dict[str, int]:
        """Return the features, for this input, of the children that were given as `Dense(None)`."""
        return {}

    def mark_padding(self, x: PyTree) -> PyTree:
        """Return the input as `Padded`, in a container that knows padding by its value."""
        return x

    def init(self, key: Key, x: PyTree) -> PyTree:
        return _init(infer_shapes(self, x), key)

    def init_buffers(self, x: PyTree) -> PyTree:
        return _init_buffers(infer_shapes(self, x)) if _may_have_buffers(self) else {}

    def init_cache(self, x: PyTree, capacity: int) -> PyTree | None:
        from jaxnet.nn.core.caches import children_caches  # It stands on this module.

        return children_caches(infer_shapes(self, x), capacity)

    def forward(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        return _without_masks(self, params, buffers, x, key, train)

    def _forward(self, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        """`forward`, with the masks still on the output."""
        if not isinstance(params, Mapping):
            text = f"expects params as a dict but got a {type(params).__name__}. Pass state.params, then the input."
            raise fault(self, text, TypeError)
        layers, params = dict(self.children), ties.lent(params, self.tied)
        if unknown := [name for name in params if name not in layers]:
            raise fault(str(unknown[0]), f"is in the params but the layers here are {', '.join(layers)}. {OTHER_MODEL}")
        return self._fused()._run(params, buffers, self.mark_padding(_checked(self, x)), key, train)

    def _run(self, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        layers, updated, calls = _children_for(self, x), dict(buffers or {}), Counter[str]()
        # A user's `combine` may run a child many times. Those that come with jaxnet run each once.
        repeats = not type(self).combine.__module__.startswith("jaxnet.")
        shared = {name: reusable(own) for name, own in params.items() if repeats}

        def call(name: str, x: PyTree) -> PyTree:
            layer = layers[name]
            with within(name), jax.named_scope(name):
                if type(layer) is Lambda:
                    return run_function(layer, layer.fn, _checked(layer, x))
                own, own_key = updated.get(name, {}), child_key(key, f"{name}/{calls[name]}")
                calls[name] += 1  # a child that runs twice draws twice
                weights = shared[name]() if name in shared else params.get(name, {})
                y, own = run_layer(layer, weights, own, x, own_key, train)
            if jax.tree.leaves(own):
                updated[name] = own
            return rows_kept_split(y, x)

        if _reads(self, x):
            return self.combine(call, x), updated
        y, right = combine_unaware(self.combine, call, x)
        if right:
            return y, updated

        def unpadded(params: PyTree, x: PyTree, key: Key) -> PyTree:
            return map_padded(masks.cleared, self._run(params, buffers, x, key, train)[0])

        return run_alone(self, unpadded, params, x, key, _updates(buffers, train)), dict(buffers or {})

    def _fused(self) -> "Container":
        """A container with the same result that `forward` runs in place of this one."""
        return self

    def __repr__(self) -> str:
        parts = [
            repr(layer) if name.rpartition("_")[0] == layer.kind else f"{name}={layer!r}"
            for name, layer in self.children
        ]
        if len(", ".join(parts)) > 200:  # jn.summary has the rest
            parts = [*(part if len(part) < 60 else part.partition("(")[0] + "(...)" for part in parts)]
            parts = parts if len(parts) < 8 else [*parts[:4], f"... {len(parts) - 6} more", *parts[-2:]]
        return f"{type(self).__name__}({', '.join(parts)})"


@dataclass(frozen=True, repr=False)
class Wrapper(Layer):
    """A layer that runs another in a way of its own, which is its `_forward`. Paths stay the same."""

    layer: Layer

    def __post_init__(self) -> None:
        settle(self, layer=as_layer(self.layer))

    @property
    def kind(self) -> str:
        return self.layer.kind

    def init(self, key: Key, x: PyTree) -> PyTree:
        return self.layer.init(key, _example(self.layer, x))

    def init_buffers(self, x: PyTree) -> PyTree:
        return self.layer.init_buffers(_example(self.layer, x))

    def init_cache(self, x: PyTree, capacity: int) -> PyTree | None:
        return self.layer.init_cache(x, capacity)

    def forward(self, params: PyTree, buffers: PyTree, x: PyTree, *, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        return _without_masks(self, params, buffers, x, key, train)

    def _forward(self, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        raise NotImplementedError


class Remat(Wrapper):
    """Recompute a layer in the backward pass instead of storing its activations. Paths and results stay the same."""

    def _forward(self, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        x = _checked(self, x)
        given, kept = masks_of(x), list[Any]()

        def run(params: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            y, updated = run_layer(self.layer, params, buffers, with_masks(x, given), key, train)
            # Masks go round `checkpoint`, so that those which are unchanged stay the same objects.
            kept.extend(mask if any(mask is own for own in given) else None for mask in masks_of(y))
            return y, updated

        # With nothing to differentiate, concrete values stay concrete and can be checked.
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, x)))
        y, updated = (jax.checkpoint(run) if traced else run)(params, bare(x))
        return with_masks(y, kept), updated


def _without_masks(
    layer: Container | Wrapper, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool
) -> tuple[PyTree, PyTree]:
    y, buffers = layer._forward(params, buffers, x, key, train)
    note_dropped(x, y)
    return map_padded(masks.cleared, y), buffers


def run_model(layer: Layer, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
    """`forward` for a whole model, which keeps the masks that it knows on its output."""
    run = run_layer if _is_composed(layer) or _reads(layer, bare(x)) or not distinct_masks(x) else run_forward
    y, buffers = run(layer, params, buffers, x, key, train)
    return map_padded(masks.with_zeros, masks.without_context(y)), buffers


def run_layer(layer: Layer, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
    """`forward` as containers call it: padding has no effect, and each padded sequence comes back with its mask."""
    if _is_composed(layer):
        return layer._forward(params, buffers, x, key, train)

    def forward(params: PyTree, x: PyTree, key: Key) -> tuple[PyTree, PyTree]:
        return run_forward(layer, params, buffers, x, key, train)

    x = _checked(layer, x)
    if not (given := distinct_masks(x)):
        return with_dropped(layer, lambda: forward(params, x, key))
    if _reads(layer, x):
        y, updated = forward(params, map_padded(masks.with_zeros, x), key)
        fitting = [len(given) == 1 and masks.fits(leaf, given[0]) for leaf in jax.tree.leaves(y, masks.is_padded)]
        return with_masks(y, [given[0] if fits else None for fits in fitting]), updated
    if declares(layer, "reads_mask") and not needs_context(layer, x):
        y, updated = run_layer(layer, params, buffers, masks.without_context(x), key, train)
        return masks.context_restored(y, x), updated
    # In `(batch, time)` of floats, the axis that a layer takes for its features is time.
    has_steps = masks.is_padded(x) and (x.values.ndim > 2 or jnp.issubdtype(x.values.dtype, jnp.integer))
    if has_steps and declares(layer, "stepwise"):
        y, updated = forward(params, masks.cleared(x), key)
        return with_masks(y, given), updated
    if isinstance(buffers, Cache):
        raise fault(layer, "keeps a cache, in which padding would count. Let it read the mask: `reads_mask = True`.")
    y, updated = run_unaware(layer, forward, params, x, key, _updates(buffers, train))
    return y, buffers if updated is None else updated


@dataclass
class Node:
    """One layer of a model with the shapes that it sees: `input`, `output` and `params` hold ShapeDtypeStructs."""

    layer: Layer
    input: PyTree
    output: PyTree = None
    params: PyTree = None
    children: dict[str, "Node"] = field(default_factory=dict)
    calls: list[tuple[str, "Node"]] = field(default_factory=list)  # a child that runs twice is here twice

    def walk(self, path: str = "") -> Iterator[tuple[str, "Node"]]:
        """Yield this node and all below it, each with its path, in the order in which they run."""
        yield path, self
        for name, child in self.children.items():
            yield from child.walk(joined(path, name))

    def collect(self, make: Callable[[str, "Node"], PyTree]) -> dict[str, PyTree]:
        """Return `{name: make(name, child)}` without the empty entries."""
        made = {}
        for name, child in self.children.items():
            with within(name):
                made[name] = make(name, child)
        return {name: tree for name, tree in made.items() if jax.tree.leaves(tree)}


def infer_shapes(layer: Layer, x: PyTree) -> Node:
    """Find the shapes at every layer of a model, in one pass that computes nothing.

    Of a context, only the memory plays a part in them. It reaches all layers below the one that was given it.
    """
    seen: dict[Hashable, tuple[PyTree, PyTree]] = {}

    def visit(node: Node, x: PyTree, memory: PyTree, expand: bool) -> PyTree:
        def call(name: str, x: PyTree) -> PyTree:
            with within(name):
                layer, own = unwrap(layers[name]), _memory_of(x, memory)
                below = node.children[name] = Node(layer, _shapes(x := _example(layer, x, own)))
                node.calls.append((name, below))
                return visit(below, x, own, type(layer).forward is Container.forward)

        if expand and isinstance(node.layer, Container):
            layers = _children_for(node.layer, x)
            y = node.layer.combine(call, _checked(node.layer, x))
            node.params = node.collect(lambda _, child: child.params)
            for path, owner in node.layer.tied:
                _leave_out(node, path, owner)
        elif type(node.layer) is Lambda:
            y, node.params = node.layer.fn(x), {}
        else:
            # A deep model repeats its layers, and each needs tracing only once. Users' layers may not be hashable.
            identity = node.layer if type(node.layer).__module__.startswith("jaxnet.") else id(node.layer)
            signature = (identity, str(node.input))
            if signature not in seen:
                seen[signature] = _leaf_shapes(node.layer, node.input)
            output, node.params = seen[signature]
            y = jax.tree.map(lambda leaf: jax.lax.full(leaf.shape, 0, leaf.dtype), output)
        node.output = _shapes(y := bare(y))
        return y

    root = Node(layer := unwrap(layer), _shapes(_example(layer, x)))
    jax.eval_shape(lambda x, memory: visit(root, x, memory, True), root.input, _shapes(_memory_of(x)))
    return root


def output_shape(layer: LayerLike, x: PyTree) -> PyTree:
    """Return the shape and dtype of a layer's output for inputs like `x`, computing nothing.

    >>> from jaxnet import nn
    >>> output_shape(nn.Conv(8, 3, stride=2), jax.ShapeDtypeStruct((1, 28, 28, 1), "float32")).shape
    (1, 14, 14, 8)
    """
    return infer_shapes(as_layer(layer), x).output


def child_key(key: Key, name: str) -> Key:
    """A key that depends on a child's name and not on its position, so that adding a layer changes no other."""
    return key if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()))


def _is_composed(layer: Layer) -> TypeGuard[Container | Wrapper]:
    return type(layer).forward in (Container.forward, Wrapper.forward)


def _reads(layer: Layer, x: PyTree) -> bool:
    """Tell whether a layer sees to all that comes with this input."""
    return declares(layer, "reads_context") or (declares(layer, "reads_mask") and not masks.has_context(x))


def _children_for(container: Container, x: PyTree) -> dict[str, Layer]:
    widths = container.widths(x)
    return {name: _sized(layer, widths[name]) if name in widths else layer for name, layer in container.children}


def _sized(layer: Any, features: int) -> Any:
    """Fill in the features that a layer leaves open, also where another, such as an adapter, is wrapped round it."""
    if not isinstance(layer, Layer):
        return layer
    fields = jax.tree.map(lambda value: _sized(value, features), vars(layer))
    if fields.get("features", features) is None:
        fields["features"] = features
    return altered(layer, **fields)


def _memory_of(x: PyTree, default: PyTree = None) -> PyTree:
    found = (masks.context_of(leaf).memory for leaf in jax.tree.leaves(x, masks.is_padded))
    return next((bare(memory) for memory in found if memory is not None), default)


def _example(layer: Layer, x: PyTree, memory: PyTree = None) -> PyTree:
    """Return an input as `init` gets it: plain, but with the memory for a layer that reads the context."""
    memory = _memory_of(x, memory)
    wanted = memory is not None and declares(unwrap(layer), "reads_context")
    return masks.with_context(bare(x), memory=memory) if wanted else bare(x)


def _checked(layer: Layer, x: PyTree) -> PyTree:
    return map_padded(lambda x: masks.checked(layer, x), x)


def _updates(buffers: PyTree, train: bool) -> bool:
    return train and bool(jax.tree.leaves(buffers))


def _leaf_shapes(layer: Layer, example: PyTree) -> tuple[PyTree, PyTree]:
    def run(x: PyTree) -> tuple[PyTree, PyTree]:
        key = jax.random.key(0)
        params = layer.init(key, example)
        return run_forward(layer, params, layer.init_buffers(example), x, key, False)[0], params

    return jax.eval_shape(run, example)


def _init(node: Node, key: Key) -> PyTree:
    def make(name: str, child: Node) -> PyTree:
        if name in dict(tied):
            return {}
        if child.children and type(child.layer).init is Container.init:
            return _init(child, child_key(key, name))
        return child.layer.init(child_key(key, name), child.input)

    tied = node.layer.tied if isinstance(node.layer, Container) else ()
    return reduce(lambda params, tie: ties.put(params, tie[0], None), tied, node.collect(make))


def _init_buffers(node: Node) -> PyTree:
    def make(name: str, child: Node) -> PyTree:
        inherited = child.children and type(child.layer).init_buffers is Container.init_buffers
        return _init_buffers(child) if inherited else child.layer.init_buffers(child.input)

    return node.collect(make)


def _may_have_buffers(layer: Layer) -> bool:
    layer = unwrap(layer)
    if isinstance(layer, Container) and type(layer).init_buffers is Container.init_buffers:
        return any(_may_have_buffers(child) for _, child in layer.children)
    return type(layer).init_buffers is not Layer.init_buffers


def _leave_out(node: Node, path: str, owner: str) -> None:
    """Take the params that `path` borrows out of a node and of those below it."""
    own, lent = (jax.tree.map(lambda leaf: leaf.shape, ties.at(node.params, each)) for each in (path, owner))
    if own is None or own != lent:
        raise fault(path, f"cannot be tied to {owner}. Both need params of the same shapes, but have {own} and {lent}.")
    for place, below in node.walk():
        if is_under(place, path):
            below.params = {}
        elif not place or is_under(path, place):
            below.params = ties.put(below.params, path.removeprefix(place).lstrip("/"), None)


def unwrap(layer: Layer) -> Layer:
    return unwrap(layer.layer) if isinstance(layer, Wrapper) else layer


def _shapes(tree: PyTree) -> PyTree:
    def describe(leaf: Any) -> jax.ShapeDtypeStruct:
        leaf = from_foreign(leaf)
        if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
            raise TypeError(f"A layer's input is an array, or a tuple or dict of them, not a {type(leaf).__name__}.")
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))

    return jax.tree.map(describe, tree)
