"""Tracing afresh on each call, while compiling each distinct program only once."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread
from typing import Any

import jax
from jax.extend import core

from jaxnet.training.batches import shapes_of
from jaxnet.tree import PyTree

_MOST_EXECUTABLES = 32
_executables: OrderedDict[tuple[Any, ...], Future[jax.stages.Compiled]] = OrderedDict()


@dataclass(frozen=True)
class Trace:
    """A traced function. The arrays that it closed over are arguments now, so that no program holds stale ones."""

    closed: core.ClosedJaxpr
    outputs: PyTree

    def __call__(self, constants: list[jax.Array], *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(self.closed.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Trace:
    # The lambda is new each time, which keeps JAX from answering with an earlier trace of `fn`.
    return Trace(*jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*shapes_of(args)))


def compile_once(lowered: jax.stages.Lowered, devices: tuple[jax.Device, ...]) -> Future[jax.stages.Compiled]:
    """Start compiling on a thread, which leaves Ctrl-C working, unless an equal program is at hand."""
    text = lowered.as_text()
    if "jax.const" in text or "callback" in text:  # Equal texts may then stand for different programs.
        return _start(lowered)
    key = hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree, devices
    known = _executables.pop(key, None)
    _executables[key] = _start(lowered) if known is None or (known.done() and known.exception()) else known
    if len(_executables) > _MOST_EXECUTABLES:
        _executables.popitem(last=False)
    return _executables[key]


def _start(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    future: Future[jax.stages.Compiled] = Future()
    x64 = jax.enable_x64.value

    def work() -> None:
        try:
            with jax.enable_x64(x64):
                future.set_result(lowered.compile())
        except Exception as error:
            future.set_exception(error)

    Thread(target=work, name="jaxnet-compile").start()
    return future


def slow_in_a_loop(closed: core.ClosedJaxpr) -> bool:
    """Tell whether a CPU would run this far slower inside a compiled loop than outside one.

    XLA reorders a convolution's axes for its fast kernel only outside loops. The gradient of a plain
    `lax.conv_general_dilated` needs that; jaxnet's own convolutions come in the right order.
    """
    return jax.default_backend() == "cpu" and any(
        equation.primitive.name == "conv_general_dilated" and not _channels_last(equation.params["dimension_numbers"])
        for equation in _cpu_equations(closed.jaxpr)
    )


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
