"""URLs work wherever paths do. The tests use an S3 server on loopback."""

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from gpu_anomaly import load
from gpu_anomaly.io import read_table, score_table
from gpu_anomaly.utils.filesystem import parse_location
from tests.cli.helpers import read_column, run_cli
from tests.helpers import require_tool
from tests.io.store import (
    ACCESS_KEY,
    BUCKET,
    READ_ONLY_ACCESS_KEY,
    READ_ONLY_SECRET_KEY,
    SECRET_KEY,
    run_dropping_proxy,
    run_seaweedfs,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]
BUCKET_URL = f"s3://{BUCKET}"


@pytest.fixture(scope="module")
def server(tmp_path_factory, frame_and_model):
    """Start the server with the host's AWS settings cleared, so that only loopback is contacted."""
    require_tool(shutil.which("weed"), "SeaweedFS")
    directory = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", str(directory / "none"))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(directory / "none"))
        with run_seaweedfs(directory) as (port, filesystem):
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
            patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            frame, model = frame_and_model
            frame.to_parquet(f"{BUCKET}/hive", filesystem=filesystem, partition_cols=["site"])
            for name in ("rows.csv", "rows.csv.gz"):
                with filesystem.open_output_stream(f"{BUCKET}/{name}") as file:
                    file.write(frame.to_csv(index=False).encode())
            model.save(f"{BUCKET_URL}/model")
            yield port, filesystem


def read_object(filesystem, key):
    with filesystem.open_input_file(f"{BUCKET}/{key}") as file:
        return file.read()


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "hive", "hive/site=*/*.parque?"])
def test_tables_and_models_are_read_from_s3(server, frame_and_model, name):
    frame, model = frame_and_model
    run_cli("score", f"{BUCKET_URL}/model", f"{BUCKET_URL}/{name}", "-o", "out.csv")
    assert_allclose(read_column("out.csv"), model.decision_function(frame))


def test_results_are_written_to_s3_without_credentials(server, frame_and_model, monkeypatch):
    port, filesystem = server
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not this one")

    def make_url(key):
        return f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}/{key}?endpoint_override=http://127.0.0.1:{port}"

    results = [
        run_cli(
            "fit",
            make_url("hive"),
            "-o",
            make_url("m.npz"),
            "--label",
            "fault",
            "--detector",
            "gaussian",
        ),
        run_cli(
            "score",
            make_url("m.npz"),
            make_url("hive"),
            "-o",
            make_url("o.parquet"),
            "--report",
            make_url("r.html"),
        ),
        run_cli("score", make_url("m.npz"), make_url("rows.csv"), "-o", make_url("directory/")),
        run_cli("info", make_url("m.npz")),
        run_cli("info", make_url("rows.csv"), fails=True),
        run_cli("fit", make_url("hive"), "-o", make_url("rows.csv"), fails=True),
        run_cli(
            "score",
            make_url("m.npz"),
            make_url("hive"),
            "-o",
            make_url("hive/in.parquet"),
            fails=True,
        ),
    ]
    assert f"Wrote {BUCKET_URL}/o.parquet" in results[1].out
    assert all("would overwrite" in result.err for result in results[-2:])
    texts = [
        *map(str, results),
        repr(read_table(make_url("hive"))),
        read_object(filesystem, "r.html").decode(),
    ]
    texts.append(str(read_object(filesystem, "m.npz").replace(b"\0", b"")))
    assert not any(
        secret in text
        for text in texts
        for secret in (ACCESS_KEY, SECRET_KEY, quote(SECRET_KEY, safe=""))
    )
    for key in ("o.parquet", "directory"):
        actual = pq.read_table(f"{BUCKET}/{key}", filesystem=filesystem)["anomaly_score"]
        assert_allclose(actual, frame_and_model[1].decision_function(frame_and_model[0]))


def test_workers_read_from_and_write_to_s3(server, frame_and_model, client):
    frame, model = frame_and_model
    for name, rows in (("hive", frame), ("hive/site=east", frame[frame.site == "east"])):
        score_table(
            model, read_table(f"{BUCKET_URL}/{name}", client=client), f"{BUCKET_URL}/scored/"
        )
        actual = pd.read_parquet(f"{BUCKET}/scored", filesystem=server[1])
        assert_allclose(actual["anomaly_score"], model.decision_function(rows))
    table = read_table(f"{BUCKET_URL}/rows.csv", client=client)
    score_table(model, table, f"{BUCKET_URL}/scored")
    assert (
        len(parse_location(f"{BUCKET_URL}/scored").list_files())
        == len(table.read_plan.tasks) + 1
        > 3
    )
    assert read_table(f"{BUCKET_URL}/scored").count_normal_rows() == len(frame)


