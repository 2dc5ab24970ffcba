"""Reading traced programs: whether two are the same, and how one is best compiled."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend import core

from jaxnet.training.hosts import on_host

_outlines: WeakKeyDictionary[core.Jaxpr, tuple[Hashable, ...]] = WeakKeyDictionary()


def outline(item: Any) -> Hashable:
    """Describe a traced program in nested tuples, which are equal only for programs that compute the same.

    Constants count by value. Functions, such as callbacks, count by identity.
    """
    if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
        return tuple(map(_value, getattr(item, "consts", ()))), outline_without_constants(item)
    if isinstance(item, tuple | list):
        return tuple(map(outline, item))
    return repr(item) if isinstance(item, int | float | complex) else item  # 1 == 1.0 == True, and 0.0 == -0.0


def outline_without_constants(program: core.ClosedJaxpr | core.Jaxpr) -> tuple[Hashable, ...]:
    """`outline`, for a program that is given its own constants as arguments."""
    jaxpr = program.jaxpr if isinstance(program, core.ClosedJaxpr) else program
    if jaxpr in _outlines:  # A jitted helper has the same jaxpr from call to call.
        return _outlines[jaxpr]
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def operands(atoms: list[Any]) -> tuple[Hashable, ...]:
        return tuple(_value(atom.val) if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms)

    parts: list[Hashable] = [tuple(var.aval for var in inputs)]
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):  # Their rules have been used by now.
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, outline(params[name])) for name in sorted(params))
        parts.append((equation.primitive.name, operands(equation.invars), settings, equation.ctx))
        numbers.update({var: number for number, var in enumerate(equation.outvars, len(numbers))})
    result = _outlines[jaxpr] = (*parts, operands(jaxpr.outvars))
    return result


def _value(constant: Any) -> str:
    array = on_host(constant)
    dtype = getattr(constant, "dtype", array.dtype)
    return f"{dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def slow_in_a_loop(closed: core.ClosedJaxpr) -> bool:
    """Tell whether a CPU would run this far slower inside a compiled loop than outside one.

    XLA reorders a convolution's axes for its fast kernel only outside loops. The gradient of a plain
    `lax.conv_general_dilated` needs that; jaxnet's own convolutions come in the right order.
    """
    return jax.default_backend() == "cpu" and any(
        equation.primitive.name == "conv_general_dilated" and not _channels_last(equation.params["dimension_numbers"])
        for equation in _cpu_equations(closed.jaxpr)
    )


def largest_array(closed: core.ClosedJaxpr) -> int:
    """Return the bytes of the largest array that a CPU computes for this."""
    shapes = (var.aval for equation in _cpu_equations(closed.jaxpr) for var in equation.outvars)
    return max((x.size * x.dtype.itemsize for x in shapes if isinstance(x, jax.core.ShapedArray)), default=0)


def _channels_last(numbers: jax.lax.ConvDimensionNumbers) -> bool:
    last = len(numbers.lhs_spec) - 1
    images, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    return tuple(map(tuple, numbers)) == (images, kernel, images)


def _cpu_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        inner = list(core.jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [
                next(branch for branch, names in zip(inner, platforms, strict=True) if not names or "cpu" in names)
            ]
        for branch in inner:
            yield from _cpu_equations(branch)
