"""Tables in other forms than CSV with a header."""

import json
import zipfile

import duckdb
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.datasets.files import text_pieces
from jaxnet.datasets.tables.parsing import read_cells
from jaxnet.datasets.unlabelled import read_rows

ROWS = [[n * n % 17 + 0.125 * (n % 2), ["Málaga", "Zürich"][n % 2], "abc"[n % 3]] for n in range(30)]
NAMES = ["size", "city", "kind"]


def csv_of(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), "utf-8")
    return path


def workbook(path, sheets, merged=""):
    def cell(value):
        if isinstance(value, str):
            return f'<c t="e"><v>{value}</v></c>' if "#" in value else f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    with zipfile.ZipFile(path, "w") as book:
        main = f'<Relationship Id="w" Type="{office}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        names = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets>{names}</sheets></workbook>')
        links = (f'<Relationship Id="{n}" Type="{office}/worksheet" Target="worksheets/{n}.xml"/>' for n in sheets)
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{''.join(links)}</Relationships>")
        for name, rows in sheets.items():
            content = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            content = f"<sheetData>{content}</sheetData>"
            content += f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet>{content}</worksheet>")
    return path


def test_workbooks_json_and_headerless_files_hold_the_same_table(tmp_path):
    expected = jn.datasets.load(csv_of(tmp_path / "t.csv", [NAMES, *ROWS]), target="kind")
    records = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "t.json").write_text(json.dumps(records, indent=1))
    book = workbook(tmp_path / "t.xlsx", {"About": [["Made up"]], "Birds": [["A title"], NAMES, *ROWS]})
    for path in (tmp_path / "t.jsonl", tmp_path / "t.json", book):
        data = jn.datasets.load(path, target="kind")
        np.testing.assert_equal(data.arrays, expected.arrays)
    assert "sheet 'Birds', and left out About" in data.notes[0]
    data = jn.datasets.load(csv_of(tmp_path / "t.data", ROWS, "  "), target="3", header=False)
    np.testing.assert_equal(data.arrays, expected.arrays)


def test_a_failed_formula_in_a_workbook_is_no_empty_cell(tmp_path):
    with pytest.raises(ValueError, match="'#DIV/0!' in data row 31"):
        jn.datasets.load(workbook(tmp_path / "t.xlsx", {"S": [NAMES, *ROWS, ["#DIV/0!", "x", "a"]]}), target="kind")


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book = workbook(tmp_path / "t.xlsx", {"S": [["x", "city"], [1, "Oslo"], [2], [3, "Rome"], [4]]}, merged="B2:B3")
    assert list(read_cells(book, ["x"]).text(1)) == ["Oslo", "Oslo", "Rome", ""]


def test_the_hours_in_parquet_do_not_depend_on_the_machine(tmp_path, monkeypatch):
    duckdb.sql(f"copy (select timestamptz '2024-01-31 09:00:00+02' t) to '{tmp_path / 't.parquet'}'")
    in_tokyo = duckdb.connect().execute("set timezone = 'Asia/Tokyo'")
    monkeypatch.setattr(duckdb, "connect", lambda **options: in_tokyo)
    assert read_cells(tmp_path / "t.parquet", []).text(0)[0].startswith("2024-01-31 07:00")


def test_vectors_are_features(tmp_path):
    rows = "select [i * i, -2.5 * i] v, i % 4 w, i % 2 y from range(30) t(i)"
    for name in ("t.parquet", "t.jsonl"):
        duckdb.sql(f"copy ({rows}) to '{tmp_path / name}' (format {'json' if 'json' in name else 'parquet'})")
        cells = read_cells(tmp_path / name, [])
        assert (cells.names, cells.numbers(0)[3], cells.numbers(1)[3]) == (["v[0]", "v[1]", "w", "y"], 9, -7.5)
        assert jn.datasets.load(tmp_path / name, target="y", drop="v").encoding.shape == (1,)


