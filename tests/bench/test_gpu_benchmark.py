"""Run `python -m bench.gpu` under the emulator, in a minimal environment. Timings are ignored."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest

from bench import gpu
from bench.gpu_machine_code import find_kernels

ROOT = Path(__file__).parents[2]
GPU_IMAGE_PACKAGES = "narwhals numba pandas pyarrow pytest pytest-timeout scikit-learn"

# Imported as CuPy. Its covariance is wrong for 768 columns, so that one benchmark fails.
FAKE_CUPY_MODULE = """
import os
from pathlib import Path
import pytest
from tests.emulator import install_emulator

emulator = install_emulator(pytest.MonkeyPatch(), Path({directory!r}))
cov = emulator.cov
emulator.cov = lambda X, **options: cov(X, **options) * (2.0 if X.shape[1] == 768 else 1.0)
if os.environ.get("CUPY_CACHE_IN_MEMORY"):
    print("disk cache disabled")
"""


def link_packages(names, directory):
    """Symlink the distributions `names` and their transitive requirements into `directory`."""
    for name in names:
        try:
            package = distribution(name)
        except PackageNotFoundError:  # required on another platform
            continue
        for top_level_name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (directory / top_level_name).exists():
                (directory / top_level_name).symlink_to(package.locate_file(top_level_name))
        required = [line for line in package.requires or [] if "extra" not in line]
        link_packages([re.match(r"[\w.-]+", line)[0] for line in required], directory)


@pytest.fixture
def minimal_python(emulator, build_directory, tmp_path):
    venv.create(tmp_path / "minimal", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "minimal"}))
    link_packages([*GPU_IMAGE_PACKAGES.split(), "array-api-strict"], packages)
    assert not list(packages.glob("array_api_compat*")) + list(packages.glob("dask*"))
    (packages / "cupy.py").write_text(FAKE_CUPY_MODULE.format(directory=str(build_directory)))
    return tmp_path / "minimal/bin/python"


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_command_saves_results_and_continues_after_failure(minimal_python, tmp_path):
    sanitizer = minimal_python.with_name("compute-sanitizer")
    sanitizer.write_text('#!/bin/sh\necho "$@"\ntest "$2" = memcheck\n')
    sanitizer.chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if "GPU_ANOMALY" not in name}
    environment |= {
        "PATH": f"{minimal_python.parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    command = [minimal_python, "-m", "bench.gpu", "--quick", "--out", tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, ""), result.stdout

    saved = {file.name: file.read_text() for file in (tmp_path / "out").iterdir()}
    results = json.loads(saved["gpu.json"])
    assert "3 passed" in saved["gpu-tests.log"], saved["gpu-tests.log"]
    assert "test_tables_on_gpus" not in saved["gpu-tests.log"]  # not skipped when Polars is absent
    for expected_text in ("-m gpu", "--no-gpu-pool", "-p no:benchmark"):
        assert expected_text in saved["gpu-memcheck.log"]
    assert (
        "disk cache disabled" in saved["gpu-benchmark.log"]
    )  # the startup cost includes compiling
    assert list(results["checks"].values()) == ["passed", "passed", "failed", "failed"]
    assert [name for name, is_finished in results["benchmarks"].items() if not is_finished] == [
        "fit-768"
    ]
    assert "Not equal" in saved["gpu-benchmark.log"]  # the fake's wrong covariance
    assert list(results["benchmarks"])[-1] == "nearest-many"
    assert saved["gpu.md"].startswith("Emulator")
    for expected_text in (
        "fit-768 did not finish",
        "GpuCosts(startup_ns=",
        "x 768 |",
        "generated pixels",
    ):
        assert expected_text in saved["gpu.md"]
    for job in ("with 4 categories", "3% missing", "`detect`", "`Monitor`", "mixture scores"):
        assert job in saved["gpu.md"]
    assert "missed" not in saved["gpu.md"]


def test_stage_is_killed_on_timeout_and_keeps_its_output(tmp_path):
    command = [shutil.which("sh"), "-c", "echo started; sleep 60"]
    assert gpu.run_stage(command, tmp_path / "log", time.monotonic() + 1) == "timed out"
    assert (tmp_path / "log").read_text() == "started\n"


def test_sanitizer_pattern_matches_every_kernel():
    names = [name for names in find_kernels().values() for name in names]
    assert names and all(re.search(gpu.KERNEL_NAME_PATTERN, name) for name in names)


def test_sanitizer_test_paths_exist():
    assert all((ROOT / path).exists() for path in gpu.KERNEL_TESTS)


def test_command_fails_without_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr("gpu_anomaly.utils.devices._diagnose_cupy", lambda: "there is no driver")
    monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(tmp_path)])
    assert gpu.main(0) == "This needs a GPU, but there is no driver."
