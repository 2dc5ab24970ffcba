"""Noticing values that are not finite, and finding their likeliest cause."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.batches import batch_rows, has_rows, shapes_of
from jaxnet.devices.hosts import on_every_host
from jaxnet.engine.feed import Block
from jaxnet.errors import OutOfRange
from jaxnet.reports.averages import counted_steps, weighted
from jaxnet.tree import PyTree, named_leaves


@jax.jit
def _finite(leaves: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], bool)


@jax.jit
def _finite_sum(leaves: list[jax.Array]) -> jax.Array:
    """True only if every value is finite. Several times as fast as `_finite`, but large values can fail it too."""
    return jnp.array([jnp.isfinite(leaf.sum()) for leaf in leaves], bool).all()


def non_finite_paths(tree: PyTree) -> list[str]:
    def inexact(leaf: jax.Array) -> bool:
        return jax.dtypes.issubdtype(leaf.dtype, np.inexact)

    leaves = [leaf for leaf in jax.tree.leaves(tree) if inexact(leaf)]
    if _finite_sum(leaves):
        return []
    paths = [path for path, leaf in named_leaves(tree) if inexact(leaf)]
    return [path for path, fine in zip(paths, np.asarray(_finite(leaves)), strict=True) if not fine]


def losses_in(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: weighted(metric, 1).value for name, metric in metrics.items() if name.endswith("loss")}


def must_stay_finite(path: str) -> bool:
    # An optimiser that skips a gradient may note its norm there.
    return "/skip_state/" not in path


def symptom(metrics: Mapping[str, Any], broken_paths: Callable[[], Iterable[str]]) -> str | None:
    """Name a loss, or else a leaf of the state, that stopped being finite."""
    counted = counted_steps(metrics)
    for name, losses in losses_in(metrics).items():
        if not np.isfinite(values := losses[counted]).all():
            return f"the {name} became {values[~np.isfinite(values)][0]}"
    return next((f"{path or 'the state'} stopped being finite" for path in broken_paths()), None)


def what_broke(before: PyTree, after: PyTree, metrics: Mapping[str, Any]) -> str | None:
    """Find the `symptom` of a stretch from the states at its two ends."""

    def broken_paths() -> list[str]:
        changed = jax.tree.map(lambda old, new: None if new is old else new, before, after)  # not the frozen leaves
        broken = [path for path in non_finite_paths(changed) if must_stay_finite(path)]
        # Some leaves hold infinities on purpose, such as a best value so far.
        known = non_finite_paths(before) if broken else []
        return [path for path in broken if path not in known]

    return symptom(metrics, broken_paths)


def batch_on_host(block: Block, index: int) -> PyTree:
    return jax.device_get(on_every_host(block.batch_at(index, block.stored, block.stack)))


def cause_in_batch(
    fn: Callable[[PyTree, PyTree], Any], state: PyTree, batch: PyTree, row_numbers: np.ndarray | None
) -> str | None:
    """Find what in a batch explains a NaN from `fn(state, batch)`."""
    # With the batch concrete and the state abstract, losses and layers check their labels and nothing heavy runs.
    # Any other error comes from running the user's function in this odd way, and must not hide the real one.
    with contextlib.suppress(Exception), jax.disable_jit(), jax.ensure_compile_time_eval():
        try:
            jax.eval_shape(lambda state: fn(state, batch), shapes_of(state))
        except OutOfRange as error:
            return str(error)
    for path, leaf in named_leaves(batch):
        if len(places := np.argwhere(~np.isfinite(np.atleast_1d(leaf)))):
            value, row = np.atleast_1d(leaf)[tuple(places[0])], places[0][0]
            where = ""
            if has_rows(leaf, batch_rows(batch)):
                where = (
                    f" in row {row} of the batch" if row_numbers is None else f" in row {row_numbers[row]} of the data"
                )
            return f"The input {_input_name(path, batch)} holds {'NaN' if np.isnan(value) else value}{where}."
    return None


def _input_name(path: str, batch: PyTree) -> str:
    if isinstance(batch, tuple | list) and len(batch) in (2, 3) and path[:1].isdigit():
        return ("x", "y", "weights")[int(path[0])] + path[1:]
    return path or "array"
