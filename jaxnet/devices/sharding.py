"""Which axes of an array are split over which axes of a mesh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnet.batches import Padded, batch_rows, has_rows
from jaxnet.devices.placement import Devices, Placement, batch_axis, move, owned, placed
from jaxnet.dtypes import narrow
from jaxnet.tree import PyTree, map_named, select

type Rules = Mapping[str, PartitionSpec]

TENSOR_AXES = ("model", "tensor")


def shard(params: PyTree, devices: Devices = None, *, rules: Rules | None = None, fsdp: bool = False) -> PyTree:
    """Return the params split over `devices`, as `fit` then keeps them. Shapes come back as shapes with a sharding.

    Args:
        params: Arrays, or `jax.ShapeDtypeStruct`s.
        devices: A mesh or a list of devices. By default the mesh that is set, or else where the params are.
        rules: From path patterns, as for `freeze`, to a `PartitionSpec`. The last that matches a leaf counts.
        fsdp: Also split each leaf over the axis of the batches, along the longest of its free axes that divides.
    """

    def put(leaf: Any, sharding: NamedSharding) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=sharding)
        return move(owned(narrow(leaf)), sharding)

    with placed(devices, params) as placement:
        return jax.tree.map(put, params, shardings(params, placement, rules or {}, fsdp))


def shardings(tree: PyTree, placement: Placement, rules: Rules, fsdp: bool) -> PyTree:
    """Return each leaf's sharding on the user's own mesh."""
    mesh = placement.own or placement.mesh
    if not isinstance(rules, Mapping) or not all(isinstance(spec, PartitionSpec) for spec in rules.values()):
        raise TypeError(
            "rules must be a dict from paths to PartitionSpecs, such as {'*/up/kernel': jax.P(None, 'model')}."
        )
    specs = {path: spec for pattern, spec in rules.items() for path in select(tree, pattern)}

    def sharding(path: str, leaf: Any) -> NamedSharding:
        shape, spec = np.shape(leaf), specs.get(path, PartitionSpec())
        _check(path, shape, spec, mesh)
        return NamedSharding(mesh, placement.with_fsdp(spec, shape) if fsdp else spec)

    return map_named(sharding, tree)


def rows_kept_split(y: PyTree, x: PyTree) -> PyTree:
    """Hold a layer's output to the split of the batch `x`.

    Left alone, the compiler follows the kernels of FSDP instead, and gives each device the whole batch.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto or (axis := batch_axis(mesh.axis_names)) in TENSOR_AXES:
        return y
    rows = batch_rows(x)

    def split(leaf: Any) -> Any:
        if isinstance(leaf, Padded):
            return Padded(split(leaf.values), leaf.mask)
        if not isinstance(leaf, jax.core.Tracer) or not has_rows(leaf, rows):
            return leaf
        return jax.lax.with_sharding_constraint(
            leaf, PartitionSpec(axis, *[PartitionSpec.UNCONSTRAINED] * (leaf.ndim - 1))
        )

    return split(y) if isinstance(rows, int) and rows >= mesh.shape[axis] > 1 else y


def _check(path: str, shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh) -> None:
    rule = f"The rule for {path}, of shape {shape}, is {spec}"
    if len(spec) > len(shape):
        raise ValueError(f"{rule}, which has more axes. Narrow its pattern, as to '*/kernel'.")
    for size, names in zip(shape, map(jax.tree.leaves, spec), strict=False):
        if unknown := [name for name in names if name not in mesh.shape]:
            raise ValueError(f"{rule}, but the mesh has no axis {unknown[0]!r}, only {', '.join(mesh.axis_names)}.")
        if size % (parts := math.prod(mesh.shape[name] for name in names)):
            raise ValueError(
                f"{rule}, but {size} does not divide by {parts}. Split another axis, or over fewer devices."
            )
