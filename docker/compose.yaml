# A scheduler, and one worker for each GPU: docker compose -f docker/compose.yaml up
# Whoever reaches a Dask scheduler can run code on it, so ports are published on loopback only.
name: gpu-anomaly

x-image: &image
  image: gpu-anomaly:cuda
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cuda
  init: true
  # The owner of the mounted folder, so that results can be written to it.
  user: "${DATA_OWNER:-1000:1000}"

services:
  scheduler:
    <<: *image
    command: [dask, scheduler, --port, "8786", --dashboard-address, ":8787"]
    ports:
      - "127.0.0.1:8786:8786"
      - "127.0.0.1:8787:8787"
    # The scheduler unpacks task graphs, and unpacking a CuPy array needs a GPU.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  workers:
    <<: *image
    command: [dask, cuda, worker, "tcp://scheduler:8786"]
    depends_on: [scheduler]
    shm_size: 1gb
    volumes:
      - "${DATA:-./data}:/data"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  # For one command at a time: docker compose -f docker/compose.yaml run --rm client score ...
  client:
    <<: *image
    profiles: [client]
    entrypoint: [gpu-anomaly]
    depends_on: [workers]
    volumes:
      - "${DATA:-./data}:/data"
