# Two images: `--target scheduler`, which has no torch, and `--target worker`.
# The source comes last in both, so a source change reinstalls no dependencies.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 octavo \
    && install -d -o octavo /models /run/octavo /var/cache/triton /var/lib/octavo
ENV PATH=/opt/octavo/bin:$PATH HF_HOME=/models PIP_NO_CACHE_DIR=1
COPY pyproject.toml constraints.txt /opt/requirements/
WORKDIR /opt/requirements
RUN python -m venv /opt/octavo && pip install --constraint constraints.txt pip
ENTRYPOINT ["octavo"]

FROM base AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint constraints.txt --group build
COPY . /src
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /src

FROM base AS dependencies
RUN pip install --constraint constraints.txt --group scheduler

FROM dependencies AS scheduler
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 10001
WORKDIR /home/octavo
EXPOSE 8000 50051 50052
CMD ["scheduler"]

FROM dependencies AS worker
# Triton compiles its launchers when it first runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# The index for torch. The default has the CUDA build; PyTorch's CPU index has a far smaller build.
ARG TORCH_INDEX_URL
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
      pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch; \
    fi \
    && pip install --constraint constraints.txt --group worker
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
# GKE mounts the driver's libraries in /usr/local/nvidia. Triton's cache has compiled and tuned kernels.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 TRITON_CACHE_DIR=/var/cache/triton
USER 10001
WORKDIR /home/octavo
CMD ["worker"]
