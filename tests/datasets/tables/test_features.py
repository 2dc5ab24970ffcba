"""Dates, text and emptiness as features, and which rows are held out."""

import json
from datetime import datetime, timedelta

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.datasets.tables import dates
from jaxnet.datasets.tables.parsing import read_cells

START = datetime(2024, 1, 1)  # a Monday


@pytest.fixture
def save(tmp_path):
    def write(header, rows):
        (tmp_path / "t.csv").write_text("\n".join([header, *(";".join(map(str, row)) for row in rows)]), "utf-8")
        return tmp_path / "t.csv"

    return write


def assert_repeats(path, data):
    like = jn.datasets.Encoding.from_dict(json.loads(json.dumps(data.encoding.to_dict())))
    np.testing.assert_equal(jn.datasets.load(path, like=like).arrays["test"], data.arrays["test"])


def least_squares_error(data):
    (x, y), (new_x, new_y) = ((np.c_[x, np.ones(len(x))], y) for x, y in (data.arrays["train"], data.arrays["test"]))
    return np.abs(new_x @ np.linalg.lstsq(x, y, rcond=1e-5)[0] - new_y).max() * data.encoding.target_scale


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d/%m/%Y",
        "%a, %d %b %Y",
        "%B %d, %Y",
        "%Y%m%d",
        "%d.%m.%y",
        "%d. %B %Y %H:%M CET",
    ],
)
def test_dates_as_people_write_them(save, form):
    moments = [START + timedelta(days=11 * n, minutes=97 * n * (":" in form)) for n in range(20)]
    cells = read_cells(save("when;y", [[moment.strftime(form), 1] for moment in moments]), ["y"])
    expected = [(moment - datetime(1970, 1, 1)) / timedelta(days=1) for moment in moments]
    np.testing.assert_allclose(dates.read_days(cells, 0, dates.find_order(cells, 0)), expected, rtol=1e-12)


@pytest.mark.parametrize("cell", ["2024,5", "2024.05", "1037-5", "1.2.10", "May", "10-12", "20241399"])
def test_what_is_no_date(save, cell):
    assert dates.find_order(read_cells(save("when;y", [[cell, 1]] * 3), ["y"]), 0) is None


def test_the_order_of_day_and_month_is_never_guessed(save):
    rows = [[f"{n % 9 + 1:02}/02/2024", n / 7] for n in range(30)]
    with pytest.raises(ValueError, match="'01/02/2024' in data row 1, where the day or the month"):
        jn.datasets.load(save("when;y", rows), target="y")
    with pytest.raises(ValueError, match="'soon' in data row 32"):
        jn.datasets.load(save("when;y", [*rows, ["13/02/2024", 1], ["soon", 1]]), target="y")
    day_first = jn.datasets.load(save("when;y", [*rows, ["13/02/2024", 1]]), target="y").encoding
    iso = jn.datasets.load(save("when;y", [[f"2024-02-{n + 1:02}", n / 7] for n in range(20)]), target="y").encoding
    new = save("when", [["01/02/2024"], ["2024-02-01"]])
    np.testing.assert_array_equal(*jn.datasets.load_inputs(new, day_first)[0])
    with pytest.raises(ValueError, match="day or the month"):
        jn.datasets.load_inputs(new, iso)


@pytest.mark.parametrize("cell", ["31/01/55", "31.01.55", "24-01-30"])
def test_a_year_of_two_digits_is_never_guessed(save, cell):
    with pytest.raises(ValueError, match=f"'{cell}' in data row 21, whose year is unclear"):
        jn.datasets.load(save("when;y", [*([f"{n + 1:02}-01-24", n / 7] for n in range(20)), [cell, 1]]), target="y")


def test_a_short_year_that_may_come_first_is_refused(save):
    with pytest.raises(ValueError, match="'24-01-01' in data row 1, whose year is unclear"):
        jn.datasets.load(save("when;y", [[f"24-01-{n + 1:02}", n / 7] for n in range(20)]), target="y")


def test_percentages_and_fractions_are_not_mixed(save):
    rows = [[f"{n % 9 + 1}%", n / 7] for n in range(30)]
    like = jn.datasets.load(save("rate;y", rows), target="y").encoding
    with pytest.raises(ValueError, match="'0.05' in data row 1, .* with a percent sign"):
        jn.datasets.load_inputs(save("rate", [[0.05]]), like)
    for target in ("y", "rate"):
        with pytest.raises(ValueError, match="'0.05' in data row 31, .* percent sign"):
            jn.datasets.load(save("rate;y", [*rows, [0.05, 1]]), target=target)


