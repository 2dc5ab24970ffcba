"""Code that reads nothing that can change, so that its trace may be kept."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax

_parts: WeakKeyDictionary[Callable[..., Any], Hashable] = WeakKeyDictionary()


def is_fixed(value: Any) -> bool:
    """Tell whether a value holds only constants and the code of jaxnet and JAX."""
    if type(value) in (bool, int, float, str, bytes):
        return True
    if type(value) is partial:
        return all(map(is_fixed, jax.tree.leaves((value.func, value.args, value.keywords))))
    if type(value).__module__.startswith("jaxnet.") and is_dataclass(value):
        parts = jax.tree.leaves([part for name, part in vars(value).items() if not name.endswith("_init")])
        return all(map(is_fixed, {id(part): part for part in parts}.values()))
    module = str(getattr(value, "__module__", None))
    named = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None)  # a closure has no such name
    return module.startswith(("jax.", "jaxnet.")) and named is value


def made_of[F: Callable[..., Any]](fn: F, *parts: Any) -> F:
    """Note that a closure reads nothing but `parts`. That says nothing of a wrapper round it."""
    if all(map(is_fixed, jax.tree.leaves(parts))):
        _parts[fn] = fn.__code__, parts
    return fn


def first_like(fn: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return the first closure that was made of the same fixed parts, whose traces `jit` still has, or else None."""
    if (parts := _parts.get(fn) if hasattr(fn, "__code__") else None) is None:
        return None
    return _made_of(parts).setdefault("first", fn)


@lru_cache(maxsize=32)
def _made_of(parts: Hashable) -> dict[str, Callable[..., Any]]:
    return {}
