import gzip
import re

import duckdb
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.datasets import load_inputs
from jaxnet.datasets.tables.parsing import read_cells

HEADER = "kind,length,mass,colour\n"
ROWS = [f"{'abc'[n % 3]},{n * 1.5 - 9},{1000 + 25 * n},{('red', 'green')[n % 2]}\n" for n in range(30)]
CLEAN = HEADER + "".join(ROWS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, target="kind", name="table.csv", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return jn.datasets.load(tmp_path / name, target=target, **options)

    return save_and_load


def assert_same(data, expected):
    assert (data.classes, data.task) == (expected.classes, expected.task)
    np.testing.assert_equal(data.arrays, expected.arrays)


def test_statistics_come_from_the_training_rows_alone(load):
    # The target gives away each row's number, which shows where it went.
    lengths = np.arange(40.0) ** 2
    content = "y,length,colour\n" + "".join(f"{n},{lengths[n]},{'rg'[n % 2]}\n" for n in range(40))
    data = load(content, "y", validation=0.25)
    rows = {name: data.encoding.decode_targets(y).round().astype(int) for name, (_, y) in data.arrays.items()}
    assert sorted(np.concatenate(list(rows.values()))) == [*range(40)]
    assert (data.task, *map(len, rows.values())) == ("regression", 24, 8, 8)
    seen = rows["train"]
    for name, (x, y) in data.arrays.items():
        assert (x.dtype, y.dtype) == (np.float32, np.float32)
        np.testing.assert_allclose(y, (rows[name] - seen.mean()) / seen.std(), atol=1e-6)
        np.testing.assert_allclose(
            x[:, 0], (lengths[rows[name]] - lengths[seen].mean()) / lengths[seen].std(), atol=1e-6
        )
        np.testing.assert_array_equal(x[:, 1:], np.eye(2)[1 - rows[name] % 2])


SAVED_OTHERWISE = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": re.sub(r";1(\d{3})", r";1.\1", GERMAN),
    "thousands commas": re.sub(r",1(\d{3})", r',"1,\1"', CLEAN),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 9),
    "blank rows": HEADER + "\n" + ROWS[0] + "   \n,,,\n" + "".join(ROWS[1:]) + "\n\n",
    "title": "Birds; measured in 2024\n\n" + CLEAN,
    "padded title": "Kind,,,\n,,,\n" + CLEAN,
    "header case": CLEAN.replace("kind", " KIND "),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "spellings": CLEAN.replace("green", "Green ", 1).replace("-9.0", "−9e0").replace("1025", "$1025"),
    "padded with zero bytes": CLEAN.replace("\na,", "\na\0\0,", 1),
    "totals": CLEAN + "Total,382.5,40875,\n",
    "a minus before the currency": CLEAN.replace("-9.0", "-$9.00").replace("-7.5", "-7.5 €"),
    "an accountant's zero": CLEAN.replace(",0.0,", ", $-   ,"),
    "two files joined": HEADER + "".join(ROWS[:9]) + HEADER + "".join(ROWS[9:]),
    "runs of spaces": CLEAN.replace(",", "   ").replace("red", '"red"'),
    "Windows-1252": CLEAN.replace("length", "länge (€)").encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_files_as_people_save_them(load, form):
    assert_same(load(SAVED_OTHERWISE[form]), load(CLEAN))


@pytest.mark.parametrize("label", ["Summe", ""])
def test_a_row_of_totals_is_known_by_its_sum(load, label):
    assert_same(load(CLEAN + f"{label},382.5,40875,\n", "mass"), load(CLEAN, "mass"))


def test_a_path_is_no_pattern(load, tmp_path):
    expected = load(CLEAN, name="year=1/t1.csv")
    assert_same(load(CLEAN, name="year=1/t[1]*.CSV"), expected)
    duckdb.read_csv(str(tmp_path / "year=1/t1.csv"), hive_partitioning=False).to_parquet(str(tmp_path / "t.parquet"))
    assert_same(load((tmp_path / "t.parquet").read_bytes(), name="year=1/t[1].parquet"), expected)


def test_a_decimal_comma_in_every_cell_is_no_separator(load):
    clean = "x,y\n" + "".join(f"{n}.5,{2 * n}.25\n" for n in range(20))
    assert_same(load(clean.replace(",", ";").replace(".", ","), "y"), load(clean, "y"))


@pytest.mark.parametrize("missing", ["NA", "", "n/a", "NaN", "?", " NULL", "-"])
def test_a_missing_number_becomes_the_mean(load, tmp_path, missing):
    data = load(CLEAN.replace("1025", missing))
    assert data.encoding.shape == (4,)
    assert load_inputs(tmp_path / "table.csv", data.encoding)[0][1, 1] == 0


