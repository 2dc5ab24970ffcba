"""Errors that more than one part of jaxnet raises or recognises."""

import importlib
import operator
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any


class OutOfRange(ValueError):
    """A class label or token id that the model does not have, or a weight below 0."""


def positive_int(name: str, value: Any) -> int:
    """Return `value` as an int, or say that the argument `name` must be a whole number of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, but got {value!r}.")
    return operator.index(value)


def warn_caller(message: str) -> None:
    """Warn at the line of the user's code that called jaxnet."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or give the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0].replace("PIL", "pillow").replace("orbax", "orbax-checkpoint")
        raise ModuleNotFoundError(
            f'This needs {package}. Run pip install {package}, or in a clone of jaxnet, pip install ".[{extra}]".',
            name=error.name,
        ) from error
