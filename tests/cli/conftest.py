import jax
import numpy as np
import pytest

from jaxnet.cli import pictures


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(pictures, "draw", lambda *_: None)


@pytest.fixture
def blobs(tmp_path):
    """An .npz file of three classes that lie far apart, and far from zero."""
    y = np.arange(200) % 3
    np.savez(tmp_path / "blobs.npz", x=1000 + 8 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(200, 3)), y=y)
    return tmp_path / "blobs.npz"


@pytest.fixture
def in_haste(compiled_in_haste):
    """Skip LLVM's optimisations in a slow test too, where its programs are tiny and run for a few steps."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
