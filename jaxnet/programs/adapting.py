"""Fitting a traced program to its target, by asking that platform about each of its equations."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxnet.batches import bytes_in
from jaxnet.devices.target import target
from jaxnet.ops.dispatch import offered

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint", "scan", "while", "cond"}


def options_for(jaxpr: core.Jaxpr, devices: int | None = None) -> dict[str, Any]:
    """Return the options to compile a program with. Unless told otherwise, it may span all devices."""
    shapes = (var.aval for equation in _equations(jaxpr) for var in equation.outvars)
    largest = max((bytes_in(x) for x in shapes if isinstance(x, jax.core.ShapedArray)), default=0)
    return offered("compiler_options")(largest, devices or jax.device_count()) or {}


def bytes_computed(jaxpr: core.Jaxpr) -> int:
    """Add up the values that a program computes. The compiler never stores many of them."""
    shapes = (
        var.aval for equation in _equations(jaxpr) if equation.primitive.name not in _CALLS for var in equation.outvars
    )
    return sum(bytes_in(x) for x in shapes if isinstance(x, jax.core.ShapedArray))


def suits_a_loop(jaxpr: core.Jaxpr) -> bool:
    """Tell whether a program runs about as fast inside a compiled loop as outside one."""
    slow = offered("slow_in_a_loop")
    return not any(slow(equation.primitive.name, equation.params) for equation in _equations(jaxpr))


def rewritten(item: Any, rule: Callable[[core.JaxprEqn], core.JaxprEqn]) -> Any:
    """Return a jaxpr, or a tuple of them, with `rule` applied to each equation, innermost first."""

    def rewrite(equation: core.JaxprEqn) -> core.JaxprEqn:
        params = equation.params
        if equation.primitive.name in _CALLS and not params.get("branches_platforms"):  # those are jaxnet's forms
            equation = equation.replace(params={key: rewritten(value, rule) for key, value in params.items()})
        return rule(equation)

    if isinstance(item, core.Jaxpr):
        return item.replace(eqns=list(map(rewrite, item.eqns)))
    return tuple(rewritten(part, rule) for part in item) if type(item) is tuple else item


def replaced(equation: core.JaxprEqn, jitted: Callable[..., Any]) -> core.JaxprEqn:
    """Return a call of a jitted function, with the operands and results of `equation`."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # whatever the user holds to
        (call,) = jax.make_jaxpr(jitted)(*(var.aval for var in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def substituted(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Return a program with the target's forms wherever they apply."""
    return rewritten(jaxpr, _substitute)


def _substitute(equation: core.JaxprEqn) -> core.JaxprEqn:
    arrays: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not all(isinstance(x, jax.core.ShapedArray) and x.dtype == np.float32 and x.size for x in arrays):
        return equation
    form = offered("substitute")(equation.primitive.name, [x.shape for x in arrays], equation.params)
    if form is None or any(x.sharding.mesh.explicit_axes for x in arrays):
        return equation
    return replaced(equation, form)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        inner = list(core.jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [inner[next(i for i, names in enumerate(platforms) if not names or target().platform in names)]]
        for branch in inner:
            yield from _equations(branch)
