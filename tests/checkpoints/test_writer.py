"""Frozen weights that are stored once, saves beside training, and the memory that files take."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxnet as jn
from jaxnet.checkpoints import storage, writer

PARAMS = {"body": np.float32([[1, 2, 3], [4, 5, 6]]) / 4, "head": np.float32([1, -1, 2])}
BATCHES = [np.float32([[1, 2], [0, 1]]), np.float32([[-1, 1], [2, 0]])]


def loss(params, x):
    return jnp.square(x @ params["body"] @ params["head"]).mean()


def fit(folder, epochs, optimizer=None, freeze="body", **options):
    options |= {"epochs": epochs, "freeze": freeze, "checkpoint": folder, "progress": False}
    return jn.fit(loss, PARAMS, optimizer or optax.adam(0.1), BATCHES, **options)[0]


def holders(folder, name):
    return [path.name[:6] for path in folder.glob("*.safetensors") if name in safetensors.numpy.load_file(path)]


def test_frozen_weights_are_stored_once_and_every_checkpoint_is_whole(same, tmp_path):
    folder = jn.Checkpoints(tmp_path / "run", every_seconds=0)
    fit(folder, 1)
    (frozen,) = folder.folder.glob("frozen-*")
    state = fit(folder, 3)
    same(state, fit(None, 3))
    assert holders(folder.folder, "params/body") == ["frozen"] and frozen.exists()
    same(jn.load(folder.latest(), like=state), state)
    same(jn.load(folder.best())["params"]["body"], PARAMS["body"])

    jn.consolidate(folder.latest(), tmp_path / "whole")
    same(safetensors.numpy.load_file(tmp_path / "whole")["params/body"], PARAMS["body"])
    same(jn.load(tmp_path / "whole", like=state), state)

    frozen.write_bytes(frozen.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match=f"{frozen.name} is .*damaged"):
        jn.consolidate(folder.latest(), tmp_path / "other")
    assert not (tmp_path / "other").exists()
    with pytest.raises(FileNotFoundError, match=f"needs {frozen.name} beside it"):
        jn.load(shutil.copy(folder.latest(), tmp_path))


@pytest.mark.slow
def test_weights_that_thawed_and_froze_again_are_stored_anew(same, tmp_path):
    folder = jn.Checkpoints(tmp_path, keep=1, identity={})
    run = partial(fit, folder, optimizer=optax.sgd(0.01))
    states = [run(epochs, freeze=freeze) for epochs, freeze in enumerate(["body", (), "body", "body"], 1)]
    assert not np.array_equal(states[1].params["body"], PARAMS["body"])
    same(jn.load(folder.latest())["params"]["body"], states[1].params["body"])
    same(states[3].params["body"], states[1].params["body"])
    assert len(list(tmp_path.glob("frozen-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), [(2, "adam"), (2, "adagrad"), (3, "adam")])
def test_a_stored_folder_with_frozen_weights_opens_and_resumes(same, tmp_path, version, name):
    """Each was written with two epochs. In format 2, AdaGrad kept whole moments for frozen weights."""
    folder = shutil.copytree(Path(__file__).parent / f"fixtures/frozen-format-{version}/{name}", tmp_path / "run")
    run = partial(fit, optimizer=getattr(optax, name)(0.1))
    same(jn.load(jn.Checkpoints(folder).latest())["params"], run(None, 2).params, 1e-6)
    with pytest.raises(ValueError, match="its optimiser is"):
        fit(folder, 3, getattr(optax, name)(0.2))
    reported = []
    same(run(folder, 3, callbacks=[lambda _, report: reported.append(report["step"])]), run(None, 3), 1e-6)
    assert reported == [6]
    assert "params/body" not in safetensors.numpy.load_file(jn.Checkpoints(folder).latest())
    same(run(folder, 4), run(None, 4), 1e-6)


@pytest.mark.slow
def test_a_large_state_resumes_from_whole_frozen_moments_and_from_an_older_file(same, tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/frozen-format-2/adagrad", tmp_path / "run")
    run = partial(fit, optimizer=optax.adagrad(0.1))
    expected = run(None, 3)
    monkeypatch.setattr("jaxnet.training.in_place.LARGE_BYTES", 0)
    same(run(folder, 3), expected, 1e-6)
    newest = jn.Checkpoints(folder).latest()
    newest.write_bytes(newest.read_bytes()[:-1] + b"\xff")
    with pytest.warns(UserWarning, match="Going on from step-000000004"):
        same(run(folder, 3), expected, 1e-6)


def count(total, batch):
    return total + 1, {}


@pytest.fixture
def counting(tmp_path, monkeypatch):
    """Count to six, saving after every step as a large state would."""
    monkeypatch.setattr(writer, "_BACKGROUND_BYTES", 0)
    options = {"steps": 6, "every": 1, "checkpoint": jn.Checkpoints(tmp_path, 0, keep=9), "progress": False}
    return partial(jn.loop, count, 0.0, BATCHES, **options)


def test_training_goes_on_while_a_save_waits_for_the_disk(counting, tmp_path, monkeypatch):
    ready, seen = threading.Event(), []
    monkeypatch.setattr(os, "fsync", lambda _: ready.wait(30))

    def look(total, report):
        if report["step"] == 5:
            seen.extend(path.suffix for path in tmp_path.iterdir() if path.suffix)
            ready.set()

    counting(callbacks=[look])
    assert seen == [".tmp"]
    assert jn.load(tmp_path / "step-000000001.safetensors") == 1 and jn.load(jn.Checkpoints(tmp_path).latest()) == 6


def test_a_save_that_fails_in_the_background_stops_the_run(counting, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as caught:
        counting()
    assert caught.value.state >= 1
    assert not [path for path in tmp_path.iterdir() if path.suffix]


def test_metadata_is_read_without_the_tensors(tmp_path):
    jn.save(path := tmp_path / "file", np.ones(3), {"step": 1})
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert storage.read_metadata(path) == {"step": 1}
    with pytest.raises(ValueError, match="checksum"):
        jn.load(path)


MEASURING = """
import pathlib, re, sys
import jax, numpy as np, optax
import jaxnet as jn

