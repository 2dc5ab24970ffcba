"""A model's params split over devices from the start."""

from collections.abc import Iterator
from glob import escape

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxnet import nn
from jaxnet.devices.placement import Devices, Placement, placed
from jaxnet.devices.sharding import TENSOR_AXES, Rules, shardings
from jaxnet.models.language import Unembed
from jaxnet.nn.adapters import LoRA
from jaxnet.nn.core.layer import Key
from jaxnet.nn.replacing import walk
from jaxnet.tree import PyTree, is_under, joined


def init_sharded(
    model: nn.Layer, key: Key, x: PyTree, devices: Devices = None, *, rules: Rules | None = None, fsdp: bool = False
) -> PyTree:
    """Return what `model.init(key, x)` does, with each device making only its own shards.

    The options are those of `shard`. On a mesh with an axis `model`, the `rules` are by default `tensor_parallel`'s.
    """
    with placed(devices, {}) as placement:

        @jax.jit
        def init(key: Key) -> PyTree:
            with jax.sharding.use_abstract_mesh(placement.abstract_mesh):
                return model.init(key, x)

        key, rules = placement.put(key), rules_for(model, placement, rules)
        return jax.jit(init, out_shardings=shardings(init.eval_shape(key), placement, rules, fsdp))(key)


def rules_for(model: nn.Layer, placement: Placement, rules: Rules | None) -> Rules:
    """Return `rules`, or by default the model's own, if the mesh has an axis for them."""
    if rules is not None:
        return rules
    axes = [name for name in placement.mesh.axis_names if name in TENSOR_AXES]
    return tensor_parallel(model, placement.mesh, axes[0]) if axes else {}


def tensor_parallel(model: nn.Layer, mesh: Mesh, axis: str = "model") -> dict[str, PartitionSpec]:
    """Return the rules that split a transformer's layers over an axis of `mesh`.

    Attention and the feed-forward layers split their first kernels by columns and their last by rows, so that each
    needs one sum over the devices. An embedding is split by its vocabulary if that divides, or else by its features.

    >>> model = nn.Sequential(mlp=nn.Residual(up=nn.Dense(8), down=nn.Dense(2, bias=False)))
    >>> rules = tensor_parallel(model, jax.make_mesh((1,), ("model",)))
    >>> {path: tuple(spec) for path, spec in rules.items()}
    {'mlp/up/kernel': (None, 'model'), 'mlp/up/bias': ('model',), 'mlp/down/kernel': ('model', None)}
    """
    if axis not in mesh.shape:
        raise ValueError(
            f"The mesh has no axis {axis!r}, only {', '.join(mesh.axis_names)}. Pass one of them as axis=."
        )
    layers, rules = list(walk(model)), {}
    stacks = [path for path, layer in layers if isinstance(layer, nn.Repeat)]
    borrowers = [joined(path, tie[0]) for path, layer in layers for tie in getattr(layer, "tied", ())]
    for owner, layer in layers:
        for leaf, spec in _splits(layer, axis, mesh.shape[axis]):
            path = joined(owner, leaf)
            if not any(is_under(path, borrower) for borrower in borrowers):
                depth = sum(not stack or is_under(path, stack) for stack in stacks)
                rules[escape(path)] = PartitionSpec(*[None] * depth, *spec)
    return rules


def _splits(layer: nn.Layer, axis: str, parts: int) -> Iterator[tuple[str, tuple[str | None, ...]]]:
    if isinstance(layer, nn.Embed | Unembed):
        yield "kernel", (None, axis) if layer.vocabulary % parts else (axis, None)
    if isinstance(layer, nn.Attention | nn.MultiHeadAttention | nn.GatedMLP | nn.Residual):
        inner = {name: child.layer if isinstance(child, LoRA | nn.Remat) else child for name, child in layer.children}
        dense = {name: child for name, child in inner.items() if isinstance(child, nn.Dense) and name != "shortcut"}
        if len(dense) > 1:
            *firsts, last = dense
            for name in firsts:
                yield f"{name}/kernel", (None, axis)
                if dense[name].bias:
                    yield f"{name}/bias", (axis,)
            yield f"{last}/kernel", (axis, None)
