import json
from pathlib import Path

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.cli import pictures


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_the_default_run(command):
    out = command("train").out
    folder = Path("runs/digits-mlp-1")
    result = metrics(folder)
    assert result["test_accuracy"] >= 0.96
    assert result["train_seconds"] > 0
    for part in ("Device: ", "(8, 8, 1)", "epoch 1 ", "val_accuracy", f"test_accuracy {result['test_accuracy']:.4f}"):
        assert part in out
    for name in ("curves", "confusion", "mistakes"):
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert jn.load(folder / "model.safetensors")["params"]["head"]["bias"].shape == (10,)


def test_each_run_gets_a_new_folder_and_pictures_are_optional(command, blobs, monkeypatch):
    monkeypatch.setattr(pictures, "_figures", lambda *_: jn.errors.import_extra("matplotlib_absent", "plot"))
    for _ in range(2):
        assert ".[plot]" in command("train", blobs, "--model", "linear", "--epochs", 20).out
    assert [metrics(f"runs/blobs-linear-{number}")["test_accuracy"] for number in (1, 2)] == [1, 1]


@pytest.mark.slow
def test_penguins(command, real_data, no_pictures):
    out = command("train", real_data("tables/penguins.csv"), "--target", "species", "--out", "run").out
    assert "task multiclass" in out
    assert metrics("run")["test_accuracy"] >= 0.95


@pytest.mark.slow
def test_wine(command, real_data, no_pictures):
    table = real_data("tables/winequality-red.csv")
    command("train", table, "--target", "quality", "--task", "regression", "--epochs", 10, "--out", "run")
    assert 0.5 < metrics("run")["test_rmse"] < 0.7  # the target's own standard deviation is 0.81


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "least"), [((), 0.98), (("--model", "cnn"), 0.99)])
def test_mnist(command, real_data, no_pictures, flags, least):
    command("train", real_data("mnist"), "--out", "run", *flags)
    assert metrics("run")["test_accuracy"] >= least


def test_flags_reach_the_run(command, blobs, no_pictures):
    flags = {"model": "linear", "epochs": 2, "batch_size": 48, "learning_rate": 0.5, "optimizer": "sgd", "seed": 7}
    flags["precision"] = "bfloat16"
    command("train", blobs, "--out", "run", "--fsdp", *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items()))
    assert json.loads(Path("run/config.json").read_text()).items() >= flags.items()
    assert metrics("run")["history"]["step"] == [3, 6]  # 144 training rows
    assert metrics("run")["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere.npz"], "'nowhere.npz' does not exist"),
        (["page.npz"], "page.npz is an HTML page"),
        (["kmnist"], "Without a network, put train-images-idx3-ubyte.gz"),
        (["stray.npz"], "stray.npz holds the label 9, outside the classes 0 to 1"),
        (["same.npz"], "same.npz are of one class"),
        (["blobs.npz", "--batch-size", 0], "--batch-size"),
        (["blobs.npz", "--epochs", -1], "--epochs"),
        (["blobs.npz", "--learning-rate", "nan"], "--learning-rate must be"),
        (["blobs.npz", "--optimizer", "newton"], "adamw"),
        (["blobs.npz", "--model", "gpt"], "Choose from mlp, linear."),
        (["blobs.npz", "--out", "blobs.npz"], "is a file"),
        (["blobs.npz", "--model", "linear", "--learning-rate", 1e38], "Training stopped at step"),
    ],
)
def test_bad_input_is_one_message(command, blobs, monkeypatch, arguments, cause):
    monkeypatch.delenv("JAXNET_DATA", raising=False)
    Path("page.npz").write_text("<html></html>")
    np.savez("stray.npz", x_train=np.eye(20), y_train=np.arange(20) % 2, x_test=np.eye(20)[:1], y_test=[9])
    np.savez("same.npz", x=np.eye(20), y=np.ones(20, int))
    err = command("train", *arguments, fails=True).err
    assert cause in err
    assert err.count("Error") == 1
    assert ".state" not in err
