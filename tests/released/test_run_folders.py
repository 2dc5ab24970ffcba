"""Run folders of format 1, on a table that is now read, encoded and split in other ways.

`orders/region` is from `jaxnet train orders.csv --target region`, and `orders/release` from the flags below.
`shades` is from `jaxnet train photos --model linear --size 2`, and its best epoch was not its last.
"""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from jaxnet.cli import pictures

FLAGS = {"region": [], "release": ["--task", "multiclass", "--model", "linear", "--epochs", 3]}


@pytest.fixture(autouse=True)
def folders(command, monkeypatch):
    shutil.copytree(Path(__file__).parent / "orders", ".", dirs_exist_ok=True)
    monkeypatch.setattr(pictures, "draw", lambda *_: None)


def train(command, name, *flags, **options):
    return command("train", "orders.csv", "--target", name, *FLAGS[name], "--out", name, *flags, **options)


def stored(name, file):
    return json.loads(Path(name, file).read_bytes())


@pytest.mark.parametrize("name", ["region", pytest.param("release", marks=pytest.mark.slow)])
def test_the_command_line_that_made_a_run_gives_its_result_again(command, name):
    loss = f"test_loss {stored(name, 'metrics.json')['test_loss']:.4f}"
    out = train(command, name).out
    assert "Resuming" in out and loss in out
    assert stored(name, "config.json")["format"] == 1
    assert loss in command("evaluate", name, "orders.csv").out
    assert len(command("predict", name, "orders.csv").out.splitlines()) == 61


@pytest.mark.slow
def test_more_epochs_end_where_the_released_code_ended(command):
    train(command, "region", "--epochs", 42)
    assert stored("region", "metrics.json")["test_loss"] == pytest.approx(1.404219, abs=1e-4)


def test_other_flags_and_other_data_are_refused(command):
    assert "--drop differs" in train(command, "release", "--drop", "day", fails=True).err
    assert "--task differs" in train(command, "region", "--task", "binary", fails=True).err
    assert "--seed is 0, not 1" in train(command, "release", "--seed", 1, fails=True).err
    Path("orders.csv").write_text(Path("orders.csv").read_text().replace("1_3", "1_4", 1))
    assert "its data is not" in train(command, "release", fails=True).err


def write_photos():
    for number in range(30):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        colour = (number * 37 % 256, number * number % 256, number * 101 % 256)
        Image.new("RGB", (64 + number, 64), colour).save(f"photos/{'ab'[number % 2]}/{number}.png")


def test_a_run_on_photographs_keeps_its_model_its_size_and_its_last_weights(command):
    write_photos()
    shutil.copytree(Path(__file__).parent / "shades", "shades")
    loss = f"test_loss {stored('shades', 'metrics.json')['test_loss']:.4f}"
    out = command("train", "photos", "--out", "shades").out
    assert "Resuming" in out and loss in out and "Download" not in out
    assert loss in command("evaluate", "shades", "photos").out
    assert len(command("predict", "shades", "photos").out.splitlines()) == 31
