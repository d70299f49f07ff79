"""Run the examples in the README and docs/. A comment after `print` is its expected output."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^(?:<!-- needs ([^\n]*) -->\n)?```python\n(.*?)^```", re.M | re.S)


@pytest.fixture(autouse=True)
def unset_kernel_setting(monkeypatch):
    """Run the examples as a reader would. Fused kernels would load Numba in every subprocess."""
    monkeypatch.delenv("GPU_ANOMALY_KERNELS")


def parametrize_pages(requirement):
    """Parametrize over the pages with a block that has `requirement`, or "" for none."""
    pages = [
        page for page in PAGES if requirement in dict(CODE_BLOCK_PATTERN.findall(page.read_text()))
    ]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_code_blocks(page, directory, requirement):
    """Run the blocks of `page` that have no requirement or `requirement`, as one script."""
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text())
    code = "".join(block for marker, block in blocks if marker in ("", requirement))
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    command = [sys.executable, "-c", prelude + code]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = re.findall(r"^print\(.*\)  # (.*)", code, re.M)
    assert result.stdout.splitlines()[: len(expected)] == expected
    return result


@parametrize_pages("")
@pytest.mark.slow
def test_examples(page, tmp_path, monkeypatch):
    from tests.cli.helpers import run_cli

    assert run_code_blocks(page, tmp_path, "").stderr == ""
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^gpu-anomaly (.*)", page.read_text(), re.M):
        run_cli(*shlex.split(line, comments=True))


@pytest.mark.gpu
@parametrize_pages("a GPU")
def test_gpu_examples(page, tmp_path):
    assert run_code_blocks(page, tmp_path, "a GPU").stderr == ""


@pytest.mark.gpu
@parametrize_pages("dask-cuda")
def test_multi_gpu_examples(page, tmp_path):
    pytest.importorskip("dask_cuda")
    assert int(run_code_blocks(page, tmp_path, "dask-cuda").stdout.split()[-1]) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]
