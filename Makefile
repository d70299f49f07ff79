# Python 3.14 or later. The multi-gpu extras require 3.14, which pyenv selects from .python-version.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The CuPy build for `make test-gpu`: cuda12 or cuda13, or multi-gpu-cuda12 or multi-gpu-cuda13.
CUDA ?= cuda13
# With these thresholds, glibc reuses NumPy's temporaries instead of page-faulting on each one.
MALLOC_SETTINGS := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456
PARALLEL_PYTEST := $(MALLOC_SETTINGS) OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/python -m pytest -q -n 2

.PHONY: demo test test-slow test-gpu test-image lint bench bench-quick

demo: $(VENV)/with-base
	$(BIN)/gpu-anomaly demo

test: $(VENV)/with-test
	$(PARALLEL_PYTEST) --dist loadfile -m "not slow" $(ARGS)

# Clusters, servers, the manual's examples, packaging, NVRTC and the sanitizers. It needs no GPU.
test-slow: $(VENV)/with-test $(VENV)/with-nvrtc
	$(PARALLEL_PYTEST) --dist loadfile -m slow $(ARGS)

test-gpu: $(VENV)/with-test $(VENV)/with-$(CUDA)
	$(BIN)/python -m pytest -q -m gpu $(ARGS)

# It needs root, buildah, mmdebstrap and micromamba, and takes some minutes.
test-image:
	docker/try-cpu-image.sh

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/with-bench
	$(BIN)/python -m bench.speed $(ARGS)

BENCHES := speed table_speed scale storage command_line skin cross_check shapes training_cost adbench guided tables monitoring incidents gpu_traffic
bench-quick: $(BENCHES:%=quick-%)
quick-gpu_traffic: $(VENV)/with-test
quick-%: $(VENV)/with-bench
	$(BIN)/python -m bench.$* --quick > /dev/null

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# An editable install with one extra, or with none for "base".
.PRECIOUS: $(VENV)/with-%
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(filter base,$*),,[$*])"
	touch $@
