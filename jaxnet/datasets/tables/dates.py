"""Dates and times: reading them as days since 1970, and their places in the calendar."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np

from jaxnet.datasets.tables.cells import Cells

# A zone is ignored: what people do follows the clock on their own wall.
_CLOCK = re.compile(
    r"(?:^|[T\s,]+)(\d\d?):([0-5]\d)(?::(\d\d(?:\.\d+)?))? ?([AaPp][Mm])? ?(Z|UTC|[A-Z]{2,3}T)? ?([+-][\d:]{2,5})?$"
)
_EITHER = ("%Y/%m/%d", "%Y.%m.%d", "%Y/%m", "%d.%m.%Y", "%d.%m.%y", "%d/%b/%Y", "%d/%b/%y", "%b/%d/%Y", "%b/%Y")
_ORDERS = {"day first": ("%d/%m/%Y", "%d/%m/%y"), "month first": ("%m/%d/%Y", "%m/%d/%y")}
_CYCLES = {"hour": 0, "weekday": 7, "day": 31, "month": 365}  # in days
WIDTHS = {"hour": 26, "weekday": 7, "day": 1, "month": 14}


def is_date(cell: str) -> bool:
    """Tell whether a cell is a date, a time of day, or both."""
    return any(_moment(cell, order) < np.inf for order in _ORDERS)


def find_order(cells: Cells, at: int) -> str | None:
    """Return "day first", "month first" or "either" for a column of dates, and None for any other."""
    if (numbers := cells.plain(at)) is not None:  # as 20240131
        if np.isnan(numbers).all() or np.nanmin(numbers) < 19e6 or np.nanmax(numbers) > 21e6:
            return None
        return None if np.isinf(cells.parsed(at, _moment, "day first")).any() else "either"
    filled = cells.text(at)[cells.filled(at)]
    sample = filled[:: len(filled) // 50 + 1]
    if sum(map(is_date, sample)) <= 0.8 * len(sample):
        return None
    short = [found.groups() for cell in sample if (found := re.match(r"(\d\d)([-/.])\d\d\2(\d\d)\b", cell))]
    # Days vary more than years do, so 24-01-05, 24-01-06 and so on may well be in 2024.
    if len({first for first, *_ in short}) < len({last for *_, last in short if last <= "31"}):
        cells.refuse(at, cells.filled(at), "whose year is unclear. Write dates like 2024-01-31.")
    return _order(cells, at)


def read_days(cells: Cells, at: int, order: str) -> np.ndarray:
    """Return a column as days since 1970, with NaN for a missing cell."""
    order = _order(cells, at) if order == "either" else order
    days = cells.parsed(at, _moment, order if order in _ORDERS else "day first")
    cells.refuse(at, np.isneginf(days), "whose year is unclear. Write dates like 2024-01-31.")
    cells.refuse(at, np.isinf(days), "but the column is one of dates. Write it like 2024-01-31, or nothing.")
    return days


def cycles_in(days: np.ndarray) -> list[str]:
    """List the parts of the calendar that vary and come round again. Others would only mimic the trend."""
    return [
        part for part, cycle in _CYCLES.items() if np.ptp(days) > 1.2 * cycle and np.ptp(calendar(days, part), 0).any()
    ]


def calendar(days: np.ndarray, part: str) -> np.ndarray:
    """Return the features of one part: one-hot, and where neighbours are alike also a point on a circle."""
    moments = np.rint(np.nan_to_num(days) * 86400).astype("datetime64[s]")
    day, month, year = (moments.astype(f"datetime64[{unit}]") for unit in "DMY")
    if part == "weekday":
        features = np.eye(7)[(day.astype(int) + 3) % 7]
    elif part == "day":
        features = ((day - month).astype(int)[:, None] - 15) / 15
    else:
        turn = (moments - day).astype(int) / 86400 if part == "hour" else (day - year).astype(int) / 365.25
        slot = np.eye(24)[(moments - day).astype(int) // 3600] if part == "hour" else np.eye(12)[month.astype(int) % 12]
        features = np.column_stack([slot, np.sin(2 * np.pi * turn), np.cos(2 * np.pi * turn)])
    return features * ~np.isnan(days)[:, None]


def _order(cells: Cells, at: int) -> str:
    """Find the order under which the most cells are dates."""
    readings = {order: cells.parsed(at, _moment, order) for order in _ORDERS}
    first, second = sorted(readings, key=lambda order: np.isposinf(readings[order]).sum())
    if np.isposinf(readings[second]).sum() > np.isposinf(readings[first]).sum():
        return first
    differs = (readings[first] != readings[second]) & ~np.isnan(readings[first])
    cells.refuse(at, differs, "where the day or the month may come first. Write dates like 2024-01-31.")
    return "either"


def _moment(cell: str, order: str) -> float:
    """Read one cell, with infinity for what is no date, and minus infinity for a date of an unclear year."""
    if len(cell) > 60:
        return np.inf
    if not (clock := _CLOCK.search(cell)):
        return _day(cell, order)
    hour = int(clock[1]) % 12 + 12 * (clock[4].lower() == "pm") if clock[4] else int(clock[1])
    day = _day(cell[: clock.start()], order) if clock.start() else 0
    return day + (3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0)) / 86400


@lru_cache(2**16)  # time stamps share their days, and strptime is slow
def _day(text: str, order: str) -> float:
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)(\.0)?$", r"\1/\2/\3", text)
    if re.fullmatch(r"\d\.\d+\.\d\d|\d+\.\d\.\d\d", text):  # a version, such as 1.2.10
        return np.inf
    text = re.sub(r"(?<=\d)(\.|st|nd|rd|th)(?=,? )", "", text)
    text = re.sub(r"^(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? ", "", text)
    text = re.sub(r"([A-Za-z]{3})[A-Za-z]*\.?", r"\1", text)  # a month by its first letters
    for form in (*_EITHER, *_ORDERS[order]):
        with suppress(ValueError):
            day = datetime.strptime(re.sub(r",? +|-", "/", text), form)
            if "%y" in form and day.year >= 2030:  # spreadsheets take 30 for 1930, and in 24-01-30 it is the day
                return -np.inf
            return (day - datetime(1970, 1, 1)).days if day.year >= 1500 else np.inf  # 1037-5 is some code
    return np.inf
