"""The outputs of a model's inner layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxnet.nn.core.container import Wrapper, run_layer
from jaxnet.nn.core.layer import Key, Layer, from_foreign, run_forward
from jaxnet.nn.core.masks import cleared, map_padded
from jaxnet.nn.replacing import rebuilt, walk
from jaxnet.tree import PyTree, nodes_of, outermost


class _Seen(NamedTuple):
    """A layer's buffers, with its outputs so far. As buffers, they find their way out of loops and of `Remat`."""

    buffers: PyTree
    outputs: dict[str, tuple[Any, ...]]


@dataclass(frozen=True, repr=False)
class _Watched(Wrapper):
    path: str

    def _forward(self, params: PyTree, buffers: PyTree, x: PyTree, key: Key, train: bool) -> tuple[PyTree, PyTree]:
        buffers, earlier = buffers if isinstance(buffers, _Seen) else (buffers, {self.path: ()})
        y, buffers = run_layer(self.layer, params, buffers, x, key, train)
        return y, _Seen(buffers, {self.path: (*earlier[self.path], map_padded(cleared, y))})


def activations(
    model: Layer, params: PyTree, x: PyTree, where: str | Iterable[str] = "*", *, buffers: PyTree = None
) -> dict[str, Any]:
    """Return `{path: output}` in inference mode, for the outermost layers that match each pattern in `where`.

    So `"block_*"` gives the blocks, and `"block_0/*"` the first one's children. A layer that runs several times gives
    a list, and one within a `Repeat` gains a first axis. Padded steps are zeros.

    >>> from jaxnet import nn
    >>> model, x = nn.Sequential(nn.Dense(8), jax.nn.relu, head=nn.Dense(2)), jax.numpy.ones((5, 3))
    >>> jax.tree.map(jax.numpy.shape, activations(model, model.init(jax.random.key(0), x), x, ["relu_0", "head"]))
    {'head': (5, 2), 'relu_0': (5, 8)}
    """
    paths = outermost([path for path, _ in walk(model) if path], where)
    unwatched = set(paths)

    def watched(path: str, layer: Layer) -> Layer | None:
        if path not in unwatched:
            return None
        unwatched.remove(path)
        return _Watched(rebuilt(layer, watched, path), path)

    x, buffers = jax.tree.map(from_foreign, x), {} if buffers is None else buffers
    buffers = run_forward(rebuilt(model, watched), params, buffers, x, jax.random.key(0), False)[1]
    found = {path: outputs for _, seen in nodes_of(buffers, _Seen) for path, outputs in seen.outputs.items()}
    if missing := [path for path in paths if path not in found]:
        raise ValueError(
            f"{missing[0]} gave no output. It did not run, or a layer round it does not hand on its buffers, as one "
            "that runs each padded example alone. Leave it out of `where`, or give examples without padding."
        )
    return {path: found[path][0] if len(found[path]) == 1 else list(found[path]) for path in paths}
