"""What the cells of a table mean: numbers in either convention, categories, or nothing.

Each column's type is decided here, once, over all its rows.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
_MISSING_NUMBER = MISSING | {"none", "-", "--", "–", "."}  # among words, these may be categories
_NUMBER = r"[+-]?(([1-9]\d{{0,2}}([{group} '’]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
_GROUP_MARKS = {".": ",", ",": "."}
_ACCOUNTING_ZERO = r"^[\pZ\s]*([$€£¥][\pZ\s]*-|-[\pZ\s]*[$€£¥])[\pZ\s]*$"  # as spreadsheets show it: "$ -"
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]")
_DIGITS = re.compile(r"[+-]?\d[\d.,]*")


def is_number(text: str) -> bool:
    """Tell whether text is a number in the plainest spelling."""
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text))


def category_key(text: str) -> str:
    """Reduce a category to what identifies it, so that "Male", "male " and "male." are one, but not "A" and "a"."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return text.casefold().removesuffix(".") if len(text) > 2 else text


def categories_of(cells: Any) -> list[str]:
    """List the distinct categories, commonest first, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for cell, count in sorted(Counter(cells).items(), key=lambda item: (-item[1], item[0])):
        if cell:
            counts[spellings.setdefault(category_key(cell), cell)] += count
    return [spelling for spelling, _ in counts.most_common()]


def category_ids(cells: Any, categories: Any) -> np.ndarray:
    """Give each cell's position among `categories`, or -1."""
    by_key = {category_key(name): at for at, name in enumerate(categories)}
    exact = {name: at for at, name in enumerate(categories)}
    ids = {cell: exact.get(cell, by_key.get(category_key(cell), -1)) for cell in set(cells)}
    return np.fromiter(map(ids.__getitem__, cells), np.int32, len(cells))


