"""SIGKILL at seeded moments. JAXNET_KILLS sets how many."""

import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest

from jaxnet import nn
from jaxnet.cli import main, networks, runs

KILLS = int(os.environ.get("JAXNET_KILLS", "5"))
PATIENCE = 300  # seconds


def wait_for(condition, process, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.is_alive(), "the run ended before it was killed"
        assert time.monotonic() < deadline
        time.sleep(pause)


def freeze_inside_a_save(process, folder):
    """Stop the process at a moment when a checkpoint is half written."""
    while True:
        wait_for(lambda: unfinished(folder), process, pause=0.001)
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(0.05)
        if unfinished(folder):
            return
        os.kill(process.pid, signal.SIGCONT)


def unfinished(folder):
    return list(folder.glob("checkpoints/*.tmp"))


def saved_step(folder):
    return max((int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.safetensors")), default=0)


@pytest.fixture
def processes(tmp_path, monkeypatch):
    """Each start is a process of its own, forked from one that has done the slow imports and nothing else."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    processes = multiprocessing.get_context("forkserver")
    slow = ["jaxnet.cli.choosing", "jaxnet.cli.training", "jaxnet.training.sweeps.sweeping", "matplotlib.figure"]
    processes.set_forkserver_preload(["pytest", *slow])
    return processes


@pytest.mark.slow
def test_a_killed_run_ends_on_the_weights_of_an_unbroken_one(tmp_path, processes):
    rng, data = random.Random(0), np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=data.integers(0, 256, (100, 8, 8), np.uint8), y=data.integers(0, 3, 100))
    folder = tmp_path / "killed"

    def start(out, *flags):
        recipe = ["--model", "cnn", "--batch-size", "6", "--epochs", str(2 * KILLS + 5), "--device", "cpu"]
        process = processes.Process(
            target=main, args=(["train", str(tmp_path / "data.npz"), *recipe, "--out", str(out), *flags],), daemon=True
        )
        process.start()
        return process

    def finish(out):
        process = start(out)
        process.join(PATIENCE)
        assert process.exitcode == 0
        return (out / "model.safetensors").read_bytes()

    expected = finish(tmp_path / "unbroken")
    run = runs.TrainedModel.open(tmp_path / "unbroken")
    model = repr(networks.build("cnn", run.encoding))
    assert nn.Dropout.__name__ in model
    assert nn.BatchNorm.__name__ in model

    for kill in range(KILLS):
        process = start(folder, "--save-every", "0")
        if kill % 5 == 3:  # while it starts, or reads a checkpoint
            time.sleep(rng.uniform(0, 0.5))
        else:
            goal = saved_step(folder) + rng.randint(1, 6)
            wait_for(lambda goal=goal: saved_step(folder) >= goal, process)
            if kill % 2:
                time.sleep(rng.uniform(0, 0.02))
            else:
                freeze_inside_a_save(process, folder)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert not (folder / "model.safetensors").exists()
    assert finish(folder) == expected
    assert not unfinished(folder)


@pytest.mark.slow
def test_a_stopped_ensemble_ends_on_the_weights_of_an_unbroken_one(tmp_path, processes):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n / 7},{np.sin(n / 9)}\n" for n in range(100)))

    def start(out, *flags):
        flags = ["--target", "y", "--epochs", "15", "--device", "cpu", "--out", str(tmp_path / out), *flags]
        process = processes.Process(target=main, args=(["train", str(tmp_path / "t.csv"), *flags],), daemon=True)
        process.start()
        return process

    def saves():
        return set(tmp_path.glob("killed/checkpoints/*/step-*.safetensors"))

    for number in (signal.SIGKILL, signal.SIGTERM):
        before, process = saves(), start("killed", "--save-every", "0")
        wait_for(lambda before=before: saves() - before, process)
        os.kill(process.pid, number)
        process.join(PATIENCE)
        assert not (tmp_path / "killed/model.safetensors").exists()
    for out in ("killed", "unbroken"):
        start(out).join(PATIENCE)
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("killed", "unbroken")}) == 1
