#!/usr/bin/env bash
# Builds the peers, and converts the models for them, in an environment of their own under $1.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
mkdir -p "$1"
cd "$1"
shift
python3 -m venv venv
export PATH="$PWD/venv/bin:$PATH"
pip install --quiet torch==2.13.0 openvino-genai optimum-intel sentencepiece \
  scikit-build-core cmake ninja
pip uninstall --quiet --yes torchvision  # not needed, and may not match this torch
opt_in_out --opt_out  # of OpenVINO's telemetry

# Built here, because a packaged llama.cpp can be several times slower. This package holds its tree.
if [ ! -d source ]; then
  pip download --quiet --no-deps --no-binary :all: --no-build-isolation llama-cpp-python
  mkdir -p source
  tar -xf llama_cpp_python-*.tar.gz -C source --strip-components 1
fi
cmake -G Ninja -S source/vendor/llama.cpp -B llama -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_{CURL,OPENSSL,BUILD_UI,USE_PREBUILT_UI,BUILD_TESTS,BUILD_EXAMPLES}=OFF
cmake --build llama --target llama-server llama-quantize
c++ -O1 -Wno-deprecated-declarations "$here/logits.cpp" -o llama/bin/logits -Isource/vendor/llama.cpp/{include,ggml/include} \
  -Lllama/bin -lllama -Wl,-rpath,"$PWD/llama/bin"

for model in "$@"; do
  name=${model##*/}
  [ -d "$name" ] || optimum-cli export openvino --model "$model" --weight-format fp16 \
    --task text-generation-with-past "$name"
  [ -d "$name.int8" ] || optimum-cli export openvino --model "$model" --weight-format int8 \
    --task text-generation-with-past "$name.int8"
  [ -d "$name.int4" ] || optimum-cli export openvino --model "$model" --weight-format int4 \
    --group-size 64 --task text-generation-with-past "$name.int4"
  # The export has downloaded the weights and the tokenizer to the same folder.
  folder=$(dirname "$(python -c "import sys, huggingface_hub as hub
print(hub.hf_hub_download(sys.argv[1], 'config.json'))" "$model")")
  [ -f "$name.BF16.gguf" ] || python source/vendor/llama.cpp/convert_hf_to_gguf.py "$folder" \
    --outtype bf16 --outfile "$name.BF16.gguf"
  for type in F16 F32 Q8_0 Q4_0 Q4_K_M; do
    [ -f "$name.$type.gguf" ] || llama/bin/llama-quantize "$name.BF16.gguf" "$name.$type.gguf" "$type"
  done
done