def megabytes(name):
    return int(re.search(name + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024

def peak_of(call):
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    call()
    print(megabytes("VmHWM") - before)

def fit(data, folder):
    batches = jn.Dataset.from_arrays(data).batch(2)
    jn.fit(lambda w, x: (w * x).sum(), 0.0, optax.sgd(0.1), batches, steps=2, checkpoint=folder, progress=False)

jn.save("small", jax.numpy.ones(2)), jn.load("small")
tree = {"one": jax.numpy.ones((4096, 4096)).block_until_ready(), "strided": np.ones((4096, 4096), "f").T}
peak_of(lambda: jn.save("file", tree))
peak_of(lambda: jax.block_until_ready(jn.load("file")))
fit(np.memmap("file", np.uint8, "r", shape=(256, 4096)), "first")
peak_of(lambda: fit(np.memmap("file", np.uint8, "r", shape=(32768, 4096)), "second"))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_and_memory_maps_of_128_mib_are_not_copied(tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "text": True}
    save, load, mapped = map(float, subprocess.check_output([sys.executable, "-c", MEASURING], **options).split())
    assert save < 0.3 * 128 and load < 1.3 * 128 and mapped < 0.4 * 128


def test_reading_a_map_keeps_the_changes_that_were_made_in_memory(tmp_path):
    np.zeros(4096, np.uint8).tofile(tmp_path / "zeros")
    for mode in ("c", "r+"):
        mapped = np.memmap(tmp_path / "zeros", mode=mode)
        mapped[7] = 1
        jn.save(tmp_path / "file", mapped)
        assert mapped.sum() == jn.load(tmp_path / "file").sum() == 1