def test_a_late_fraction_is_not_rounded(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "1,0\n" * 50_000 + "1.5,1\n")
    assert read_cells(tmp_path / "t.csv", ["y"]).numbers(0)[-1] == 1.5


def test_duckdb_may_not_fetch_extensions(load, monkeypatch):
    connect, databases = duckdb.connect, []
    monkeypatch.setattr(duckdb, "connect", lambda **options: databases.append(connect(**options)) or databases[-1])
    load(CLEAN)
    assert databases[0].execute("select current_setting('autoinstall_known_extensions')").fetchone() == (False,)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (CLEAN.replace(",1050", ""), {}, "Line 4 of .* has 3 cells, but the header has 4"),
        ("Title\n" + CLEAN + "a,1,2,red,extra\n", {}, "Line 33 of .* has 5 cells"),
        (CLEAN.replace(",", ":"), {}, "single column"),
        (CLEAN.replace("1050", "about 1050"), {}, "'mass' .* 'about 1050' in data row 3"),
        (CLEAN.replace("1050", "inf"), {}, "'mass' .* 'inf' in data row 3"),
        (CLEAN.replace(",red", " g,red").replace(",green", " g,green"), {}, "'1000 g' in data row 1"),
        ("kind;mass\n" + "".join(f"{'ab'[n % 2]};1,{100 + n}\n" for n in range(30)), {}, "'1,100' .* thousands"),
        ("kind;mass\n" + "a;950\nb;1.200\n" * 9, {}, "'1.200' .* thousands"),
        ("kind,mass\n" + "0.5,1\n1.5,2\n" * 9 + "#DIV/0!,3\n", {}, "'#DIV/0!' in data row 19"),
        (CLEAN, {"target": "species"}, "no column 'species'. Its columns are kind, length, mass, colour"),
        (CLEAN, {"target": None}, "--target.* kind, length"),
        (CLEAN, {"task": "regression"}, "'kind' .* 'a' in data row 1"),
        (CLEAN, {"target": "length", "task": "multiclass"}, "whole numbers"),
        (CLEAN.replace("length", "kind"), {}, "2 columns named 'kind'"),
        (HEADER, {}, "no rows"),
        ("", {}, "empty"),
        ("<!DOCTYPE html>\n<html>", {}, "HTML"),
        (CLEAN.encode() + b"\x81", {}, "UTF-8"),
        ('{"kind": 1}\n{"kind": 2,}', {"name": "table.jsonl"}, "Line 2 of .* not JSON"),
        ("[1, 2]", {"name": "table.json"}, "one object for each row"),
        (CLEAN, {"drop": "weight"}, "no column 'weight'"),
        (CLEAN, {"split_by": "colour", "validation": 0.1}, "too few values of 'colour'"),
        (b"PAR1 cut short", {"name": "table.parquet"}, "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_read_says_why(load, content, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        load(content, **options)
    assert "table." in str(caught.value)


def test_identifiers_and_rows_without_a_target_are_dropped_aloud(load):
    rows = [f"{n},bird {n},{n + 7},,{row}" for n, row in enumerate([*ROWS, "NA,1,1,red\n", ",1,1,red\n"])]
    data = load(",name,BirdId,remarks," + HEADER + "".join(rows))
    assert_same(data, load(CLEAN))
    assert "2 of 32 rows" in data.notes[0]
    assert "(unnamed), name, BirdId" in data.notes[1]
    assert "remarks" in data.notes[2]


@pytest.mark.parametrize(
    ("values", "task", "classes", "dtype"),
    [
        (["yes", "no", "Yes", "yes"], "binary", ("no", "yes"), np.float32),
        (["10", "9", "3.0", "3"], "multiclass", ("3", "9", "10"), np.int32),
        (["-1", "1"], "binary", ("-1", "1"), np.float32),
        (["007", "7", "08"], "multiclass", ("007", "7", "08"), np.int32),
        (["A", "a", "None"], "multiclass", ("A", "None", "a"), np.int32),
        (["0.5", "1.5", "2"], "regression", (), np.float32),
        (range(18, 70), "regression", (), np.float32),
        (range(80), "regression", (), np.float32),
        ([0] * 30 + [1] * 20 + [2] * 9 + [3] * 3 + [4], "regression", (), np.float32),
        (["+1", "-1", "1.0", "+1"], "binary", ("-1", "+1"), np.float32),
        (["AS", "EU", "NA"], "multiclass", ("AS", "EU", "NA"), np.int32),
        (["YES", "NO", "NA"], "binary", ("NO", "YES"), np.float32),
    ],
)
def test_the_task_is_inferred(load, values, task, classes, dtype):
    data = load("x,y\n" + "".join(f"{n},{value}\n" for n, value in enumerate([*values] * 5)), "y")
    assert (data.task, data.classes, data.arrays["train"][1].dtype) == (task, classes, dtype)


def test_prediction_repeats_the_encoding(load, tmp_path):
    like = load(
        GERMAN.replace("red", "01").replace("green", "1").replace(";1\n", ";x\n", 5).replace("\n", ";5\n")
    ).encoding
    length, mass = (like.columns[at] for at in (0, 1))
    (tmp_path / "new.csv").write_text("5;Colour;mass;length\n99;01;1.200;2,500\n\n5;7;;1e9\n")
    notes = []
    x, _ = load_inputs(tmp_path / "new.csv", like, notes)
    scores = [(2.5 - length["mean"]) / length["scale"], (1200 - mass["mean"]) / mass["scale"]]
    np.testing.assert_allclose(x, [[*scores, 1, 0, 0, 0], [10, 0, 0, 0, 0, 0]], rtol=1e-6)
    assert "'colour' unknown in training" in notes[0]
    (tmp_path / "new.csv").write_text("5,mass,length\n1,2,3\n")
    with pytest.raises(ValueError, match="no column 'colour'"):
        load_inputs(tmp_path / "new.csv", like)


def test_rows_of_a_single_column_are_counted_from_below_the_header(load, tmp_path):
    like = load(CLEAN, drop=["length", "mass"]).encoding
    (tmp_path / "new.csv").write_text("A title\ncolour\nred\ngreen\n")
    assert [row for _, row in load_inputs(tmp_path / "new.csv", like)[1]] == [1, 2]


def test_kaggles_mnist_layout(load):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 784)) * (np.arange(784) % 28 > 3)
    header = ",".join(["label", *(f"pixel{n}" for n in range(784))])
    data = load("\n".join([header, *(",".join(map(str, [n % 10, *row])) for n, row in enumerate(pixels))]), "label")
    x, _ = data.arrays["train"]
    assert (x.shape, data.classes, data.notes) == ((32, 784), tuple("0123456789"), ())
    np.testing.assert_allclose(x.std(axis=0), np.arange(784) % 28 > 3, atol=1e-5)


