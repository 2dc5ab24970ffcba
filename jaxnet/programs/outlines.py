"""Telling whether two traced programs are the same, within one process."""

import hashlib
from collections.abc import Hashable, Iterator
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jax.extend import core

from jaxnet.devices.hosts import on_host

_forms: WeakKeyDictionary[core.Jaxpr, tuple[Hashable, list[Any]]] = WeakKeyDictionary()


def outline(jaxpr: core.Jaxpr) -> Hashable:
    """Describe a traced program in nested tuples, which are equal only for programs that compute the same.

    Constants count by the values that they have now. Functions, such as callbacks, count by identity.
    """
    form, constants = _form(jaxpr)
    return tuple(map(value_of, constants)), form


def _form(jaxpr: core.Jaxpr) -> tuple[Hashable, list[Any]]:
    """Return the part of an outline that never changes, and the arrays within, which their owner may overwrite."""
    if jaxpr in _forms:  # A jitted helper has the same jaxpr from call to call.
        return _forms[jaxpr]
    constants, inputs = list(jaxpr.consts), [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}

    def operands(atoms: list[Any]) -> tuple[Hashable, ...]:
        return tuple(value_of(atom.val) if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms)

    def setting(item: Any) -> Hashable:
        if isinstance(item, core.Jaxpr):
            form, inner = _form(item)
            constants.extend(inner)
            return form
        if isinstance(item, tuple | list):
            return tuple(map(setting, item))
        return repr(item) if isinstance(item, int | float | complex) else item  # 1 == 1.0 == True, and 0.0 == -0.0

    parts: list[Hashable] = [tuple(var.aval for var in inputs)]
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):  # Their rules have been used by now.
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, setting(params[name])) for name in sorted(params))
        parts.append((equation.primitive, equation.primitive.name, operands(equation.invars), settings, equation.ctx))
        numbers.update({var: number for number, var in enumerate(equation.outvars, len(numbers))})
    result = _forms[jaxpr] = (*parts, operands(jaxpr.outvars)), constants
    return result


def value_of(constant: Any) -> str:
    array = on_host(constant)
    dtype = getattr(constant, "dtype", array.dtype)
    return f"{dtype}{array.shape}{hashlib.sha256(array.ravel().view('u1').data).hexdigest()}"


def spelled_out(item: Any) -> Iterator[str]:
    """Spell an outline out, without names, places and functions, which vary between processes."""
    match item:
        case (str(name), _) if name == "name" or "sharding" in name or "mesh" in name:
            pass
        case tuple():
            for part in item:
                yield from spelled_out(part)
        case str() | int() | np.number() | np.dtype() | Enum():
            yield f"{item},"
