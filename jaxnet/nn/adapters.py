"""Low-rank adapters for dense layers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet import ops
from jaxnet.errors import positive_int
from jaxnet.nn.core import ties
from jaxnet.nn.core.checks import OTHER_MODEL, fault, leaf
from jaxnet.nn.core.container import Container, child_key
from jaxnet.nn.core.layer import Key, Layer
from jaxnet.nn.initializers import Normal, full
from jaxnet.nn.linear import Dense
from jaxnet.nn.replacing import matching, rebuilt, walk
from jaxnet.tree import PyTree, is_under, joined, named_leaves

_LEAVES = ("lora_a", "lora_b")


@dataclass(frozen=True, repr=False)
class LoRA(Layer):
    """A dense layer plus `scale * x @ lora_a @ lora_b`."""

    layer: Dense
    rank: int
    scale: float = 1.0

    kind = "lora"
    stepwise = postponable = True

    def init(self, key: Key, x: Any) -> PyTree:
        params = self.layer.init(key, x)
        return {**params, **_new_adapter(child_key(key, "lora_a"), params["kernel"], self.rank)}

    def forward(self, params: PyTree, buffers: PyTree, x: Any, *, key: Key, train: bool) -> tuple[jax.Array, PyTree]:
        own = {name: value for name, value in params.items() if name not in _LEAVES}
        y, buffers = self.layer.forward(own, buffers, x, key=key, train=train)
        a, b = leaf(params, "lora_a", (x.shape[-1], self.rank)), leaf(params, "lora_b", (self.rank, y.shape[-1]))
        narrow = ops.dense(jnp.asarray(x, a.dtype), a)
        return (y + ops.dense(narrow if self.scale == 1 else self.scale * narrow, b)).astype(y.dtype), buffers


def lora(
    model: Layer,
    params: PyTree,
    key: Key,
    rank: int = 8,
    where: str | Iterable[str] = "*",
    *,
    alpha: float | None = None,
) -> tuple[Layer, PyTree]:
    """Return the model and params with an adapter for each `Dense` layer at or under a path that `where` matches.

    Such a layer adds `x @ lora_a @ lora_b` to its output. The two new leaves lie beside its kernel, and are float32
    even if that is bfloat16. `lora_b` starts at zero, so the outputs do not change. Train with `freeze="!*/lora_*"`.
    `alpha` multiplies what is added by `alpha / rank`, as PEFT's `lora_alpha` does.

    >>> from jaxnet import nn
    >>> model, key = nn.Sequential(body=nn.Dense(16), head=nn.Dense(2)), jax.random.key(0)
    >>> model, params = lora(model, model.init(key, jnp.ones((1, 32))), key, rank=4, where="body")
    >>> jax.tree.map(jnp.shape, params["body"])
    {'bias': (16,), 'kernel': (32, 16), 'lora_a': (32, 4), 'lora_b': (4, 16)}
    """
    rank, paths = positive_int("rank", rank), matching(model, where)
    if alpha is not None and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a positive number, but got {alpha!r}.")
    scale = 1.0 if alpha is None else float(alpha) / rank
    layers = {path: layer for path, layer in walk(model) if path in paths}
    if adapted := [path for path, layer in layers.items() if isinstance(layer, LoRA)]:
        raise fault(adapted[0], "has an adapter already. Call nn.merge_lora first, or leave it out of where=.")
    # A subclass that computes otherwise might not give the same once its adapter is merged.
    chosen: dict[str, Any] = {path: layer for path, layer in layers.items() if type(layer).forward is Dense.forward}
    if not chosen:
        raise ValueError(f"where={where!r} matches no Dense layer. jn.summary(model, x) lists the layers' paths.")
    _require_whole_ties(model, chosen)
    for path in _owning(model, chosen):
        for name, value in _new_adapter(child_key(key, path), _weight(params, path, "kernel"), rank).items():
            params = ties.put(params, joined(path, name), value)
    return rebuilt(model, lambda at, layer: LoRA(chosen[at], rank, scale) if layer is chosen.get(at) else None), params


def merge_lora(model: Layer, params: PyTree) -> tuple[Layer, PyTree]:
    """Return the model as it was before `lora`, and params with each adapter added to its kernel.

    A kernel keeps its dtype. In bfloat16 that rounds small changes away, so for exact results widen the params first.
    """
    scales = {path: layer.scale for path, layer in walk(model) if isinstance(layer, LoRA)}
    for path in _owning(model, scales):
        merged = _merged(*(_weight(params, path, name) for name in ("kernel", *_LEAVES)), scales[path])
        for name, value in {"kernel": merged, **dict.fromkeys(_LEAVES)}.items():
            params = ties.put(params, joined(path, name), value)
    if left := [path for path, _ in named_leaves(params) if path.rpartition("/")[2] in _LEAVES]:
        raise fault(left[0], "is in the params but the model has no adapter there. Pass the model that nn.lora gave.")
    return rebuilt(model, lambda _, layer: layer.layer if isinstance(layer, LoRA) else None), params


def _new_adapter(key: Key, kernel: jax.Array, rank: int) -> dict[str, jax.Array]:
    *copies, inputs, outputs = kernel.shape  # `Repeat` stacks its copies in front
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(kernel.dtype, jnp.float32))
    draw = Normal(1 / math.sqrt(3 * inputs))  # PEFT's variance, so that its learning rates carry over
    return {"lora_a": draw(key, (*copies, inputs, rank), dtype), "lora_b": full((*copies, rank, outputs), 0, dtype)}


@jax.jit
def _merged(kernel: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return (kernel + scale * jnp.matmul(a, b, precision="highest")).astype(kernel.dtype)


def _weight(params: PyTree, path: str, name: str) -> jax.Array:
    if not isinstance(params, Mapping):
        raise TypeError(f"Expected params as a dict but got a {type(params).__name__}. Pass state.params.")
    if (weight := ties.at(params, joined(path, name))) is None:
        raise fault(joined(path, name), f"is missing from the params. {OTHER_MODEL}")
    return weight


def _all_ties(model: Layer) -> list[tuple[str, str]]:
    containers = [(path, layer) for path, layer in walk(model) if isinstance(layer, Container)]
    return [(joined(path, user), joined(path, owner)) for path, layer in containers for user, owner in layer.tied]


def _owning(model: Layer, paths: Iterable[str]) -> list[str]:
    """Leave out the layers that borrow their params, and so their adapters too."""
    users = [user for user, _ in _all_ties(model)]
    return [path for path in paths if not any(is_under(path, user) for user in users)]


def _require_whole_ties(model: Layer, chosen: Iterable[str]) -> None:
    """Refuse an adapter that only some users of a kernel would see, since all would see it once merged."""
    kernels = [joined(path, "kernel") for path in chosen]
    for pair in _all_ties(model):
        user, owner = ({path.removeprefix(side) for path in kernels if is_under(path, side)} for side in pair)
        if user != owner or "" in user:
            raise ValueError(
                f"{pair[0]} is tied to {pair[1]}, so an adapter for one could not be merged without changing the "
                "other. Leave both out with where=['*', '!...'], or if they are whole Dense layers, adapt both."
            )
