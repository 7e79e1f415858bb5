#!/usr/bin/env bash
# Installs the packages that write each quantised format, under $1. They need different versions of
# transformers, and so each has an environment of its own.
set -euo pipefail
mkdir -p "$1"
cd "$1"

install() {
  [ -d "$1" ] && return
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet torch==2.13.0 setuptools wheel
  "$1/bin/pip" install --quiet --no-build-isolation "${@:2}"
}

# The first also writes compressed-tensors with act-order, which later versions have dropped.
install autoawq autoawq==0.2.9 transformers==4.51.3 compressed-tensors==0.10.2
install gptqmodel gptqmodel==7.7.0 transformers==5.27.1
install llmcompressor llmcompressor==0.15.0
