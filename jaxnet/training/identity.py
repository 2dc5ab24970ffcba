"""Telling whether a checkpoint belongs to this run.

Shapes, seed, data and starting point are always compared. The objective and the optimiser are compared by their traced
programs. Those change with JAX, Optax, jaxnet and the platform, so across such a change the result of the first step is
compared instead.
"""

import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.extend import core

from jaxnet.data import Dataset
from jaxnet.dtypes import is_key
from jaxnet.training.averages import weighted
from jaxnet.training.batches import as_batch, bytes_in
from jaxnet.training.feed import Feed
from jaxnet.training.hosts import on_every_host
from jaxnet.training.state import TrainState
from jaxnet.tree import PyTree, named_leaves

_MOST_HASHED_BYTES = 1 << 30
_HASHED_BATCHES = 4


@dataclass(frozen=True)
class Identity:
    """What makes a run the run it is. The costly parts are functions, called only when needed.

    Attributes:
        facts: Values that must be equal, under the names that an error gives them.
        start: The state before the first step.
        programs: Traced programs by name. Empty where the user's own description stands in for them.
        first_step: Runs the first step, giving the state and the metrics.
    """

    facts: Mapping[str, Any]
    start: PyTree
    programs: Mapping[str, Callable[[], core.ClosedJaxpr]]
    first_step: Callable[[], tuple[PyTree, Mapping[str, Any]]] | None

    def record(self) -> dict[str, Any]:
        """Describe the run in JSON."""
        return {
            "facts": json.loads(json.dumps(self.facts)),
            "start": [_sketch(leaf) for leaf in _host_leaves(self.start)],
            "toolchain": _toolchain(),
            "programs": {name: _program_digest(traced()) for name, traced in self.programs.items()},
            "first_step": self._first_step_summary(),
        }

    def _first_step_summary(self) -> list[float] | None:
        if self.first_step is None:
            return None
        after, metrics = self.first_step()
        pairs = zip(_host_leaves(self.start), _host_leaves(after), strict=True)
        moved = sum(float(np.abs(new - old).sum()) for old, new in pairs if old.dtype.kind == "f")
        losses = [float(np.sum(weighted(metric, 1).value)) for name, metric in metrics.items() if name.endswith("loss")]
        return np.nan_to_num([*losses, moved]).tolist()


def difference(stored: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """Name the first thing in which two records differ."""
    for name in ours["facts"] | stored["facts"]:
        if stored["facts"].get(name) != ours["facts"].get(name):
            return name
    for (old, size), (new, _) in zip(stored["start"], ours["start"], strict=True):
        if abs(old - new) > 1e-5 * size:  # Another processor may round an initialiser differently.
            return "starting point"
    if stored["toolchain"] == ours["toolchain"]:
        names = ours["programs"] | stored["programs"]
        return next((name for name in names if stored["programs"].get(name) != ours["programs"].get(name)), None)
    old, new = stored["first_step"], ours["first_step"]
    same = old is None or new is None or (len(old) == len(new) and np.allclose(old, new, rtol=0.01, atol=0))
    return None if same else "objective or optimiser"


def state_facts(state: PyTree) -> dict[str, Any]:
    if not isinstance(state, TrainState):
        return {"model (the state's shapes)": _shape_digest(state)}
    return {
        "model": _shape_digest((state.params, state.buffers)),
        "optimiser": _shape_digest(jax.tree.leaves(state.opt_state)),
        "seed": _digest(_host_leaves(state.key)),
    }


def data_facts(feed: Feed, epoch: int) -> dict[str, Any]:
    """Describe data by its length, its shapes and, where every pass is the same on every start, its content."""
    batches, content = feed.batches, None
    if isinstance(batches, list):
        kept = batches[:: 1 + len(batches) * bytes_in(feed.first_batch(epoch)) // _MOST_HASHED_BYTES]
        content = _digest(leaf for batch in kept for leaf in jax.tree.leaves(as_batch(batch)))
    elif isinstance(batches, Dataset):
        content = _opening_digest(batches, epoch)
        if feed.source is not None:
            stride = 1 + bytes_in(feed.source.arrays) // _MOST_HASHED_BYTES
            content += _digest(array[::stride] for array in jax.tree.leaves(feed.source.arrays))
        elif content != _opening_digest(batches, epoch):  # A stream with randomness of its own.
            content = None
    shapes = [[x.ndim, str(x.dtype), *x.shape[:1]] for x in jax.tree.leaves(feed.first_batch(epoch))]
    return {"length": str(feed.length), "shapes": shapes, "content": content}


def _opening_digest(data: Dataset, epoch: int) -> str:
    opening = itertools.islice(data.epoch(epoch), _HASHED_BATCHES)
    return _digest(leaf for batch in opening for leaf in jax.tree.leaves(as_batch(batch)))


def _digest(parts: Iterable[np.ndarray | str]) -> str:
    crc = 0
    for part in parts:
        data = part.encode() if isinstance(part, str) else np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        crc = zlib.crc32(data, crc)
    return f"{crc:08x}"


def _shape_digest(tree: PyTree) -> str:
    return _digest(f"{path} {leaf.dtype} {leaf.shape}" for path, leaf in named_leaves(tree))


def _host_leaves(tree: PyTree) -> Iterator[np.ndarray]:
    for leaf in jax.tree.leaves(tree):
        yield np.asarray(on_every_host(jax.random.key_data(leaf) if is_key(leaf) else leaf))


def _sketch(array: np.ndarray) -> tuple[float, float]:
    """Return a projection that any real change moves, and the size to measure a move against."""
    if not jax.dtypes.issubdtype(array.dtype, np.floating):
        return int(_digest([array]), 16), 0
    values = np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0)
    return float((values * np.resize(np.cos(np.arange(4093.0) ** 2), len(values))).sum()), float(
        np.sqrt((values**2).sum())
    )


@cache
def _toolchain() -> list[str]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [
        jax.__version__,
        optax.__version__,
        _digest(path.read_text("utf-8") for path in sources),
        jax.default_backend(),
    ]


def _program_digest(closed: core.ClosedJaxpr) -> str:
    return _digest(_describe(closed))


def _describe(item: Any) -> Iterator[np.ndarray | str]:
    """Spell out a traced program with the values of its constants, and without what varies between processes."""
    if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
        yield from _host_leaves(list(getattr(item, "consts", ())))
        jaxpr = item.jaxpr if isinstance(item, core.ClosedJaxpr) else item
        numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from _describe(
                [numbers.get(var, -1) if isinstance(var, core.Var) else var for var in equation.invars]
            )
            for name in sorted(equation.params):
                if name != "name" and "sharding" not in name and "mesh" not in name:
                    yield from _describe(equation.params[name])
            numbers.update({var: n for n, var in enumerate(equation.outvars, len(numbers))})
        yield from _describe([numbers.get(var, -1) if isinstance(var, core.Var) else var for var in jaxpr.outvars])
    elif isinstance(item, core.Literal):
        yield from _host_leaves(item.val)
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _describe(part)
    elif not callable(item) and not isinstance(item, set | frozenset):
        yield re.sub(r"0x[0-9a-f]+|\bat \S+:\d+", "", f"{item},")
