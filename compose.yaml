# docker compose up --scale worker=3
# A variable without a value here is taken from your shell or .env, if it is set there.
name: octavo

x-service: &service
  pull_policy: build
  restart: unless-stopped  # `on-failure` would stay down after a reboot
  init: true  # as PID 1, a hung worker would ignore its own alarm, and orphans would not be reaped
  stop_grace_period: 40s  # longer than --shutdown-timeout

x-build: &build
  context: .
  args: [BASE_IMAGE, TORCH_INDEX_URL]

services:
  scheduler:
    <<: *service
    image: octavo-scheduler:${IMAGE_TAG:-latest}
    build: {<<: *build, target: scheduler}
    command: [scheduler]
    volumes: [models:/models, run:/run/octavo, state:/var/lib/octavo]
    environment:
      OCTAVO_HOST: 0.0.0.0
      OCTAVO_PUBLISHED_HOST: ${BIND_ADDRESS:-127.0.0.1}
      OCTAVO_GRPC_PORT: "50051"
      OCTAVO_HTTP_PORT: "8000"
      OCTAVO_WORKER_BIND: tcp://0.0.0.0:50052
      OCTAVO_LINK_SECRET_FILE: /run/octavo/link-secret  # made at the first start
      OCTAVO_STATE_DIR: /var/lib/octavo
      OCTAVO_MODEL:
      OCTAVO_TOKENIZER:
      OCTAVO_QUANTIZATION:
      OCTAVO_SPECULATION:
      OCTAVO_DRAFT_MODEL:
      OCTAVO_DRAFT_QUANTIZATION:
      OCTAVO_SERVED_MODEL_NAME:
      OCTAVO_MAX_MODEL_LEN:
      OCTAVO_METRICS_PREFIX:
      OCTAVO_OTLP_TRACES_ENDPOINT:
      OCTAVO_ALLOWED_ORIGINS:
      OCTAVO_API_KEY:
      OCTAVO_KEYS_FILE:
      OCTAVO_ADMIN_KEY:
      VLLM_API_KEY:
      OCTAVO_APIKEY:  # two common typos, passed on so that they stop the start
      OCTAVO_API_KEYS:
      HF_TOKEN:
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${GRPC_PORT:-50051}:50051
      - ${BIND_ADDRESS:-127.0.0.1}:${HTTP_PORT:-8000}:8000
    healthcheck:
      # Not /ready, since a scheduler with no worker is healthy. http.client ignores proxy variables.
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, sys
          connection = http.client.HTTPConnection("127.0.0.1", 8000)
          connection.request("GET", "/health")
          sys.exit(connection.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 2m

  # No `depends_on`: compose would then stop the workers while the scheduler still takes requests.
  worker:
    <<: *service
    image: octavo-worker:${IMAGE_TAG:-latest}
    build: {<<: *build, target: worker}
    command: [worker]
    volumes: [models:/models, run:/run/octavo]
    environment:
      OCTAVO_SCHEDULER: tcp://scheduler:50052
      OCTAVO_LINK_SECRET_FILE: /run/octavo/link-secret
      OCTAVO_READY_FILE: /dev/shm/octavo-ready  # unlike /tmp, this is emptied at each restart
      # Each replica's budget. If empty, both follow the container's limits, or else the host's.
      OCTAVO_THREADS: ${OCTAVO_THREADS-2}
      OCTAVO_KV_CACHE_SIZE: ${OCTAVO_KV_CACHE_SIZE-1GiB}
      OCTAVO_KV_CACHE_DTYPE:
      HF_TOKEN:
    healthcheck:
      test: [CMD, test, -e, /dev/shm/octavo-ready]
      interval: 5s
      start_period: 30m

volumes:
  models:
  run:
  state:
