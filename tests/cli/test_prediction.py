import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxnet.cli.prediction import likeliest

pytestmark = pytest.mark.usefixtures("no_pictures")


def rows_of(outcome):
    return list(csv.DictReader(io.StringIO(outcome.out)))


def test_a_folder_of_images_from_training_to_prediction(command):
    colours = {"=1+1": (250, 0, 0), 'blue, "dark"': (0, 0, 150)}
    for name, colour in colours.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(20):
            Image.new("RGB", (9 + number, 12), colour).save(f"photos/{name}/{number}.png")
    command("train", "photos", "--size", 4, "--model", "linear", "--out", "run")
    shutil.move("run", "moved")
    assert "test part of photos: 8 examples" in command("evaluate", "moved", "photos").out
    Image.new("RGBA", (99, 50), (240, 9, 9, 255)).save("@new.png")
    np.save("blue.npy", np.full((2, 4, 4, 3), (0, 0, 150)))
    rows = rows_of(command("predict", "moved", "@new.png", "blue.npy"))
    assert [(row["file"], row["row"], row["class"]) for row in rows] == [
        ("'@new.png", "", "'=1+1"),
        ("blue.npy", "1", 'blue, "dark"'),
        ("blue.npy", "2", 'blue, "dark"'),
    ]
    assert all(0.5 < float(row["probability"]) <= 1 for row in rows)
    np.save("scaled.npy", np.zeros((2, 4, 4, 3)))
    assert (
        "scaled.npy: each example must have whole pixels" in command("predict", "moved", "scaled.npy", fails=True).err
    )
    assert "not trained on text" in command("sample", "moved", fails=True).err


def test_regression_is_in_the_targets_units(command):
    areas = np.arange(20, 220)
    rents = 5000 + 30 * areas + 100 * (-1) ** (areas // 3)
    Path("flats.csv").write_text("area,rent\n" + "".join(f"{a},{r}\n" for a, r in zip(areas, rents, strict=True)))
    command("train", "flats.csv", "--target", "Rent", "--model", "linear", "--out", "run")
    rmse = json.loads(Path("run/metrics.json").read_text())["test_rmse"]
    assert rmse == pytest.approx(100, rel=0.1)
    assert f"test_rmse {rmse:.4f}" in command("evaluate", "run", "flats.csv").out
    Path("new.csv").write_text("note;AREA;rent\nx;100,5;9000\ny;50;6000\n")
    predicted = np.array([float(row["prediction"]) for row in rows_of(command("predict", "run", "new.csv"))])
    np.testing.assert_allclose(predicted, [8015, 6500], atol=30)
    out = command("evaluate", "run", "new.csv").out
    assert "All of new.csv: 2 examples" in out
    assert float(out.split()[-1]) == pytest.approx(np.sqrt(np.mean((predicted - [9000, 6000]) ** 2)), rel=1e-4)


def test_probabilities():
    labels, chances = likeliest(np.log([[1.0, 3.0], [9.0, 1.0]]) + 500)
    np.testing.assert_allclose([labels, chances], [[1, 0], [0.75, 0.9]])
    np.testing.assert_allclose(likeliest(np.log([[3.0], [1 / 9]])), [labels, chances])
