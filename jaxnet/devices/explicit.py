"""Crossing between a mesh's Explicit axes, which `jax.make_mesh` makes, and Auto ones.

Under Explicit axes a sharding is part of an array's type, and JAX refuses whatever leaves one open: a look-up, a
reshape, an uneven batch. So code runs under Auto axes where it can, and under the user's own where it names them.
Either way it computes the same.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, get_abstract_mesh, use_abstract_mesh

from jaxnet.batches import batch_rows, has_rows
from jaxnet.errors import OutOfRange
from jaxnet.tree import PyTree, map_named, named_leaves

_WHOLE = PartitionSpec()


def under_auto_axes[F: Callable[..., Any]](method: F) -> F:
    """Let a `method(self, params, buffers, x, ...) -> (y, buffers)` take arrays of Explicit axes.

    `y` comes back split like `x` along the first axes that they share, and the buffers as they were.
    """

    @wraps(method)
    def wrapped(self: Any, params: PyTree, buffers: PyTree, x: PyTree, *rest: Any, **options: Any) -> Any:
        if (mesh := _callers_mesh((x, params))) is None:
            return method(self, params, buffers, x, *rest, **options)
        bound, args = partial(method, self), (params, buffers, x, *rest)
        return _auto_or_else(lambda: _in_auto(bound, mesh, args, options), lambda: bound(*args, **options))

    return wrapped  # type: ignore[return-value]


def _auto_or_else[R](auto: Callable[[], R], explicit: Callable[[], R]) -> R:
    """JAX has no one error for code that needs Explicit axes, so after any the code runs under those."""
    try:
        return auto()
    except OutOfRange:
        raise
    except Exception as first:
        try:
            return explicit()
        except Exception:
            if re.search("(?i)mesh|shard|PartitionSpec", str(first)):
                raise
        raise  # It is a plain mistake, which a complaint about shardings would hide.


def _in_auto(fn: Callable[..., Any], mesh: AbstractMesh, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    first, kept = next(iter(jax.tree.leaves(args[2])), None), specs_of(args[1])
    auto, twins = _as_auto(mesh), dict[int, Any]()  # Masks are told apart by identity, so each has one twin.

    def crossed(leaf: Any, to: AbstractMesh, spec: PartitionSpec = _WHOLE) -> Any:
        # A traced array on no mesh crosses too, or its gradient would come back under Auto axes.
        crosses = isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and not _mesh_of(leaf).empty)
        if crosses and id(leaf) not in twins:
            twins[id(leaf)] = _resharded(leaf, to, spec)
            twins[id(twins[id(leaf)])] = leaf
        return twins.get(id(leaf), leaf)

    with nullcontext() if get_abstract_mesh().empty else use_abstract_mesh(auto):
        args, options = jax.tree.map(lambda leaf: crossed(leaf, auto), (args, options))
        y, buffers = fn(*args, **options)
    y = jax.tree.map(lambda leaf: crossed(leaf, mesh, _shared_spec(first, leaf)), y)
    return y, map_named(lambda path, leaf: crossed(leaf, mesh, kept.get(path, _WHOLE)), buffers)


def under_own_axes[F: Callable[..., Any]](
    fn: F, mesh: AbstractMesh, axis: str, specs: Mapping[str, PartitionSpec], batch_at: int
) -> F:
    """Let a program of Auto axes call a function that may need the Explicit ones of `mesh`.

    The function then sees its first argument split by `specs`, and the one at `batch_at` along `axis`.
    """

    def wrapped(*args: Any) -> Any:
        return _auto_or_else(partial(if_it_traces, *args), partial(explicitly, *args))

    def if_it_traces(*args: Any) -> Any:
        def attempt() -> None:
            fn(*args)

        jax.eval_shape(attempt)  # apart, so that a failure leaves nothing in the program
        return fn(*args)

    def explicitly(*args: Any) -> Any:
        rows = batch_rows(args[batch_at])
        even = rows % mesh.shape[axis] == 0

        def typed(path: str, leaf: Any) -> Any:
            place, _, path = path.partition("/")
            if place == str(batch_at) and even and has_rows(leaf, rows):
                return _resharded(leaf, mesh, PartitionSpec(axis))
            return _resharded(leaf, mesh, specs.get(path, _WHOLE) if place == "0" else _WHOLE)

        try:
            with use_abstract_mesh(mesh):
                given = map_named(typed, args)
                jitted = jax.jit(lambda: fn(*given))  # So that the arrays which it closes over keep their types.
                result = jitted()
                if not even and "shard_map[" in str(jitted.trace().jaxpr):
                    raise ValueError("A shard_map would get all rows on each device, and count them many times.")
        except Exception as error:
            if not even:
                error.add_note(
                    f"A batch of {rows} rows does not divide along {axis!r}, so under Explicit axes it stays whole. "
                    f"Choose a multiple of {mesh.shape[axis]} as the batch size, and for a Dataset drop_remainder=True."
                )
            raise
        # What is handed back unchanged must be seen to be so.
        same = {id(new): old for new, old in zip(jax.tree.leaves(given), jax.tree.leaves(args), strict=True)}
        with use_abstract_mesh(auto := _as_auto(mesh)):
            return jax.tree.map(lambda x: same[id(x)] if id(x) in same else _resharded(x, auto, _WHOLE), result)

    return wrapped if mesh.explicit_axes else fn  # type: ignore[return-value]


def specs_of(tree: PyTree) -> dict[str, PartitionSpec]:
    """Return how each array is split along Explicit axes, by its path."""
    return {path: jax.typeof(leaf).sharding.spec for path, leaf in named_leaves(tree) if isinstance(leaf, jax.Array)}


def _callers_mesh(tree: PyTree) -> AbstractMesh | None:
    """Return the mesh to answer on if any axes are Explicit. An array's own may be so, whatever mesh is set."""
    ambient = get_abstract_mesh()
    meshes = [_mesh_of(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    explicit = next((mesh for mesh in (ambient, *meshes) if mesh.explicit_axes), None)
    if explicit is None or ambient.manual_axes:
        return None
    return explicit if ambient.empty else ambient


def _mesh_of(leaf: jax.Array) -> AbstractMesh:
    return jax.typeof(leaf).sharding.mesh


def _as_auto(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _resharded(leaf: Any, mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.reshard(
        leaf, NamedSharding(mesh, PartitionSpec(*(n if n not in mesh.auto_axes else None for n in spec)))
    )


def _shared_spec(x: Any, y: Any) -> PartitionSpec:
    """The spec of `x`, for those of its first axes that `y` has too."""
    spec = jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else ()
    agreeing = [a == b for a, b in zip(getattr(x, "shape", ()), getattr(y, "shape", ()), strict=False)]
    return PartitionSpec(*spec[: [*agreeing, False].index(False)])
