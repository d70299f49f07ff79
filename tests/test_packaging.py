"""Tests of the wheel, and the checks of docker/ that need no container engine."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conftest import SLOW_TEST_FILES
from tests.helpers import require_tool

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# `sys.modules[name] = None` is not equivalent to an absent package: importing a submodule then
# raises an error for the submodule, which Python 3.15's traceback module fails to format.
PYTEST_WITHOUT_PACKAGES = """
import sys
from importlib.machinery import PathFinder

class FilteredPathFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {packages} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = FilteredPathFinder
assert not sys.modules.keys() & {packages}
import pytest
sys.exit(pytest.main())
"""


@pytest.mark.slow
def test_wheel_built_from_docker_context_works_outside_checkout(tmp_path):
    require_tool(find_spec("build") and find_spec("setuptools"), "build and setuptools")
    source = tmp_path / "src"
    source.mkdir()
    for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packaged_files = {name for name in wheel.namelist() if name.startswith("gpu_anomaly/")}
    files = (path for path in (ROOT / "gpu_anomaly").rglob("*") if path.is_file())
    assert packaged_files == {
        path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts
    }
    code = (
        "import gpu_anomaly as g, gpu_anomaly.kernels.cuda.launch as c;"
        "print(g.__file__, 'THREADS =' in c.read_source('mixture.cu'),"
        "g.VorNSA(self_radius=0.1).fit([[0, 0], [1, 1]]).predict([[0, 0], [0, 1]]))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert output == f"{tmp_path}/site/gpu_anomaly/__init__.py True [0 1]\n"


def test_images_run_as_non_root_and_install_declared_extras():
    extras = PROJECT["optional-dependencies"]
    stages = DOCKERFILE.split("\nFROM base AS ")[1:]
    assert [stage.split()[0] for stage in stages] == ["cpu", "cuda"]
    assert all(re.findall(r"^USER (\w+)", stage, re.MULTILINE) == ["analyst"] for stage in stages)
    assert re.search(r'pip install "/src\[(.*)\]"', stages[1])[1] in extras


def test_compose_publishes_on_loopback_only():
    yaml = pytest.importorskip("yaml")
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert len(ports) == 2
    assert all(port.startswith("127.0.0.1:") for port in ports)
    for service in services.values():
        assert "network_mode" not in service
        build = service["build"]
        assert (ROOT / "docker" / build["context"] / build["dockerfile"]).exists()


@pytest.mark.slow
def test_gpu_tests_collect_without_optional_packages_and_fail_without_gpu():
    absent_packages = (
        "cupy dask distributed hypothesis array_api_strict typer rich pyarrow matplotlib yaml"
    )
    code = PYTEST_WITHOUT_PACKAGES.format(packages=absent_packages.split())
    command = [sys.executable, "-c", code, "-q", "-m", "gpu"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = partial(subprocess.run, cwd=ROOT, env=environment, capture_output=True, text=True)
    collection_result, run_result = run([*command, "--collect-only"]), run(command)
    assert collection_result.returncode == 0, collection_result.stdout[-3000:]
    assert "test_gpu.py::test_two_devices" in collection_result.stdout
    assert run_result.returncode == 1
    assert "need a GPU" in run_result.stderr


def test_python_version_is_consistent():
    version = (ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"] == f">={version}"
    assert f"\nFROM python:{version}-slim" in DOCKERFILE


def test_paths_in_ci_script_makefile_and_schedule_exist():
    makefile = (ROOT / "Makefile").read_text()
    scripts = makefile + (ROOT / ".ci/run").read_text()
    paths = [f"tests/{name}" for name in SLOW_TEST_FILES]
    for pattern in re.findall(r"\s((?:tests|docker|\.ci)/\S+)", scripts):
        prefix, _, remainder = pattern.partition("{")
        alternatives, _, suffix = remainder.partition("}")
        paths += [prefix + alternative + suffix for alternative in alternatives.split(",")]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for name in re.search(r"^BENCHES := (.*)", makefile, re.MULTILINE)[1].split():
        assert find_spec(f"bench.{name}"), name
