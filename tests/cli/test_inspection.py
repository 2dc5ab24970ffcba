from pathlib import Path


def test_images(command):
    out = command("inspect", "digits").out
    assert "train: x uint8 (1438, 8, 8, 1), y int32 (1438,)" in out
    totals = [int(line.split()[-1]) for line in out.splitlines() if line[:2] in ("0 ", "8 ")]
    assert totals == [178, 174]  # scikit-learn's counts
    assert "@" in out.partition("Sample:")[2]


def test_a_table_with_and_without_its_target(command):
    Path("t.csv").write_text("size;kind\n" + "1,5;cat\n4;dog\nNA;dog\n" * 5)
    columns = command("inspect", "t.csv").out
    assert "size  numbers from 1.5 to 4; 5 missing" in columns
    assert "kind  text, 2 distinct: dog (10), cat (5)" in columns
    assert "cat 4 1 5 dog 8 2 10" in " ".join(command("inspect", "t.csv", "--target", "kind").out.split())
    assert "from 1.5 to 4, mean 2.75" in command("inspect", "t.csv", "--target", "size").out


def test_text(command):
    Path("t.txt").write_text("ab\n" * 300)
    out = command("inspect", "t.txt").out
    assert "train: tokens int32 (810,)" in out
    assert "'\\n' 270 30 300" in " ".join(out.split())


def test_a_target_of_zero_is_shown_as_zero(command):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n % 7},{3 * n}\n" for n in range(100)))
    assert "from 0 to 297," in command("inspect", "t.csv", "--target", "y").out
