"""Leaving a large vocabulary's logits for `supervised` to make, a few steps at a time."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxnet.nn.core.checks import within
from jaxnet.nn.core.container import Wrapper, run_layer, unwrap
from jaxnet.nn.core.layer import Key, declares
from jaxnet.nn.core.masks import bare, map_padded, with_zeros, without_context
from jaxnet.nn.fusing import Children
from jaxnet.targets import Postponed
from jaxnet.tree import PyTree, joined

_LEAST_VOCABULARY = 1024  # Below this, the logits are no larger than a model's other activations.
_LEAST_LOGITS = 2**22


@dataclass(frozen=True, repr=False)
class _Postponing(Wrapper):
    path: str
    vocabulary: int

    def _forward(self, params: PyTree, buffers: PyTree, x: Any, key: Key, train: bool) -> tuple[Any, PyTree]:
        def finish(x: PyTree) -> PyTree:
            with within(self.path), jax.named_scope(self.path):
                return map_padded(with_zeros, run_layer(self.layer, params, buffers, x, key, train)[0])

        if isinstance(x, Postponed):
            return Postponed(x.features, lambda features: finish(x.finish(features)), x.vocabulary), buffers
        match getattr(bare(x), "shape", None):
            case (int(batch), int(steps), _) if batch * steps * self.vocabulary >= _LEAST_LOGITS:
                return Postponed(without_context(x), finish, self.vocabulary), buffers
        return run_layer(self.layer, params, buffers, x, key, train)


def postponing(children: Children, path: str) -> Children:
    """Return children that compute the same, but give `Postponed` if they end in the logits of a large vocabulary."""
    for place, (_, layer) in reversed(list(enumerate(children))):
        if not declares(inner := unwrap(layer), "postponable"):
            break
        inner = getattr(inner, "layer", inner)  # under an adapter
        if (vocabulary := getattr(inner, "vocabulary", None) or getattr(inner, "features", None)) is not None:
            if vocabulary < _LEAST_VOCABULARY:
                break
            end = ((name, _Postponing(layer, joined(path, name), vocabulary)) for name, layer in children[place:])
            return (*children[:place], *end)
    return children