class Cells:
    """The columns of a DuckDB table `cells`, by position. `rows` holds the row numbers that are in use."""

    def __init__(self, database: Any, path: Path, names: list[str], notes: list[str], version: int) -> None:
        self.path, self.names, self.notes, self.version, self._database = path, names, notes, version, database
        self.separator: str | None = None  # of a text file; a space stands for runs of them
        self.usual_mark: str | None = None  # the decimal mark to assume where this table does not show its own
        doubles = list(self._fetch("try_cast(columns(*) as double)").values())
        counts = np.array(database.execute("select count(columns(*)) from cells").fetchone())
        # A column is plain if all that it holds can be cast. DuckDB also casts a code such as 1_2, to 12.
        if texts := [at for at, kind in enumerate(database.table("cells").types) if str(kind) == "VARCHAR"]:
            each = f"columns({[f'c{at}' for at in texts]})"
            query = f"select countif({each} = 'NA'), countif(contains({each}, '_')) from cells"
            absent, codes = np.reshape([count or 0 for count in database.execute(query).fetchone()], (2, -1))
            counts[texts] += codes * (version > 1) - absent
        self._plain = {
            at: np.ma.filled(values, np.nan) for at, values in enumerate(doubles) if np.ma.count(values) == counts[at]
        }
        self.rows = np.arange(len(doubles[0]))
        self._written: dict[int, np.ndarray] = {}
        self._texts: dict[int, np.ndarray] = {}
        self._parsed: dict[tuple[int, str], np.ndarray] = {}
        self._readings: dict[int, dict[str, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def written(self, at: int) -> np.ndarray:
        """Return a column as strings, without the spaces around them."""
        return self._strings(at)[self.rows]

    def text(self, at: int) -> np.ndarray:
        """Return a column as strings, with "" for a missing cell."""
        if at not in self._texts:
            cells = self._strings(at)
            if at in self._plain:
                self._texts[at] = np.where(np.isnan(self._plain[at]), "", cells)
            else:
                missing = {cell for cell in set(cells) if cell.lower() in MISSING}
                self._texts[at] = np.where([cell in missing for cell in cells] if missing else False, "", cells)
        return self._texts[at][self.rows]

    def parsed(self, at: int, parse: Callable[[str, str], float], how: str) -> np.ndarray:
        """Return `parse(cell, how)` for each cell of a column, with NaN for a missing one."""
        if (at, how) not in self._parsed:
            self.text(at)
            values = {cell: parse(cell, how) if cell else np.nan for cell in set(self._texts[at])}
            self._parsed[at, how] = np.array([values[cell] for cell in self._texts[at]])
        return self._parsed[at, how][self.rows]

    def plain(self, at: int) -> np.ndarray | None:
        """Return a column as floats if it holds nothing but plain numbers, whatever they stand for."""
        return self._plain[at][self.rows] if at in self._plain else None

    def filled(self, at: int) -> np.ndarray:
        """Tell which cells of a column hold something."""
        return ~np.isnan(self._plain[at][self.rows]) if at in self._plain else self.text(at) != ""

    def percent(self, at: int) -> np.ndarray:
        """Tell which cells of a column have a percent sign."""
        return np.zeros(len(self), bool) if at in self._plain else np.array(["%" in cell for cell in self.text(at)])

    def numbers(self, at: int, required: bool = False) -> np.ndarray | None:
        """Return a column as floats with NaN for a missing cell, or None if it is text.

        A column that is neither, such as numbers with a stray word among them, is an error.
        """
        if at in self._plain and "," not in self._marks_of_unusual_columns and at not in self._maybe_grouped:
            values = self._plain[at][self.rows]
            self.refuse(at, np.isinf(values), "which is not finite. Correct or empty that cell.")
            return values
        readings = self._fitting(at)
        if not readings:
            self._refuse_stray_text(at, required)
            return None
        if len(readings) == 1 or np.array_equal(readings["."], readings[","], equal_nan=True):
            return next(iter(readings.values()))
        has_points = at in self._plain and all("." in cell for cell in self.text(at) if cell)
        marks = self._marks(range(len(self.names))) or {self.usual_mark or ("." if has_points else "")}
        if marks not in ({"."}, {","}):
            differs = np.nan_to_num(readings["."] - readings[","]) != 0
            self.refuse(at, differs, "where the mark may be decimal or part thousands. Save numbers like 1234.5.")
        return readings[marks.pop()]

    @property
    def decimal_mark(self) -> str:
        """The mark that this table's numbers use."""
        return "," if "," in self._marks_of_unusual_columns else "."

    @cached_property
    def _marks_of_unusual_columns(self) -> set[str]:
        marks = self._marks(at for at in range(len(self.names)) if at not in self._plain)
        return marks | {self.usual_mark} if self.usual_mark else marks

    @cached_property
    def _maybe_grouped(self) -> set[int]:
        return set(filter(self._may_be_grouped, self._plain))

    def _may_be_grouped(self, at: int) -> bool:
        """Tell quickly whether a plain column is like 950 and 1.200, where the point may part thousands."""
        values = self._plain[at]
        whole = values == np.rint(values)
        if not whole.any() or (whole | np.isnan(values)).all():
            return False
        query = rf"select 1 from cells where regexp_matches(c{at}::varchar, '\.\d{{0,2}}$|\.\d{{4}}|^-?0\.') limit 1"
        return self._database.execute(query).fetchone() is None

    def _marks(self, columns: Any) -> set[str]:
        """Collect the decimal marks that are the only way to read one of these columns."""
        return {mark for at in columns if len(readings := self._fitting(at)) == 1 for mark in readings}

    def _fitting(self, at: int) -> dict[str, np.ndarray]:
        """Read a column under each decimal mark that fits all its cells."""
        return {mark: values for mark, values in self._read(at).items() if not np.isinf(values).any()}

    def _read(self, at: int) -> dict[str, np.ndarray]:
        """Read a column under both decimal marks, with infinity for a cell that is no number."""
        if at not in self._readings:
            cell = rf"regexp_replace(replace(c{at}::varchar, '−', '-'), '{_ACCOUNTING_ZERO}', '0')"
            cell = rf"regexp_replace(trim(regexp_replace({cell}, '[\pZ\s$€£¥%]+', ' ', 'g')), '^- ', '-')"
            cases, values = [], {"missing": sorted(_MISSING_NUMBER)}
            for number, (mark, group) in enumerate(_GROUP_MARKS.items()):
                values[f"pattern{number}"] = _NUMBER.format(mark=mark, group=group)  # type: ignore[assignment]
                cases.append(f"""case when cell is null or lower(cell) in $missing then 'nan'::double
                    when regexp_full_match(cell, $pattern{number})
                    then replace(regexp_replace(cell, '[{group} ''’]', '', 'g'), '{mark}', '.')::double
                    else 'inf'::double end as reading{number}""")
            query = f"select {', '.join(cases)} from (select {cell} as cell from cells)"
            readings = self._database.execute(query, values).fetchnumpy().values()
            self._readings[at] = dict(zip(_GROUP_MARKS, readings, strict=True))
        return {mark: values[self.rows] for mark, values in self._readings[at].items()}

    def _refuse_stray_text(self, at: int, required: bool) -> None:
        """Raise unless the column is real text: one-hot encoding a measurement would ruin it without a sign."""
        values = min(self._read(at).values(), key=lambda values: np.isinf(values).sum())
        stray, cells = np.isinf(values), self.text(at)
        filled = cells[cells != ""]
        distinct = set(filled)
        required = required or (not stray.all() and all(map(_FAILED_FORMULA.fullmatch, cells[stray])))
        if not required and len(distinct) <= min(10, len(filled) / 3):
            return  # a few repeated values, such as 0, 1, 2 and 3+, make good categories
        patterns = {_DIGITS.sub("0", cell) for cell in set(cells[stray])}
        with_unit = len(patterns) == 1 and re.fullmatch(r"\(0\)|0 ?[^\d\s]+", next(iter(patterns)))
        mostly_numbers = stray.sum() <= len(filled) * (0.5 if len(patterns) <= 2 else 0.1)
        if required or with_unit or mostly_numbers:
            self.refuse(at, stray, "but the column is one of numbers. Write a plain number there, or nothing.")

    def refuse(self, at: int, wrong: np.ndarray, reason: str) -> None:
        """Raise if any cell of a column is `wrong`, and name the first."""
        if wrong.any():
            first = int(wrong.argmax())
            raise ValueError(
                f"Column {self.names[at]!r} of {self.path} holds {self.text(at)[first]!r} in data row "
                f"{self.rows[first] + 1}, {reason}"
            )

    def _strings(self, at: int) -> np.ndarray:
        if at not in self._written:
            cells = np.ma.filled(self._fetch(f"trim(c{at}::varchar, e' \\t\\n') as cell")["cell"], "")
            if at not in self._plain:
                tidy = {cell: unicodedata.normalize("NFC", cell).strip("\0").strip() for cell in set(cells)}
                cells = np.array([tidy[cell] for cell in cells], object)
            self._written[at] = cells
        return self._written[at]

    def _fetch(self, expression: str) -> dict[str, np.ndarray]:
        return self._database.execute(f"select {expression} from cells").fetchnumpy()
