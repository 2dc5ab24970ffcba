"""What a traced function does along an axis whose length is a symbol, such as the time of a sequence."""

import math
from typing import Any

import jax
from jax.extend import core

# These mix places on an axis only by removing it, repeating it or changing its length, which their shapes show.
_SHOWN_BY_SHAPES = frozenset(
    """abs acos acosh add and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type broadcast_in_dim cbrt ceil
    clamp complex concatenate conj convert_element_type copy cos cosh digamma div dot_general dynamic_slice eq erf
    erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name
    ne neg nextafter not or pow random_bits real reduce_and reduce_max reduce_min reduce_or reduce_precision
    reduce_prod reduce_sum rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh tile top_k
    transpose unstack xor""".split()  # noqa: SIM905
)
_CALLS = frozenset({"jit", "closed_call", "cond", "custom_jvp_call", "custom_vjp_call", "remat2"})
_ALONG = {"iota": "dimension", "sort": "dimension", "cumsum": "axis", "cumprod": "axis", "rev": "dimensions"}


def treats_places_alone(jaxpr: core.Jaxpr) -> bool:
    """Tell whether each place on a symbolic axis is shown to depend on no other, nor on its number or their count.

    >>> steps = jax.ShapeDtypeStruct(jax.export.symbolic_shape("time, 3"), "float32")
    >>> [treats_places_alone(jax.make_jaxpr(lambda x: x.cumsum(axis))(steps).jaxpr) for axis in (0, 1)]
    [False, True]
    """
    return all(map(_is_local, jaxpr.eqns))


def sums_over_axis(jaxpr: core.Jaxpr, prime: int) -> bool:
    """Tell whether some reduction or product takes away the axis whose length is `prime`."""

    def have_axis(variables: Any) -> bool:
        return any(size and size % prime == 0 for var in variables for size in getattr(var.aval, "shape", ()))

    def sums(eqn: Any) -> bool:
        if eqn.primitive.name.startswith(("reduce", "dot_general")):
            return have_axis(eqn.invars) and not have_axis(eqn.outvars)
        return any(sums_over_axis(inner, prime) for inner in core.jaxprs_in_params(eqn.params))

    return any(map(sums, jaxpr.eqns))


def _is_local(eqn: Any) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if name == "dim_as_value" or not all(map(treats_places_alone, core.jaxprs_in_params(params))):
        return False
    found = [symbols for var in (*eqn.invars, *eqn.outvars) if (symbols := _symbols(var))]
    if not found or name in _CALLS:
        return True
    if any(symbols != found[0][:1] for symbols in found) or not all(map(_symbols, eqn.outvars)):
        return False
    result = eqn.outvars[0].aval.shape
    axis = result.index(found[0][0])
    if name in _ALONG:
        return axis not in jax.tree.leaves(params[_ALONG[name]])
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name in ("reshape", "gather") and _symbols(eqn.invars[0]):
        source = eqn.invars[0].aval.shape
        origin = source.index(result[axis])
        if name == "reshape":
            return params["dimensions"] is None and math.prod(source[:origin]) == math.prod(result[:axis])
        batched = origin in params["dimension_numbers"].operand_batching_dims
        return batched or params["slice_sizes"][origin] == result[axis]
    return name in _SHOWN_BY_SHAPES or name == "gather"


def _symbols(var: Any) -> list[Any]:
    return [size for size in getattr(var.aval, "shape", ()) if jax.export.is_symbolic_dim(size)]