@pytest.mark.parametrize(
    ("input_path", "output", "message"),
    [
        ("s3://nowhere/rows.csv", "out.csv", "s3://nowhere/rows.csv: its bucket does not exist"),
        (f"{BUCKET_URL}/rows.csv", "s3://nowhere/out/", "its bucket does not exist"),
        (f"{BUCKET_URL}/absent.csv", "out.csv", "absent.csv does not exist"),
        (f"s3://{ACCESS_KEY}:wrong-secret@{BUCKET}/rows.csv", "out.csv", "access was denied"),
        (
            f"{BUCKET_URL}/rows.csv",
            f"s3://{READ_ONLY_ACCESS_KEY}:{READ_ONLY_SECRET_KEY}@{BUCKET}/o.csv",
            "access was denied",
        ),
        (f"s3://{ACCESS_KEY}:wrong-secret@{BUCKET}/rows.csv?invalid=%", "out.csv", "Cannot access"),
    ],
)
def test_s3_errors_state_the_cause(server, input_path, output, message):
    stderr = run_cli("score", f"{BUCKET_URL}/model", input_path, "-o", output, fails=True).err
    assert message in stderr
    assert "wrong-secret" not in stderr
    assert READ_ONLY_SECRET_KEY not in stderr


def test_dropped_connection_leaves_no_object(server, frame_and_model):
    frame, model = frame_and_model
    frame.to_csv("rows.csv", index=False)

    def score_through_proxy(direction):
        with run_dropping_proxy(server[0], byte_limit=25_000) as port:
            proxy_query = f"?endpoint_override=http://127.0.0.1:{port}"
            data = f"{BUCKET_URL}/rows.csv{proxy_query}" if direction == "reading" else "rows.csv"
            with pytest.raises(OSError, match="the connection to the store failed or was dropped"):
                score_table(model, read_table(data), f"{BUCKET_URL}/dropped.csv{proxy_query}")

    # Run concurrently, because Arrow retries for several seconds.
    with ThreadPoolExecutor() as executor:
        list(executor.map(score_through_proxy, ["reading", "writing"]))
    assert not parse_location(f"{BUCKET_URL}/dropped.csv").exists()


@pytest.mark.parametrize(("setting", "expected"), [(None, "true"), ("false", "false")])
def test_metadata_service_is_disabled_by_default(monkeypatch, setting, expected):
    """Arrow's file system is mocked, so no connection is made."""

    class OfflineFileSystem:
        def from_uri(uri):
            raise OSError(os.environ.get("AWS_EC2_METADATA_DISABLED"))

    monkeypatch.setattr("pyarrow.fs.FileSystem", OfflineFileSystem)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", setting or "")
    if setting is None:
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    with pytest.raises(OSError, match=rf"\({expected}\)"):
        load("s3://never-connected/model")


def test_file_scheme_works_and_other_schemes_are_rejected(frame_and_model):
    frame_and_model[1].save(Path("a model").absolute().as_uri())
    assert load("a model").threshold_ == frame_and_model[1].threshold_
    with pytest.raises(ValueError, match="ftp:// URLs are not supported") as error_info:
        read_table("ftp://me:hidden@127.0.0.1/rows.csv")
    assert "hidden" not in str(error_info.value)
    assert str(parse_location(Path("s3://me:a@b@bucket/x@y.csv"))) == "s3://bucket/x@y.csv"


def test_model_round_trips_through_a_file_object(frame_and_model):
    frame, model = frame_and_model
    model.save(buffer := io.BytesIO())
    buffer.seek(0)
    assert_allclose(load(buffer).decision_function(frame), model.decision_function(frame))
    assert not buffer.closed
    with pytest.raises(ValueError, match="not a gpu_anomaly model"):
        load(io.BytesIO(b"a,b"))
    with pytest.raises(TypeError, match="binary mode"):
        model.save(io.StringIO())