@pytest.mark.parametrize(
    ("rows", "target"),
    [
        (ROWS, "a"),
        (ROWS, "label"),
        ([[n % 4, n * 7 % 11, n % 2] for n in range(30)], "0"),
        ([row[1:] for row in ROWS], "b"),
        ([[f"Fine, fine, number {n}", n % 2] for n in range(30)], "0"),
    ],
)
def test_a_file_without_a_header_is_never_taken_for_one_with(tmp_path, rows, target):
    path = csv_of(tmp_path / "t.tsv", rows, "\t")
    with pytest.raises(ValueError, match=f"no header.*--no-header.*--target {len(rows[0])} for the last"):
        jn.datasets.load(path, target=target)
    assert len(read_cells(path, [], header=False)) == 30


@pytest.mark.parametrize("names", [[2019, 2020, 2021, "kind"], [400.5, 410.5, 420.5, "kind"], [0, 1, 2, 3]])
def test_numbers_may_name_columns(tmp_path, names):
    rows = [[n / 7, n % 5, n * n / 99, "ab"[n % 2]] for n in range(30)]
    assert len(read_cells(csv_of(tmp_path / "t.csv", [names, *rows]), [str(names[-1])])) == 30


def test_a_headerless_file_to_predict_on_may_lack_the_target(tmp_path):
    like = jn.datasets.load(csv_of(tmp_path / "t.csv", [row[::-1] for row in ROWS]), target="1", header=False).encoding
    expected, _ = jn.datasets.load_inputs(tmp_path / "t.csv", like)
    x, _ = jn.datasets.load_inputs(csv_of(tmp_path / "new.csv", [row[1::-1] for row in ROWS[:2]]), like)
    np.testing.assert_array_equal(x, expected[:2])
    with pytest.raises(ValueError, match="has 4 columns"):
        jn.datasets.load_inputs(csv_of(tmp_path / "new.csv", [[1, 2, 3, 4]]), like)


@pytest.mark.parametrize("new", [["Great phone"], ["Well, it broke", "Sadly, no good"], ["It is very good"]])
def test_sentences_to_predict_on_are_not_cut_into_columns(tmp_path, new):
    rows = [[f"It was fine, number {n}", n % 2] for n in range(30)]
    like = jn.datasets.load(csv_of(tmp_path / "t.txt", rows, "\t"), target="2", header=False).encoding
    assert list(read_rows(csv_of(tmp_path / "new.txt", zip(new)), like, []).text(0)) == new


def test_quotes_between_tabs(tmp_path):
    notes = ['"Hi" she said', '"opens', 'closes 5"', '"whole ""cell"""']
    cells = read_cells(csv_of(tmp_path / "t.tsv", [["x", "note"], *enumerate(notes)], "\t"), ["x"])
    assert list(cells.text(1)) == [*notes[:3], 'whole "cell"']
    cells = read_cells(csv_of(tmp_path / "t.tsv", [["x", "note"], [1, '"two\nlines"'], [2, "one"]], "\t"), ["x"])
    assert list(cells.text(1)) == ["two\nlines", "one"]


def test_codes_and_class_names_stay_as_written(tmp_path):
    classes = ("008.45", "250.1", "250.10")
    rows = [[("1_2", "12", "2_1")[n // 3 % 3], classes[n % 3]] for n in range(30)]
    data = jn.datasets.load(csv_of(tmp_path / "t.csv", [["x", "y"], *rows]), target="y", task="multiclass")
    assert (data.classes, data.encoding.columns[0]["categories"]) == (classes, ["12", "1_2", "2_1"])


@pytest.mark.parametrize("text", ["Þórður,½ €\n", "é", "Größe;°C;µm\n", "“São Paulo”\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_decoded(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert "".join(text_pieces(tmp_path / "t.csv")) == text


def test_valid_utf8_is_never_misread(tmp_path):
    points = np.random.default_rng(0).integers(0xA0, 0x250, (200, 3))
    texts = ["".join(map(chr, row)) for row in points]
    for text in [*texts, "# coding: cp1252 Ã©", *("a" * n + "é€🙂" * 9000 for n in range(9))]:
        (tmp_path / "t.csv").write_text(text, "utf-8")
        assert "".join(text_pieces(tmp_path / "t.csv")) == text
