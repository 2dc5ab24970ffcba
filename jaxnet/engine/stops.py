"""The ways in which a run ends early without losing what it reached."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from jaxnet.reports.history import History
from jaxnet.tree import PyTree


class Stopped(BaseException):
    """Carries what a run had reached. After an uncaught one, a notebook finds it as `sys.last_value`.

    Attributes:
        state: The last good state, to go on from.
        history: The reports until then.
    """

    state: PyTree
    history: History


class Interrupted(Stopped, KeyboardInterrupt):
    """Ctrl-C stopped the run. It has `state` and `history`."""


class Diverged(Stopped, FloatingPointError, ValueError):
    """A loss or an update was not finite. It has the last good `state`, and `history`.

    It is a `ValueError` too, since the cause is so often in the data.
    """


class Terminated(SystemExit, Stopped):
    """SIGTERM stopped the run. The process ends quietly, with the usual status."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def raise_for(number: int) -> NoReturn:
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


@contextmanager
def holding_signals() -> Iterator[None]:
    """Put off every signal that Python code handles, since a handler may raise, until the block ends."""
    on_main = threading.current_thread() is threading.main_thread()
    handlers = {n: handler for n in signal.valid_signals() if on_main and callable(handler := signal.getsignal(n))}
    held: dict[Any, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, held.setdefault)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in held.items():
            handlers[number](number, frame)


@contextmanager
def handling(numbers: list[signal.Signals], handler: Callable[[int], None]) -> Iterator[None]:
    """Send signals to `handler` for a while, but for those that the program handles itself."""
    previous = {number: signal.getsignal(number) for number in numbers}
    ours = [number for number, known in previous.items() if known in (signal.SIG_DFL, signal.default_int_handler)]
    if threading.current_thread() is not threading.main_thread():
        ours = []
    try:
        for number in ours:
            signal.signal(number, lambda number, _: handler(number))
        yield
    finally:
        for number in ours:
            signal.signal(number, previous[number])
