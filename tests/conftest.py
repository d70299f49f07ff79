import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpu_anomaly.utils import devices
from tests.helpers import DETECTORS, require_tool

# Test inputs are too small to select a fused kernel. test_dispatch.py and
# test_contract_with_default_kernels.py test the default setting.
os.environ.setdefault("GPU_ANOMALY_KERNELS", "fused")

SLOW_TEST_FILES = [
    "detectors/test_hard_inputs.py",
    # These share no Numba kernel with the first file, so that the workers do not both compile it.
    "io/layout/test_detection.py",
    "utils/test_devices.py",
    # The remainder, roughly by decreasing duration.
    "kernels/test_table_kernels.py",
    "kernels/test_kernels.py",
    "detectors/test_monitor.py",
    "execution/test_dask.py",
    "cli/test_reading.py",
    "detectors/test_contract.py",
    "kernels/test_cuda_source.py",
    "test_docs.py",
    "utils/test_interop.py",
    "execution/test_cluster.py",
    "bench/test_gpu_benchmark.py",
    "io/test_workers.py",
]
"""The files that pytest-xdist starts first, so that no worker ends with a long one."""

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=20,
        phases=[Phase.explicit, Phase.generate],  # shrinking a table takes minutes
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-gpu-pool",
        action="store_true",
        help="for memcheck: CuPy's pool rounds and splits blocks, which hides overruns",
    )


def pytest_configure(config):
    config.option.loadscopereorder = False  # pytest-xdist would sort the files by test count
    if config.option.markexpr == "gpu" and config.args_source is config.ArgsSource.TESTPATHS:
        config.args[:] = ["tests"]  # no doctest needs a GPU, and some need Arrow
    if config.option.markexpr == "gpu" and not config.option.collectonly and devices.diagnose_gpu():
        pytest.exit(f"The GPU tests need a GPU, but {devices.diagnose_gpu()}.", returncode=1)
    if config.option.no_gpu_pool:
        pytest.importorskip("cupy").cuda.set_allocator(None)


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, ignore the directories whose conftest.py may import a missing package."""
    ignored_names = {"cli", "io", "persistence"}  # They have no GPU tests.
    if config.option.markexpr == "gpu":
        if not (find_spec("pandas") and find_spec("pyarrow")):
            ignored_names.add("monitoring")
        if collection_path.name in ignored_names:
            return True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Under `-m gpu`, skip a test module that imports a missing third-party package."""
    report = yield
    missing_module = re.search(
        r"ModuleNotFoundError: (?!.*'(gpu_an|tests|bench)).*", str(report.longrepr)
    )
    if report.failed and missing_module and collector.config.option.markexpr == "gpu":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing_module[0])
    return report


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOW_TEST_FILES)}
        items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and devices.diagnose_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("GPU_ANOMALY_DATA"):
        pytest.skip("GPU_ANOMALY_DATA is not set")
    return Path(os.environ["GPU_ANOMALY_DATA"]).resolve()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["python", "command line"])
def driver(request, tmp_path):
    """An object that fits and scores frames, through the Python API or the command line."""
    from tests.inference.helpers import CliDriver, PythonApiDriver  # a GPU machine may lack pandas

    return PythonApiDriver() if request.param == "python" else CliDriver(tmp_path)


@pytest.fixture(params=DETECTORS)
def make(request):
    """The factory of each detector."""
    return DETECTORS[request.param]


@pytest.fixture(params=["numpy", "portable", "strict", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request, monkeypatch):
    """A backend. `put` copies an array to its device. `get` asserts the device and copies back."""
    if request.param == "portable":
        monkeypatch.setenv("GPU_ANOMALY_KERNELS", "portable")
    device = devices.CPU
    if request.param == "strict":
        strict = pytest.importorskip("array_api_strict")
        device = devices.get_device(strict.empty(0, device=strict.Device("device1")))
    elif request.param == "emulator":
        request.getfixturevalue("emulator")
    if request.param in ("cupy", "emulator"):
        device = devices.get_gpu()

    def get(array):
        assert devices.get_device(array) is device
        return device.get(array)

    return SimpleNamespace(name=request.param, device=device, put=device.put, get=get)


@pytest.fixture(scope="session")
def build_directory(request, tmp_path_factory):
    """The directory of the emulator's compiled kernels, which pytest-xdist's workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        base_directory = base_directory.parent
    (base_directory / "kernels").mkdir(exist_ok=True)
    return base_directory / "kernels"


@pytest.fixture
def emulator(monkeypatch, build_directory):
    """A `FakeCupy` with two emulated GPUs, installed as the `cupy` module."""
    require_tool(shutil.which("g++") and sys.platform == "linux", "g++ on Linux")
    pytest.importorskip("array_api_strict")
    from tests.emulator import install_emulator

    return install_emulator(monkeypatch, build_directory)
