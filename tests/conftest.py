import os
import signal
from pathlib import Path

import pytest

SHARED_DATA = os.environ.get("JAXNET_DATA")


@pytest.fixture(scope="session")
def real_data():
    """Return a function that finds a file or folder in $JAXNET_DATA, or skips the test."""

    def find(name):
        if not SHARED_DATA or not (Path(SHARED_DATA) / name).exists():
            pytest.skip(f"needs {name} in the folder that JAXNET_DATA names")
        return (Path(SHARED_DATA) / name).resolve()

    return find


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell starts background jobs with SIGINT ignored, and jaxnet would respect that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
