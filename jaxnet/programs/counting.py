"""Counting a program's operations. XLA's own count takes a loop's body once, and knows no names."""

import math
import re
from collections import Counter
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from jaxnet.tree import joined


def operations_by_scope(jaxpr: core.Jaxpr) -> Counter[str]:
    """Count the multiplications and additions of products and convolutions, under the path of each `named_scope`.

    Of a `cond` only the costliest branch counts, and of a `while_loop` one pass.
    """
    needed, _ = partial_eval.dce_jaxpr(jaxpr.replace(consts=None), [True] * len(jaxpr.outvars), instantiate=True)
    return _counted(needed, "")


def _counted(jaxpr: core.Jaxpr, outer: str) -> Counter[str]:
    counts = Counter({outer: 0})
    for equation in jaxpr.eqns:
        path = outer
        for name in re.sub(r"\w+\(|\)", "", str(equation.source_info.name_stack)).split("/"):
            if name and name != "rematted_computation" and "->" not in name:  # JAX's own scopes, and an einsum's
                counts[path := joined(path, name)] += 0
        counts[path] += _operations(equation)
        within = [_counted(inner, path) for inner in core.jaxprs_in_params(equation.params)]
        times = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in [max(within, key=Counter.total)] if equation.primitive.name == "cond" else within:
            counts.update({place: count * times for place, count in inner.items()})
    return counts


def _operations(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        # The gradient of a strided convolution spreads its input out with zeros, which cost nothing.
        terms = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]] / math.prod(params["lhs_dilation"])
    else:
        return 0
    return round(2 * terms * equation.outvars[0].aval.size)
