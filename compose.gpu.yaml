# GPUS=4 docker compose -f compose.yaml -f compose.gpu.yaml up
# Every replica sees every GPU, and claims GPUs that no other replica has claimed.
# GPUS counts the replicas, so divide it by any OCTAVO_TENSOR_PARALLEL_SIZE.
services:
  worker:
    environment:
      OCTAVO_DEVICE: cuda
      OCTAVO_GPU_CLAIMS: /run/octavo
      OCTAVO_KV_CACHE_SIZE: ${OCTAVO_KV_CACHE_SIZE:-}  # empty: fill the GPU
      OCTAVO_THREADS: ${OCTAVO_THREADS:-}  # empty: a share of the cores, which compile the kernels
      OCTAVO_WORKERS_ON_HOST: ${OCTAVO_WORKERS_ON_HOST:-${GPUS:-1}}
      OCTAVO_TENSOR_PARALLEL_SIZE:
    volumes:
      - triton:/var/cache/triton  # so that kernels are compiled and tuned only once
    shm_size: 1gb  # for NCCL
    deploy:
      replicas: ${GPUS:-1}
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  triton:
