"""Describing arrays, and Python functions with all that they read, so that another process can recognise them."""

import copyreg
import dis
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet.checkpoints.pieces import pieces
from jaxnet.devices.hosts import on_host
from jaxnet.pipeline.sources import AsInt32

_MOST_BYTES = 4 << 30
_MOST_OBJECTS = 200_000
_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), np.generic, np.dtype, Enum)
_LOOKS_OUTSIDE = re.compile(
    r"open|load(txt)?|(im)?read(_\w+)?|from_?file|genfromtxt|memmap|environ|getenv|argv|globals"
)
"""The usual names by which code reads what is not in it, such as a file."""


class Fingerprint(NamedTuple):
    """Digests of a value. Names of variables and of the user's functions, comments and places do not count.

    Attributes:
        code: Of the instructions of the functions within.
        values: Of the numbers, texts and arrays.
        state: Of what may change while a run goes on, such as a list, a random generator or any other object.
        whole: Whether everything could be read.
    """

    code: str
    values: str
    state: str
    whole: bool


def digest(parts: Iterable[np.ndarray | AsInt32 | str]) -> str:
    crc = 0
    for part in parts:
        for piece in [part.encode(errors="backslashreplace")] if isinstance(part, str) else _pieces_of(part):
            crc = zlib.crc32(piece, crc)
    return f"{crc:08x}"


def _pieces_of(array: Any) -> Iterable[Any]:
    return array.pieces() if isinstance(array, AsInt32) else pieces(np.asarray(array))


def fingerprint(value: Any) -> Fingerprint:
    reader = _Reader()
    reader.read(value, reader.code, reader.values)
    code, values, state = (digest(["\0".join(part)]) for part in (reader.code, reader.values, reader.state))
    return Fingerprint(code, values, state, reader.whole)


class _Reader:
    def __init__(self) -> None:
        self.code, self.values, self.state = list[str](), list[str](), list[str]()
        self.whole = True
        self._seen: dict[int, tuple[int, Any]] = {}  # It holds each object, so that no id is used twice.

    def read(self, item: Any, code: list[str], values: list[str]) -> None:
        if isinstance(item, _PLAIN):
            values.append(repr(item))
        elif isinstance(item, tuple | frozenset):
            self._read_all(sorted(item, key=repr) if isinstance(item, frozenset) else item, code, values)
        elif id(item) in self._seen and not isinstance(item, np.ndarray):
            code.append(f"as number {self._seen[id(item)][0]}")
        elif len(self._seen) > _MOST_OBJECTS:
            self.whole = False
        else:
            self._seen[id(item)] = len(self._seen), item
            try:
                self._read_object(item, code, values)
            except Exception:  # An open file, a lock or a running generator does not say what it holds.
                self.whole = False

    def _read_all(self, items: Any, code: list[str], values: list[str]) -> None:
        if all(issubclass(kind, (*_PLAIN, PurePath)) for kind in set(map(type, items))):
            values.append(repr(list(items)))
            return
        values.append(f"{len(items)} items")
        for item in items:
            self.read(item, code, values)

    def _read_object(self, item: Any, code: list[str], values: list[str]) -> None:
        if isinstance(item, np.ndarray | jax.Array):
            self._read_array(on_host(item), code, values)
        elif isinstance(item, AsInt32):
            values += [f"{item.dtype}({item.size},)", digest([item])]
        elif isinstance(item, FunctionType):
            self._read_function(item, code, values)
        elif isinstance(item, partial):
            self.read((item.func, item.args, *sorted(item.keywords.items())), code, values)
        elif isinstance(item, MethodType):
            self.read((item.__func__, item.__self__), code, values)
        elif isinstance(item, ModuleType):
            code.append(item.__name__)
            self.whole &= _is_library(item.__name__)
        elif isinstance(item, type):
            code.append(item.__name__ if _is_library(item.__module__) else "class")
            own = [pair for base in item.__mro__ if not _is_library(base.__module__) for pair in vars(base).items()]
            self.read(tuple(v for name, v in own if name[:2] != "__" or isinstance(v, FunctionType)), code, values)
        elif isinstance(item, property):
            self.read(item.fget, code, values)
        elif hasattr(item, "__wrapped__"):  # jitted or cached
            self.read(item.__wrapped__, code, values)
        elif isinstance(item, list | set):
            self._read_state(frozenset(item) if isinstance(item, set) else tuple(item))
        elif _is_frozen(item):
            self.read((type(item), *(getattr(item, field.name) for field in fields(item))), code, values)
        elif isinstance(parts := _taken_apart(item), str):
            code.append(parts)
        else:
            self._read_state((*parts[:3], *(tuple(rest or ()) for rest in parts[3:5])))

    def _read_state(self, item: Any) -> None:
        self.read(item, self.state, self.state)

    def _read_array(self, array: np.ndarray, code: list[str], values: list[str]) -> None:
        values.append(f"{array.dtype}{array.shape}")
        if array.dtype.hasobject:
            self._read_all(array.ravel().tolist(), code, values)
            return
        self.whole &= array.nbytes < _MOST_BYTES
        values.append(digest([np.atleast_1d(array)[:: 1 + array.nbytes // _MOST_BYTES]]))

    def _read_function(self, function: FunctionType, code: list[str], values: list[str]) -> None:
        cells = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                cells[name] = cell.cell_contents
        if _is_library(module := function.__globals__.get("__name__", "")):
            code.append(f"{module.partition('.')[0]} {function.__qualname__}")
            self.whole &= not _LOOKS_OUTSIDE.fullmatch(function.__name__)
            self.read(getattr(function, "__wrapped__", None), code, values)
            self._read_state(tuple(cells.values()))
        else:
            self.read((function.__defaults__, *(function.__kwdefaults__ or {}).values()), code, values)
            self._read_code(function.__code__, {"GLOBAL": function.__globals__, "DEREF": cells}, code, values)
            for attribute in vars(function).values():
                self._read_state(attribute)

    def _read_code(self, body: CodeType, scopes: dict[str, Any], code: list[str], values: list[str]) -> None:
        steps = list(dis.get_instructions(body))
        assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        self.whole &= not any(map(_LOOKS_OUTSIDE.fullmatch, body.co_names))
        self.whole &= all(_is_library(step.argval) for step in steps if step.opname == "IMPORT_NAME")
        for number, step in enumerate(steps, 1):
            code.append(step.opname)
            scope = scopes.get(step.opname.partition("_")[2], {})
            if isinstance(step.argval, CodeType):
                self._read_code(step.argval, scopes, code, values)
            elif step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT":
                self.read(step.argval, code, values)
            elif not scope or step.argval not in scope:
                code.append(str(step.argval if step.opcode in dis.hasname else step.arg))
            else:
                part, may_change = _part_used(scope[step.argval], steps[number:])
                if may_change or step.argval in assigned:
                    self._read_state(part)
                else:
                    self.read(part, code, values)


def _part_used(item: Any, steps: list[dis.Instruction]) -> tuple[Any, bool]:
    """Follow `config.fold` or `config["fold"]`, so that the rest of `config`, such as the epochs, does not count.

    Also tell whether the part lies in something that may change while a run goes on.
    """
    first, second = steps[0], steps[min(1, len(steps) - 1)]
    if first.opname == "LOAD_ATTR" and not isinstance(item, type) and first.argval in getattr(item, "__dict__", ()):
        if isinstance(item, ModuleType) and _is_library(item.__name__):
            return item, False
        part, may_change = _part_used(getattr(item, first.argval), steps[1:])
        return part, may_change or not (isinstance(item, ModuleType) or _is_frozen(item))
    subscript = second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]")
    if type(item) is dict and first.opname == "LOAD_CONST" and subscript and first.argval in item:
        return _part_used(item[first.argval], steps[2:])[0], True
    return item, False


def _is_frozen(item: Any) -> bool:
    return is_dataclass(item) and item.__dataclass_params__.frozen and not _is_library(type(item).__module__)  # type: ignore[union-attr]


def _taken_apart(item: Any) -> Any:
    """Return an object's parts as `copy` finds them, or its name if it is one of a kind."""
    registered = copyreg.dispatch_table.get(type(item))
    return registered(item) if registered else item.__reduce_ex__(4)


def _is_library(module: str) -> bool:
    """Tell installed code, which counts by its name, from the user's own."""
    installed = "-packages" in str(getattr(sys.modules.get(module), "__file__", ""))
    return module != "__main__" and (installed or module.partition(".")[0] in {"jaxnet", *sys.stdlib_module_names})
