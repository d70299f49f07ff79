"""Loading must not depend on which modules the process has already imported."""

import subprocess
import sys
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"

# A fork of a process that has imported only third-party libraries is equivalent to a new
# interpreter, and saves a second of imports for each fixture.
LOAD_EACH_IN_A_FORK = """
import gc, multiprocessing, sys
import pandas, pyarrow.compute, sklearn.base, sklearn.utils.metaestimators
import array_api_compat, scipy.optimize, scipy.spatial, scipy.special

gc.freeze()  # A collection in a fork would copy every page of these modules.

def load_fixture(path):
    assert "gpu_anomaly" not in sys.modules
    import gpu_anomaly
    print(type(gpu_anomaly.load(path)).__name__, flush=True)

for path in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=load_fixture, args=(path,))
    process.start()
    process.join()
    assert process.exitcode == 0, path
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.slow
def test_every_fixture_loads_in_a_fresh_process():
    paths = sorted(FIXTURES.glob("format-*/*.npz"))
    result = subprocess.run(
        [sys.executable, "-c", LOAD_EACH_IN_A_FORK, *paths], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.split()) == len(paths) > 40


def test_info_describes_a_model_with_keys():
    command = [sys.executable, "-m", "gpu_anomaly", "info", FIXTURES / "format-3/keys.npz"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "card_id" in result.stdout


def test_loading_a_matrix_model_imports_no_table_library():
    code = (
        "import sys; from gpu_anomaly.persistence import model_file;"
        "model_file.read_model_file(sys.argv[1]);"
        "print(*{'numba', 'pandas', 'pyarrow', 'scipy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, FIXTURES / "format-3/full.npz"]
    assert subprocess.check_output(command, text=True).split() == []