def test_the_calendar_and_the_trend_carry_over_to_later_rows(save):
    moments = [START + timedelta(hours=5 * int(n)) for n in np.random.default_rng(0).permutation(300)]
    rows = [[t, (t - START) / timedelta(days=2) + 9 * (t.weekday() == 5) + 4 * (t.hour == 17)] for t in moments]
    data = jn.datasets.load(path := save("when;y", rows), target="y", split_by="When", validation=0.25)
    assert least_squares_error(data) < 0.01
    train, validation, test = (data.column("when", part) for part in data.arrays)
    assert max(train) < min(validation) and max(validation) < min(test) and len(test) == 60
    assert_repeats(path, data)


def test_groups_stay_whole_and_are_no_feature(save):
    path = save("patient;x;y", [[f"p{n % 10}", n / 7, n % 3] for n in range(90)])
    data = jn.datasets.load(path, target="y", split_by="patient", validation=0.25)
    assert [len(set(data.column("patient", part))) for part in data.arrays] == [6, 2, 2]
    assert data.encoding.shape == (1,)
    assert_repeats(path, data)
    assert len(jn.datasets.load(save("x;y", [[1.5, 0], [2.5, 1]]), like=data.encoding).test) == 2


def test_groups_that_share_an_input_stay_together(save):
    path = save("patient;x;y", [[f"p{n // 3}", n % 60 / 7, n / 9] for n in range(120)])  # each is entered twice
    data = jn.datasets.load(path, target="y", split_by="patient", validation=0.25)
    assert sum(len(np.unique(x)) for x, _ in data.arrays.values()) == 60
    assert_repeats(path, data)
    path = save("shop;x;y", [[f"s{n // 30}", n % 30 / 7, n / 9] for n in range(120)])
    data = jn.datasets.load(path, target="y", split_by="shop")
    assert len(data.test) == 30 and "may occur in training too" in data.notes[-1]


def test_equal_rows_stay_on_one_side(save, tmp_path):
    x, y = np.arange(200) % 50 / 7, np.arange(200) % 3
    np.savez(tmp_path / "t.npz", x=x, y=y)
    table = save("Order;x;y", zip(range(200), x, y, strict=True))
    for path, target in ((table, "y"), (tmp_path / "t.npz", None)):
        data = jn.datasets.load(path, target=target, validation=0.25)
        assert sum(len(np.unique(x)) for x, _ in data.arrays.values()) == 50
        assert_repeats(path, data)


def test_inputs_that_must_repeat_are_not_held_out_whole(save):
    data = jn.datasets.load(save("a;b;y", [["abcd"[n % 4], n % 3, n % 5] for n in range(240)]), target="y")
    assert len(np.unique(data.arrays["train"][0], axis=0)) == 12
    assert "Only 12 different inputs" in data.notes[0]


def test_a_counter_with_gaps_is_dropped(save):
    data = jn.datasets.load(save("Order;x;y", [[3 * n + n % 2, n % 7 / 3, n // 30] for n in range(60)]), target="y")
    assert data.encoding.shape == (1,) and "only count the rows: Order" in data.notes[0]


def test_emptiness_is_a_feature(save):
    rows = [["" if n % 3 == 0 else n / 7, "" if n % 4 == 0 else "ab"[n % 2], 2.5 * (n % 3 == 0)] for n in range(120)]
    data = jn.datasets.load(save("x;kind;y", rows), target="y")
    assert data.encoding.shape == (5,) and least_squares_error(data) < 1e-4
    assert "x alone gives the target away" in data.notes[0]


@pytest.mark.parametrize("words", [("it was lovely", "it was awful"), ("这个真的很好用", "这个真的很难用")])
def test_a_text_column_is_features(save, words):
    path = save("review;y", [[f"{words[n % 2]} {n % 7} {n // 7}", 1.5 * (n % 2)] for n in range(60)])
    data = jn.datasets.load(path, target="y")
    assert least_squares_error(data) < 0.3
    assert [text.startswith(words[1]) for text in data.column("review")] == list(data.arrays["train"][1] > 0)
    assert_repeats(path, data)


def test_only_a_column_that_gives_the_target_away_is_named(save):
    noise = np.random.default_rng(0).normal(size=100)
    rows = [[noise[n] + n // 50, n % 1, ("active", "left")[n // 50], n // 50] for n in range(100)]
    data = jn.datasets.load(path := save("useful;constant;status;y", rows), target="y")
    assert data.notes[0].startswith("status alone") and data.notes[0].endswith("--drop status.")
    assert jn.datasets.load(path, target="y", drop=["Status"]).notes == ()
