"""A model's outputs for many inputs."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxnet.batches import as_arrays, first_sizes
from jaxnet.devices.placement import Devices, placed
from jaxnet.engine.state import weights_of
from jaxnet.errors import positive_int
from jaxnet.programs.fixed import made_of, meaning_of
from jaxnet.reports.averages import Collected, Mean
from jaxnet.training.evaluation import Evaluator
from jaxnet.training.objective import Objective, Result
from jaxnet.training.shortcut import by_shortcut
from jaxnet.tree import PyTree

_VALUES_PER_BATCH = 1 << 18
_SMALL_BATCH = 8


def predict(
    model: Any,
    state: PyTree,
    x: PyTree,
    *,
    batch_size: int | None = None,
    buffers: PyTree = None,
    devices: Devices = None,
) -> PyTree:
    """Return a model's outputs for `x` as NumPy arrays, worked out in batches.

    Args:
        model: A layer, or a function `model(params, x)`.
        state: A `TrainState`, `Weights`, or params with `buffers` if the model has any.
        x: An array, a tuple or dict of arrays, or batches: a `Dataset` of `x` or of `(x, y)`, or a loader of `(x, y)`.
            Batches that the model could take either whole or as `(x, y)` are refused.
        batch_size: For arrays; by default it suits the size of an example.
        buffers: Take the place of the state's.
        devices: As for `fit`.
    """
    in_batches = is_batches(x)
    takes_first = None if in_batches else False  # The first batch decides.

    def apply(params: PyTree, buffers: PyTree, inputs: PyTree) -> PyTree:
        outputs = model.apply(params, inputs, buffers) if hasattr(model, "apply") else model(params, inputs)
        _check_rows(inputs, outputs)
        return outputs

    def fn(params: PyTree, buffers: PyTree, batch: PyTree, key: jax.Array, train: bool) -> Result:
        nonlocal takes_first
        run = partial(apply, params, buffers)
        if takes_first is None:
            takes_first = _takes_first(run, batch)
        outputs = run(batch[0] if takes_first else batch)
        metrics = {"loss": Mean(0.0, 1.0), "outputs": Collected((outputs,), lambda joined: joined)}
        return jax.numpy.zeros(()), (buffers, metrics)

    def joined(kept: bool) -> PyTree:
        any_rows = kept and _keeps_rows_apart(meaning)
        batches, rows = (x, None) if in_batches else _equal_batches(as_arrays(x), batch_size, any_rows)
        if kept and (found := by_shortcut(fn, weights_of(state, buffers), batches, len(batches), placement)):
            outputs = jax.tree.map(lambda *parts: np.concatenate(parts), *(one["outputs"].rows[0] for one, _ in found))
        else:
            evaluator = Evaluator(Objective(fn), batches, placement, "x")
            evaluator.feed.require_batches()
            outputs = evaluator(state, buffers)["outputs"]
        return jax.tree.map(lambda leaf: leaf[:rows], outputs)

    made_of(fn, model)
    with placed(devices, state) as placement:
        apply = placement.with_own_axes(apply, weights_of(state)[0], batch_at=2)
        if not in_batches and placement.own is None and (meaning := meaning_of(fn)):
            with suppress(Exception):  # An error is to name the caller's own rows, not a batch that was filled up.
                return joined(kept=True)
        return joined(kept=False)


@lru_cache(maxsize=32)
def _keeps_rows_apart(meaning: Hashable) -> bool:
    """jaxnet's layers do, and so do JAX's activations unless they are told an axis. `jnp.flip`, for one, does not."""
    activations, parts = [*vars(jax.nn).values(), jax.numpy.tanh], jax.tree.leaves(meaning)
    functions = [part for part in parts if callable(part) and not isinstance(part, type)]
    return "axis" not in parts and all(f.__module__.startswith("jaxnet.") or f in activations for f in functions)


def _takes_first(run: Callable[[PyTree], PyTree], batch: PyTree) -> bool:
    """Tell whether the model's input is the first item of a batch, rather than all of it."""
    if not isinstance(batch, tuple | list) or len(batch) > 3:
        return False
    if not _takes(run, batch):
        return True
    if not hasattr(batch, "_fields") and _takes(run, batch[0]):  # A named tuple, such as `Padded`, is one input.
        raise ValueError(
            f"The batches of x have {len(batch)} items, and the model runs both on all of them and on the first alone. "
            "If they are (x, y), drop y with .map(lambda x, y: x). If all are inputs, pass the tuple of arrays "
            "itself, or batches of (inputs, y)."
        )
    return False


def _takes(run: Callable[[PyTree], PyTree], inputs: PyTree) -> bool:
    try:
        jax.eval_shape(run, inputs)
    except Exception:  # A model may fail in any way on what is not its input.
        return False
    return True


def _check_rows(inputs: PyTree, outputs: PyTree) -> None:
    sizes, shapes = first_sizes(inputs), [np.shape(leaf) for leaf in jax.tree.leaves(outputs)]
    if len(sizes) == 1 and any(shape[:1] != sizes for shape in shapes):
        raise ValueError(
            f"predict joins the outputs row by row, but {sizes[0]} rows of x gave outputs of shapes {shapes}. "
            "x must hold batches of examples, and each output one row per example. For one example, pass x[None]."
        )


def is_batches(x: Any) -> bool:
    if isinstance(x, list) and x:
        if hasattr(x[0], "shape"):
            raise TypeError("x is a list of arrays. Join them into one array, or pass several inputs as a tuple.")
        return isinstance(x[0], tuple | list) and any(hasattr(part, "shape") for part in x[0])
    return isinstance(x, Iterable) and not isinstance(x, tuple | list | Mapping) and not hasattr(x, "shape")


def _equal_batches(x: PyTree, size: int | None, any_rows: bool) -> tuple[list[PyTree], int]:
    """Slice arrays into batches, and pad the last so that one program serves them all.

    With `any_rows`, fewer rows than fill a batch go in small ones, so that one program serves any number of those too.
    """
    leaves = jax.tree.leaves(x)
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"x must hold one row or more per array, equally many, but has shapes {[a.shape for a in leaves]}."
        )
    rows = len(leaves[0])
    if size is None:
        fitting = _VALUES_PER_BATCH // max(1, sum(leaf[0].size for leaf in leaves))
        size = 1 << (min(max(fitting, _SMALL_BATCH), 256).bit_length() - 1)
        if rows < size:  # A lone vector may be one example without its batch, which must reach the model as it is.
            size = _SMALL_BATCH if any_rows and rows > 1 and any(leaf.ndim > 1 for leaf in leaves) else rows
    else:
        size = min(positive_int("batch_size", size), rows)
    parts: list[Any] = [slice(start, start + size) for start in range(0, rows, size)]
    if rows % size:
        parts[-1] = np.minimum(np.arange(size) + parts[-1].start, rows - 1)
    return [jax.tree.map(lambda leaf, part=part: leaf[part], x) for part in parts], rows
