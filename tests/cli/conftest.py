import pytest


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPU_ANOMALY_TRACEBACK", raising=False)


@pytest.fixture
def small_batches(monkeypatch):
    """Split small files into many batches, with their last rows outside the sniffed head."""
    monkeypatch.setattr("gpu_anomaly.io.source.BATCH_BYTES", 700)
    monkeypatch.setattr("gpu_anomaly.io.layout.text._HEAD_BYTES", 1500)
