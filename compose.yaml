# docker compose up --scale worker=3
# A variable without a value here is taken from your shell or .env, if it is set there.
name: octavo

x-service: &service
  restart: on-failure  # a drained worker exits with 0, and stays down
  stop_grace_period: 40s  # longer than --shutdown-timeout
  volumes:
    - models:/models
    - run:/run/octavo

services:
  scheduler:
    <<: *service
    image: octavo-scheduler
    pull_policy: build
    build: {context: ., target: scheduler}
    command: [scheduler]
    environment:
      OCTAVO_HOST: 0.0.0.0
      OCTAVO_GRPC_PORT: "50051"
      OCTAVO_HTTP_PORT: "8000"
      OCTAVO_WORKER_BIND: tcp://0.0.0.0:50052
      OCTAVO_LINK_SECRET_FILE: /run/octavo/link-secret  # made at the first start
      OCTAVO_MODEL:
      OCTAVO_API_KEY:
      OCTAVO_ADMIN_KEY:
      HF_TOKEN:
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    healthcheck:
      # Not /ready: that needs a worker, and the workers wait for this check.
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s
      timeout: 5s
      start_period: 2m

  worker:
    <<: *service
    image: octavo-worker
    pull_policy: build
    build: {context: ., target: worker}
    command: [worker]
    environment:
      OCTAVO_SCHEDULER: tcp://scheduler:50052
      OCTAVO_LINK_SECRET_FILE: /run/octavo/link-secret
      OCTAVO_READY_FILE: /tmp/octavo-ready
      # Each replica's budget. Without these, each would claim the whole host.
      OCTAVO_THREADS: ${OCTAVO_THREADS:-2}
      OCTAVO_KV_CACHE_SIZE: ${OCTAVO_KV_CACHE_SIZE:-1GiB}
      HF_TOKEN:
    init: true  # process 1 would ignore the alarm that ends a wedged worker
    depends_on:
      scheduler: {condition: service_healthy}
    healthcheck:
      test: [CMD, test, -e, /tmp/octavo-ready]
      interval: 5s
      start_period: 30m

volumes:
  models:
  run:
