"""Every Python block of the manual runs, page by page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxnet

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *fences):
    found = re.findall(r"^```([^\n]*)\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [code for fence, code in found if fence in fences]


def pages_with(fence):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, fence)]


def run(code, folder):
    (folder / "page.py").write_text("\n".join(code), "utf-8")
    result = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True, timeout=900)
    if "could not be fetched from the Hugging Face hub" in result.stderr:
        pytest.skip("needs the Hugging Face hub")
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_a_page_runs(page, tmp_path):
    run(blocks(page, "python"), tmp_path)


@pytest.mark.peers
@pytest.mark.parametrize("page", pages_with("python peers"))
def test_a_page_runs_with_its_peers(page, tmp_path):
    run(blocks(page, "python", "python peers"), tmp_path)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaxnet\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(jaxnet.__all__) - set(listed) == {"errors", "ops", "tree"}
