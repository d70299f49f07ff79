"""Kernel cache failures and forks. Each test is a script, because Numba's state is per process."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_anomaly

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires os.fork")

KERNEL_SOURCE = """
import numba
from caching import enable_disk_cache
from helper import get_value

@enable_disk_cache
@numba.njit
def compute_value():
    return get_value()
"""

CACHE_SCRIPT = """
import os, resource, shutil
from pathlib import Path

os.environ.update(NUMBA_CACHE_DIR="", XDG_CACHE_HOME=os.devnull)
import numba
numba.njit(lambda: 0)()  # initialises Numba once for all children

def check_kernel(value, expected_source, max_file_bytes=resource.RLIM_INFINITY):
    Path("helper.py").write_text(f"import numba; get_value = numba.njit(lambda: {value})")
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        from kernel import compute_value
        assert compute_value() == value
        assert ("cached" if compute_value.stats.cache_hits else "compiled") == expected_source
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

check_kernel(1, "compiled")
check_kernel(1, "cached")
check_kernel(2, "compiled", max_file_bytes=2000)  # full disk: the index fits, the code does not
check_kernel(2, "compiled")
for suffix in ("nbc", "nbi"):
    next(Path().rglob(f"*.{suffix}")).write_bytes(b"")
    check_kernel(2, "compiled")
    check_kernel(2, "cached")
shutil.rmtree("__pycache__")
Path("__pycache__").touch()  # blocks creating the directory, even for root
check_kernel(2, "compiled")
"""


def test_kernel_cache_handles_stale_corrupt_and_unwritable_files(tmp_path):
    shutil.copy(Path(gpu_anomaly.__file__).parent / "kernels/numba/caching.py", tmp_path)
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    subprocess.run(
        [sys.executable, "-B", "-c", CACHE_SCRIPT], cwd=tmp_path, check=True, timeout=300
    )


FORK_SCRIPT = """
import os, signal, threading, time
import numpy as np
from gpu_anomaly import GaussianDetector, NearestSelf
from gpu_anomaly.execution.threads import limit_blas_threads

X = np.random.default_rng(0).normal(size=(300, 3))

def fit_and_predict():
    return [model.fit(X).predict(X + 9).all() for model in (GaussianDetector(), NearestSelf())]

def fit_in_child():
    if not (child := os.fork()):
        signal.alarm(90)
        os._exit(int(not all(fit_and_predict())))
    assert os.waitpid(child, 0)[1] == 0

def fit_until_stopped():
    while not stop_event.is_set():
        fit_and_predict()
    with limit_blas_threads():
        blas_limited.set()
        time.sleep(1000)

stop_event, blas_limited = threading.Event(), threading.Event()
threading.Thread(target=fit_until_stopped, daemon=True).start()
for _ in range(4):  # the first forks coincide with imports and kernel loading
    time.sleep(0.03)
    fit_in_child()
stop_event.set()
blas_limited.wait()
fit_in_child()
"""


def test_fork_while_another_thread_fits():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True, timeout=300)
