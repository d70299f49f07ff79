import errno
import os
import re
import subprocess
import sys
import tempfile

import pytest

from gpu_anomaly.utils.files import atomic_write, create_scratch_directory

WRITER_SCRIPT = """
import runpy, sys
files = runpy.run_path(sys.argv[1])
scratch, output = files["create_scratch_directory"](), files["atomic_write"](sys.argv[2])
with scratch as directory, output as file:
    (directory / "rows").write_text("1")
    print(flush=True)
    input()
"""


@pytest.fixture
def directories(tmp_path, monkeypatch):
    for name in ("out", "temp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "out", tmp_path / "temp"


def test_stale_temporary_paths_are_removed_and_locked_ones_are_kept(directories):
    def write_and_count_entries():
        with atomic_write(directories[0] / "other"):
            pass
        (directories[0] / "other").unlink()
        return [len(os.listdir(directory)) for directory in directories]

    module_path = sys.modules[atomic_write.__module__].__file__
    command = [sys.executable, "-c", WRITER_SCRIPT, module_path, directories[0] / "scores"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert write_and_count_entries() == [1, 1]
        process.kill()
    assert write_and_count_entries() == [0, 0]


def test_disk_full_error_names_the_directory_and_preserves_the_target(directories):
    output_directory, temporary_directory = directories
    (output_directory / "scores").write_text("old")
    disk_full_error = OSError(errno.ENOSPC, "No space left on device")
    with (
        pytest.raises(OSError, match=f"{re.escape(str(output_directory))} is full"),
        create_scratch_directory(),
        atomic_write(output_directory / "scores"),
    ):
        raise disk_full_error
    with (
        pytest.raises(OSError, match=f"{re.escape(str(temporary_directory))} is full.*TMPDIR"),
        create_scratch_directory(),
    ):
        raise disk_full_error
    assert [path.read_text() for path in output_directory.iterdir()] == ["old"]
    assert not os.listdir(temporary_directory)
