# Two images: `--target scheduler`, which has no torch, and `--target worker`.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS tools
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/octavo
ENV PATH=/opt/octavo/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN pip install --constraint constraints.txt pip

FROM tools AS wheel
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM tools AS scheduler-packages
RUN pip install --constraint constraints.txt --group scheduler
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl

FROM tools AS worker-packages
RUN pip install --constraint constraints.txt torch
COPY --from=wheel /wheel /wheel
RUN pip install --constraint constraints.txt /wheel/*.whl

FROM ${BASE_IMAGE} AS runtime
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 octavo && install -d -o octavo /models /run/octavo
ENV PATH=/opt/octavo/bin:$PATH HF_HOME=/models
ENTRYPOINT ["octavo"]

FROM runtime AS scheduler
COPY --from=scheduler-packages /opt/octavo /opt/octavo
USER 10001
EXPOSE 8000 50051 50052
CMD ["scheduler"]

FROM runtime AS worker
# Triton compiles its launchers when it first runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=worker-packages /opt/octavo /opt/octavo
USER 10001
CMD ["worker"]
