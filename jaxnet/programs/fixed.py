"""Code that reads nothing but its own settings, so that its trace may be kept while those stay the same."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

_parts: WeakKeyDictionary[Callable[..., Any], tuple[Any, ...]] = WeakKeyDictionary()


class _NotFixed(Exception):
    pass


def is_fixed(value: Any) -> bool:
    """Tell whether a value holds only plain settings and the code of jaxnet and JAX."""
    return _settings_of(value) is not None


def made_of[F: Callable[..., Any]](fn: F, *parts: Any) -> F:
    """Note that a closure reads nothing but `parts`. That says nothing of a wrapper round it."""
    _parts[fn] = parts
    return fn


def meaning_of(fn: Callable[..., Any]) -> Hashable | None:
    """Return a value that is equal only for closures that compute the same now, or None if their parts do not tell."""
    settings = _settings_of(_parts[fn]) if hasattr(fn, "__code__") and fn in _parts else None
    return settings and (fn.__code__, settings)


def _settings_of(whole: Any) -> Hashable | None:
    seen: dict[int, Any] = {}  # A deep model repeats its blocks.

    def copied(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return type(value), value
        if id(value) not in seen:
            seen[id(value)] = type(value), within(value)
        return seen[id(value)]

    # Not by JAX's pytrees, whose nodes may hide a user's code.
    def within(value: Any) -> Hashable:
        kind, ours = type(value), type(value).__module__.startswith("jaxnet.")
        if kind in (tuple, list, frozenset) or (ours and isinstance(value, tuple)):
            return tuple(map(copied, value))
        if kind is dict:
            return tuple((copied(name), copied(part)) for name, part in value.items())
        if kind is partial:
            return copied(value.func), copied(value.args), copied(value.keywords)
        if ours and is_dataclass(value):
            return tuple((name, copied(part)) for name, part in vars(value).items() if not name.endswith("_init"))
        module = str(getattr(value, "__module__", None))
        named = getattr(sys.modules.get(module), getattr(value, "__name__", ""), None)  # a closure has no such name
        if module.startswith(("jax.", "jaxnet.")) and named is value:
            return value
        raise _NotFixed

    try:
        return copied(whole)
    except _NotFixed:
        return None
