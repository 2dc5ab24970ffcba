"""How an operation gets a second form for the CPU, with a backward pass of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[Array]
Forward = Callable[..., tuple[Any, Any]]
Backward = Callable[[Any, Any], tuple[Any, ...]]


def on_cpu(fast: Callable[..., Any], plain: Callable[..., Any], *arrays: Any) -> Any:
    """Return `plain(*arrays)`, computed by `fast` in programs that are lowered for a CPU."""
    mesh = jax.sharding.get_abstract_mesh()
    placed_by_hand = mesh.manual_axes or mesh.explicit_axes  # the CPU forms' reshapes carry no such annotations
    if placed_by_hand or any(0 in array.shape for array in jax.tree.leaves(arrays)):
        return plain(*arrays)
    return lax.platform_dependent(*arrays, cpu=fast, default=plain)


def with_backward(forward: Forward, backward: Backward) -> Callable[..., Any]:
    """Like `jax.custom_vjp`, but the result still works under `jvp`.

    `forward(*arrays)` returns `(output, saved)`, and `backward(saved, cotangent)` one cotangent per array of
    floats; any integer or boolean arrays come last. Only reverse mode runs `backward`: forward mode differentiates
    `forward` itself. Neither may close over a tracer.
    """

    def output(*arrays: Array) -> Any:
        return forward(*arrays)[0]

    def rule(arrays: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
        result, saved = forward(*arrays)
        results, result_tree = jax.tree.flatten(result)
        kept, saved_tree = jax.tree.flatten(saved)
        tangents = tuple(tangent for tangent in tangents if tangent.dtype != jax.dtypes.float0)
        floats, count = len(tangents), len(arrays)

        def push(tangents: Arrays, fixed: Arrays) -> Arrays:
            moving, others = fixed[:floats], fixed[floats:count]
            return jax.tree.leaves(jax.jvp(lambda *moving: output(*moving, *others), moving, tangents)[1])

        def pull(cotangents: Arrays, fixed: Arrays) -> Arrays:
            return backward(saved_tree.unflatten(fixed[count:]), result_tree.unflatten(cotangents))

        mapped = _Map(push, pull, _types(tangents), _types(results))
        return result, result_tree.unflatten(_linear.bind(*tangents, *arrays, *kept, map=mapped))

    function = jax.custom_jvp(output)
    function.defjvp(rule)
    return function


def differentiated_as(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fast`, with the derivatives of `plain`, which must give the same result."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda arrays, tangents: jax.jvp(plain, arrays, tangents))
    return function


def linear(function: Callable[[Array], Array], transpose: Callable[[Array], Array], x: Array, shape: tuple) -> Array:
    """Return the linear `function(x)`, of this shape. Derivatives of every order run only it and its `transpose`."""
    output = jax.typeof(x).update(shape=shape, weak_type=False, sharding=None)
    mapped = _Map(lambda xs, _: [function(*xs)], lambda ys, _: [transpose(*ys)], _types([x]), (output,))
    return _linear.bind(x, map=mapped)[0]


@dataclass(frozen=True)
class _Map:
    """A linear map `push(arrays, fixed)` and its transpose `pull(arrays, fixed)`."""

    push: Callable[[Arrays, Arrays], Arrays]
    pull: Callable[[Arrays, Arrays], Arrays]
    inputs: tuple
    outputs: tuple

    def split(self, operands: Sequence[Any]) -> tuple[tuple, tuple]:
        return tuple(operands[: len(self.inputs)]), tuple(operands[len(self.inputs) :])


def _types(arrays: Arrays) -> tuple:
    return tuple(map(jax.typeof, arrays))


def _run(*operands: Array, map: _Map) -> list[Array]:
    return list(map.push(*map.split(operands)))


def _transpose(cotangents: list[Any], *operands: Any, map: _Map) -> list[Array | None]:
    inputs, fixed = map.split(operands)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    if fixed:
        pulled = map.pull(cotangents, fixed)
    else:
        pulled = _linear.bind(*cotangents, map=_Map(map.pull, map.push, map.outputs, map.inputs))
    wanted = [y if ad.is_undefined_primal(x) else None for x, y in zip(inputs, pulled, strict=True)]
    return wanted + [None] * len(fixed)


def _jvp(operands: Arrays, tangents: Arrays, map: _Map) -> tuple[list[Array], list[Array]]:
    tangents = tuple(ad.instantiate_zeros(tangent) for tangent in tangents)
    if map.split(operands)[1]:
        return jax.jvp(partial(_run, map=map), tuple(operands), tangents)
    return _linear.bind(*operands, map=map), _linear.bind(*tangents, map=map)


def _batch(operands: Arrays, axes: Sequence[int | None], map: _Map) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    pairs = list(zip(operands, axes, strict=True))
    operands = [
        x if axis is None and i >= len(map.inputs) else batching.bdim_at_front(x, axis, size)
        for i, (x, axis) in enumerate(pairs)
    ]
    in_axes = 0, tuple(None if axis is None else 0 for axis in map.split(axes)[1])
    types = (tuple(t.update(shape=(size, *t.shape), sharding=None) for t in side) for side in (map.inputs, map.outputs))
    mapped = _Map(jax.vmap(map.push, in_axes), jax.vmap(map.pull, in_axes), *types)
    return _linear.bind(*operands, map=mapped), [0] * len(map.outputs)


_linear = Primitive("jaxnet_linear")
_linear.multiple_results = True
_linear.def_impl(_run)
_linear.def_abstract_eval(lambda *_, map: map.outputs)
mlir.register_lowering(_linear, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _jvp
batching.primitive_batchers[_linear] = _batch


def stored(x: Array) -> Array:
    """Return `x`, computed once into memory instead of again inside every loop that reads it.

    XLA fuses loops without regard for repeated work or for vector code, and on JAX 0.10 it drops
    `optimization_barrier` first. It cannot fuse through a scatter, and one that adds nothing, in place, is free.
    """
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim + 1)), (), (0,))
    # Two updates, as one would become a fusible slice; unequal, as XLA would spend a loop on filling them.
    places, nothing = np.int32([[1], [0]]), np.array([0.0, -0.0], x.dtype).reshape(2, *(1,) * x.ndim)
    return lax.scatter_add(x, places, nothing, numbers, mode="drop")


def widened(x: Array) -> Array:
    """Return `x` in float32, unless it is wider already."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum that sums and answers in float32 or wider. CPUs' bfloat16 kernels run only in this form."""
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def runs_of(count: int, most: int) -> int:
    """Return the longest length up to `most` that divides `count`; all of `count` if none is near, or it is symbolic."""
    lengths = range(most, most // 4, -1) if isinstance(count, int) else ()
    return next((length for length in lengths if count % length == 0), count)
