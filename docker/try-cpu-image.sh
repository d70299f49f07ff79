#!/usr/bin/env bash
# Build the cpu image and run the demo in it, with no Docker engine and no image registry.
# It needs root, micromamba, and Debian's buildah and mmdebstrap. Debian with conda-forge's Python
# replaces the base image, in a temporary image store, so existing images are not modified.
set -euo pipefail
cd "$(dirname "$0")/.."

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
buildah() { command buildah --root "$work/images" --runroot "$work/run" "$@"; }
base="docker.io/library/$(sed -n 's/^FROM \(.*\) AS base$/\1/p' docker/Dockerfile)"

echo "== a stand-in for $base"
mmdebstrap --quiet --variant=minbase --skip=chroot/mount bookworm "$work/root"
micromamba create -y -q -p "$work/root/opt/python" --relocate-prefix /opt/python --always-copy \
    -c conda-forge "python=$(cat .python-version)" pip > /dev/null
python="$work/root/opt/python/bin/python"
requirements="import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
"$python" -c "$requirements" > "$work/requirements.txt"
"$python" -m pip download -q -d "$work/root/wheels" --only-binary :all: \
    -r "$work/requirements.txt" setuptools
container="$(buildah from scratch)"
buildah add -q "$container" "$work/root" / > /dev/null
buildah config --env PATH=/opt/python/bin:/usr/sbin:/usr/bin --env PIP_NO_INDEX=1 \
    --env PIP_FIND_LINKS=/wheels "$container"
buildah commit -q --rm "$container" "$base" > /dev/null

echo "== the cpu image"
buildah build -q --pull-never --target cpu --ignorefile docker/Dockerfile.dockerignore \
    -f docker/Dockerfile -t gpu-anomaly:cpu . > /dev/null
container="$(buildah from --pull-never gpu-anomaly:cpu)"

echo "== the demo"
buildah run "$container" -- gpu-anomaly demo

echo "== a cluster in the image scores a mounted folder"
install -d -o 1000 "$work/data"
chmod a+x "$work"
buildah run -v "$work/data:/data" "$container" -- bash -eu -c '
    python -c "from gpu_anomaly.samples import pump_log
healthy, week = pump_log()
healthy.to_parquet(\"/data/healthy.parquet\")
week.to_parquet(\"/data/readings\", partition_cols=[\"pump\"])"
    gpu-anomaly fit /data/healthy.parquet -o /data/model.npz > /dev/null
    loopback="--host 127.0.0.1 --dashboard-address 127.0.0.1:0 --scheduler-file /tmp/scheduler.json"
    trap "kill \$(jobs -p)" EXIT
    dask scheduler --port 0 $loopback 2> /dev/null &
    dask worker --no-nanny $loopback 2> /dev/null &
    for _ in $(seq 120); do [ -s /tmp/scheduler.json ] || sleep 1; done
    address=$(python -c "import json; print(json.load(open(\"/tmp/scheduler.json\"))[\"address\"])")
    gpu-anomaly score /data/model.npz /data/readings -o /data/scored/ --scheduler "$address"'
test -f "$work/data/scored/_SUCCESS"
