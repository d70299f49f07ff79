# Build from the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t gpu-anomaly:cpu .
#   docker build -f docker/Dockerfile --target cuda -t gpu-anomaly:cuda .

FROM python:3.14-slim-bookworm AS base
RUN useradd --create-home --uid 1000 analyst
COPY pyproject.toml README.md /src/
COPY gpu_anomaly /src/gpu_anomaly
# Caches go where any --user may write.
ENV PIP_NO_CACHE_DIR=1 NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy MPLCONFIGDIR=/tmp/mpl
WORKDIR /home/analyst
CMD ["gpu-anomaly", "--help"]

FROM base AS cpu
RUN pip install "/src"
USER analyst

# The CUDA libraries come as wheels, and the NVIDIA Container Toolkit mounts the driver.
FROM base AS cuda
RUN pip install "/src[multi-gpu-cuda13]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER analyst
