"""Naming what a traced program computes, in a way that holds from one process and machine to the next."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxnet.programs.adapting import rewritten
from jaxnet.programs.outlines import value_of

type Describe = Callable[[Any], str]

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_PASSING_ON = {"copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint", "stop_gradient"}
_COMMUTING = {"add", "add_any", "and", "eq", "max", "min", "mul", "ne", "or"}
# A scan's `ft_in` and `ft_out` list what it no longer needs too. Its shapes tell the rest.
_NO_ARITHMETIC = {"ft_in", "ft_out", "mesh", "name", "out_sharding", "sharding", "unroll", "weak_type"}


def digest_of(jaxpr: core.Jaxpr, wanted: Sequence[bool], describe: Describe) -> str:
    """Digest the formula of the `wanted` outputs, with its constants. `describe` names callbacks.

    What those outputs do not need leaves no mark. Nor do names, placement, the order of lines or calls of helpers.
    """
    needed, _ = partial_eval.dce_jaxpr(jaxpr.replace(consts=None), list(wanted), instantiate=True)
    return _hashed(_formulas(needed, [*map(value_of, jaxpr.consts), *_unknowns(jaxpr)], describe))


def rounded(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Round literals to their dtypes. One that was a Python float keeps digits which the program never sees."""

    def atom(given: Any) -> Any:
        is_float = isinstance(given, core.Literal) and isinstance(given.val, float)
        return core.Literal(np.asarray(given.val, given.aval.dtype), given.aval) if is_float else given

    return rewritten(jaxpr, lambda equation: equation.replace(invars=list(map(atom, equation.invars))))


def _unknowns(jaxpr: core.Jaxpr) -> list[str]:
    return [f"input {number} {_shape(var.aval)}" for number, var in enumerate(jaxpr.invars)]


def _formulas(jaxpr: core.Jaxpr, inputs: list[str], describe: Describe) -> list[str]:
    """Return a digest for each output, given one for each input."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(value_of, jaxpr.consts), *inputs], strict=True))

    def operands(atoms: list[Any]) -> list[str]:
        return [value_of(atom.val) if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for equation in (equation for equation in jaxpr.eqns if equation.outvars):
        name, params, given = equation.primitive.name, equation.params, operands(equation.invars)
        before, after = ([_shape(var.aval) for var in side] for side in (equation.invars, equation.outvars))
        if name in _CALLS:
            results = _formulas(params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], given, describe)
        elif name in _PASSING_ON or (name == "convert_element_type" and before == after):
            results = given
        else:
            kept = sorted(params.keys() - _NO_ARITHMETIC)
            settings = [f"{key}={_setting(params[key], describe)}" for key in kept if params[key] is not None]
            formula = _hashed([name, *settings, *(sorted(given) if name in _COMMUTING else given), *after])
            results = [f"{formula} {number}" for number in range(len(after))]
        known.update(zip(equation.outvars, results, strict=True))
    return operands(jaxpr.outvars)


def _setting(item: Any, describe: Describe) -> str:
    if isinstance(item, core.Jaxpr):
        return _hashed(_formulas(item, _unknowns(item), describe))
    if isinstance(item, tuple | list):
        return f"({', '.join(_setting(part, describe) for part in item)})"
    if isinstance(item, frozenset):
        return _setting(sorted(item, key=str), describe)
    if isinstance(item, jax.core.ShapedArray):
        return _shape(item)
    if callable(item) or " at 0x" in str(item):
        return describe(getattr(item, "callback_func", item))  # JAX wraps a callback
    return str(item)


def _shape(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


def _hashed(parts: Sequence[str]) -> str:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=12).hexdigest()
