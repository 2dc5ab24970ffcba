import json
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest

FIXTURES = Path(__file__).parent / "fixtures"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def train(command, blobs, no_pictures):
    def run(*flags, data=blobs, out="run", **options):
        return command("train", data, "--model", "linear", "--epochs", 2, "--out", out, *flags, **options)

    return run


def test_a_moved_run_resumes_and_more_epochs_train_the_rest(train, blobs):
    train()
    weights = Path("run/model.safetensors").read_bytes()
    shutil.move("run", "moved")
    again = train(out="moved", data=blobs.rename("renamed.npz")).out
    assert "Resuming" in again
    assert "epoch 2 " not in again
    assert Path("moved/model.safetensors").read_bytes() == weights
    longer = train("--epochs", 3, out="moved", data="renamed.npz").out
    assert [line.split()[1] for line in longer.splitlines() if line.startswith("epoch")] == ["3"]
    assert Path("moved/model.safetensors").read_bytes() != weights
    assert json.loads(Path("moved/config.json").read_text())["epochs"] == 3
    assert json.loads(Path("moved/metrics.json").read_text())["history"]["epoch"] == [1, 2, 3]


def test_another_run_is_refused_and_nothing_changes(train, blobs):
    train()
    before = contents("run")
    arrays = dict(np.load(blobs))
    arrays["x"][0, 0] += 1
    np.savez("other.npz", **arrays)
    assert "its data is" in train(data="other.npz", fails=True).err
    assert "--seed is 0, not 1" in train("--seed", 1, fails=True).err
    assert "--optimizer is adamw, not sgd" in train("--optimizer", "sgd", fails=True).err
    assert "went further" in train("--epochs", 1, fails=True).err
    with filelock.FileLock("run/.lock"):
        assert "live run" in train("--epochs", 3, fails=True).err
    assert contents("run") == before
    shutil.rmtree("run/checkpoints")
    assert "no checkpoints" in train("--epochs", 1, fails=True).err


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "metrics.json", "checkpoints/epoch1.pt"])
def test_files_from_elsewhere_are_never_overwritten(train, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text('{"mine": 1}')
    assert name in train(fails=True).err
    assert contents("run") == {Path("run", name): b'{"mine": 1}'}


def test_a_run_that_saved_nothing_gives_way(train):
    Path("run").mkdir()
    shutil.copy(FIXTURES / "run-format-1/config.json", "run")
    assert "test_accuracy" in train().out


def test_a_run_folder_of_format_1_still_predicts(command):
    Path("new.csv").write_text("colour,length\nred,1\nblue,30\n")
    lines = command("predict", FIXTURES / "run-format-1", "new.csv").out.splitlines()
    assert [line.split(",")[2] for line in lines] == ["class", "short", "long"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", lambda content: content.replace(b'"format": 1', b'"format": 99'), "newer jaxnet"),
        ("config.json", lambda content: content[:50], "config.json is damaged"),
        ("config.json", None, "no run folder"),
        ("model.safetensors", lambda content: content[:-1], "model.safetensors"),
        ("model.safetensors", None, "finish the run"),
    ],
)
def test_a_broken_run_folder_says_what_is_wrong(command, name, change, cause):
    path = Path(shutil.copytree(FIXTURES / "run-format-1", "run"), name)
    content = path.read_bytes()
    path.unlink()
    if change:
        path.write_bytes(change(content))
    assert cause in command("evaluate", "run", "digits", fails=True).err