def test_columns_that_pandas_numbered(load, tmp_path):
    rows = "".join(f"{n},{row}" for n, row in enumerate(ROWS))
    assert_same(load(",1,0,2,3\n" + rows, "1", "t.csv"), load(CLEAN))
    assert read_cells(tmp_path / "t.csv", []).names == ["", "1", "0", "2", "3"]


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("", [n % 10 for n in range(30)]),
        (",", [f"{n // 2},{n % 2}" for n in range(30)]),
        ("Unnamed: 0.1", range(30)),
        ("No.", range(30)),
        ("customerid", range(7, 97, 3)),
        ("Order", range(530, 500, -1)),
        ("PID", [n * 7 % 30 for n in range(30)]),
        ("Sr_No", range(30)),
        ("Id", [n - n % 9 // 8 for n in range(30)]),
    ],
)
def test_row_numbers_never_become_a_feature(load, name, numbers):
    rows = "".join(f"{number},{row}" for number, row in zip(numbers, ROWS, strict=True))
    assert_same(load(f"{name},{HEADER}{rows}"), load(CLEAN))


def test_points_are_decimal_where_the_file_shows_it(load):
    for cells in (("2", "1.125", "1.5"), ("2.000", "1.125", "1.500")):
        column = load("kind,x\n" + "".join(f"a,{cell}\nb,{cell}\n" for cell in cells * 5)).encoding.columns[0]
        assert 1.125 < column["mean"] < 2


def test_files_to_predict_on_are_told_by_their_extension(load, tmp_path):
    like = load(CLEAN, name="with_idx.csv").encoding
    assert load_inputs(tmp_path / "with_idx.csv", like)[0].shape == (30, 4)
    (tmp_path / "new.xlsx").write_bytes(b"PK\3\4\xff")
    with pytest.raises(ValueError, match="new.xlsx cannot be read as a workbook"):
        load_inputs(tmp_path / "new.xlsx", like)


def test_the_shared_tables(real_data):
    penguins = jn.datasets.load(real_data("tables/penguins.csv"), target="Species")
    assert (penguins.classes, penguins.encoding.shape) == (("Adelie", "Chinstrap", "Gentoo"), (3 + 4 + 2 + 1 + 5,))
    assert len(penguins.train) + len(penguins.test) == 344
    wine = jn.datasets.load(real_data("tables/winequality-red.csv"), target="quality", task="regression")
    assert (wine.encoding.shape, round(wine.encoding.target_mean, 1)) == ((11,), 5.6)


def test_a_value_too_large_to_standardise_is_refused(load):
    with pytest.raises(ValueError, match="1e.300 is too large"):
        load(HEADER + "".join(ROWS) + "a,1e300,1000,red\n" * 9)
