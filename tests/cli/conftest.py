from dataclasses import dataclass

import numpy as np
import pytest

from jaxnet.cli import hardware, main, pictures
from jaxnet.datasets import named


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run `jaxnet` in this process, in an empty folder, with no downloads and no change to JAX's settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hardware, "_use_compilation_cache", lambda: None)
    monkeypatch.setattr(named, "cache_folder", lambda: tmp_path / "cache")
    for name, download in named.DOWNLOADS.items():
        monkeypatch.setitem(named.DOWNLOADS, name, named.Download((), download.files))

    def run(*arguments, fails=False):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert bool(outcome.status) == fails, outcome.err
        return outcome

    return run


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(pictures, "draw", lambda *_: None)


@pytest.fixture
def blobs(tmp_path):
    """An .npz file of three classes that lie far apart, and far from zero."""
    y = np.arange(200) % 3
    np.savez(tmp_path / "blobs.npz", x=1000 + 8 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(200, 3)), y=y)
    return tmp_path / "blobs.npz"
