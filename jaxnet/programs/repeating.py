"""Working out a program's results a second time, without its costly part."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
from jax.extend import core

# `add_any` is not among them: it adds up gradients, and repeating it would keep each of its terms in memory.
_ELEMENTWISE = {
    *("abs", "add", "clamp", "div", "exp", "integer_pow", "log", "max", "min", "mul", "neg", "pow", "rsqrt", "sign"),
    *("sqrt", "square", "sub", "and", "not", "or", "eq", "ge", "gt", "le", "lt", "ne", "is_finite", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "copy", "sharding_constraint", "stop_gradient"),
}

type Results = list[jax.Array]


def with_repeat(jaxpr: core.Jaxpr, arguments: Sequence[jax.Array]) -> tuple[Results, Callable[[], Results]]:
    """Return a program's results, and a function that repeats only its elementwise equations to give them again.

    Both are for use within a traced function, from which the compiler drops whatever is not needed.
    """
    cheap = list(map(_elementwise, jaxpr.eqns))
    kept = [var for equation, again in zip(jaxpr.eqns, cheap, strict=True) if not again for var in equation.outvars]
    kept = [var for var in kept if not isinstance(var, core.DropVar)]
    whole = jaxpr.replace(outvars=[*jaxpr.outvars, *kept])
    results, count = jax.core.eval_jaxpr(whole, jaxpr.consts, *arguments), len(jaxpr.outvars)
    equations = [equation for equation, again in zip(jaxpr.eqns, cheap, strict=True) if again]
    rest = jaxpr.replace(invars=[*jaxpr.invars, *kept], eqns=equations, effects=frozenset())
    return results[:count], partial(jax.core.eval_jaxpr, rest, jaxpr.consts, *arguments, *results[count:])


def _elementwise(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "jit":
        return all(map(_elementwise, equation.params["jaxpr"].eqns))
    return equation.primitive.name in _ELEMENTWISE
