"""What a run prints: a line per report, and a bar where someone is watching."""

import sys
import time

import jax
from tqdm import tqdm

from jaxnet.reports.averages import Totals
from jaxnet.reports.history import Report, one_line


class Progress:
    """Counts steps. Silent when not `shown`, and on every host but the first."""

    def __init__(self, shown: bool, done: int, total: int | None) -> None:
        self._shown = shown and jax.process_index() == 0
        self._since = time.perf_counter()
        self._bar = None
        if self._shown and (sys.stdout.isatty() or "ipykernel" in sys.modules):
            self._bar = tqdm(initial=done, total=total, unit="step", file=sys.stdout, leave=False, dynamic_ncols=True)

    def advance(self, steps: int, totals: Totals | None = None) -> None:
        if self._bar is not None:
            losses = {name: value for name, value in (totals or Totals()).means().items() if name.endswith("loss")}
            self._bar.set_postfix_str(one_line(losses), refresh=False)
            self._bar.update(steps)

    def report(self, report: Report) -> None:
        now = time.perf_counter()
        self.say(f"{one_line(report)}  {now - self._since:.1f} s")
        self._since = now

    def say(self, line: str) -> None:
        if self._shown:
            tqdm.write(line, file=sys.stdout)
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
