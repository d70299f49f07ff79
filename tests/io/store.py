"""A SeaweedFS S3 server and a TCP proxy that drops connections. Both use loopback only."""

import json
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pyarrow import fs

LOOPBACK = "127.0.0.1"
BUCKET = "tables"
ACCESS_KEY, SECRET_KEY = "AKIAWRITER", "s3cr3t/w1th+marks"
READ_ONLY_ACCESS_KEY, READ_ONLY_SECRET_KEY = "AKIAREADER", "0nly-r3ad1ng"
_SERVICES = ("master", "volume", "filer", "s3")


def _make_identity(name, key, secret, *actions):
    keys = [{"accessKey": key, "secretKey": secret}]
    return {"name": name, "credentials": keys, "actions": actions}


def _find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def run_seaweedfs(directory):
    """Yield the server's port and a file system for it. AWS_EC2_METADATA_DISABLED must be set.

    A new server blocks writes for 15 seconds, which is not configurable.
    """
    identities = [
        _make_identity("writer", ACCESS_KEY, SECRET_KEY, "Admin", "Read", "Write", "List"),
        _make_identity("reader", READ_ONLY_ACCESS_KEY, READ_ONLY_SECRET_KEY, "Read", "List"),
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *(f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", "-master.telemetry=false"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=40", "-master.electionTimeout=300ms"),
        *("-master.heartbeatInterval=50ms", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        (directory / "log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            yield ports["s3.port"], _wait_until_ready(server, ports["s3.port"])
        finally:
            server.kill()
            for service in _SERVICES:  # The location of these sockets is not configurable.
                name = f"seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
                Path("/tmp", name).unlink(missing_ok=True)


def _wait_until_ready(server, port):
    filesystem = fs.S3FileSystem(
        access_key=ACCESS_KEY,
        secret_key=SECRET_KEY,
        region="us-east-1",
        endpoint_override=f"http://{LOOPBACK}:{port}",
        allow_bucket_creation=True,
    )
    deadline = time.monotonic() + 120
    while True:
        try:
            socket.create_connection((LOOPBACK, port)).close()
            filesystem.create_dir(BUCKET)
            with filesystem.open_output_stream(f"{BUCKET}/_ready") as file:
                file.write(b"1")
            return filesystem
        except OSError:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextmanager
def run_dropping_proxy(port, byte_limit):
    """Yield a port that forwards to `port`, and closes all connections after `byte_limit` bytes."""
    forwarded_bytes = [0]

    def forward_bytes(source, target):
        with suppress(OSError):
            while (data := source.recv(4096)) and forwarded_bytes[0] < byte_limit:
                forwarded_bytes[0] += len(data)
                target.sendall(data)
        for connection in (source, target):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_connection(client, address, server):
        with socket.create_connection((LOOPBACK, port)) as upstream:
            response_thread = threading.Thread(
                target=forward_bytes, args=(upstream, client), daemon=True
            )
            response_thread.start()
            forward_bytes(client, upstream)
            response_thread.join()

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), handle_connection) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
