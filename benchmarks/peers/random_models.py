"""Writes GGUF files that have real models' shapes and random weights, for `benchmarks.compare`.

python -m benchmarks.peers.random_models [NAME ...]
"""

import subprocess
import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.engines import PEERS
from octavo_scheduler.config import DEFAULT_MODEL

_QWEN = {
    "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "head_dim": 256,
    "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 16,
    "linear_num_value_heads": 16, "vocab_size": 248320, "tie_word_embeddings": True,
}  # fmt: skip
# A quarter of its layers, experts and vocabulary, so that each part keeps its share of a step.
_GPT_OSS = {"num_hidden_layers": 6, "num_local_experts": 8, "vocab_size": 50272}
# Each model's type, its settings, the converter's options, and the quantiser's type for each file.
MODELS = {
    "random-Qwen3.5-0.8B": ("qwen3_5_text", _QWEN, ["--no-mtp"], ["Q8_0", "Q4_0", "Q4_K_M"]),
    "random-gpt-oss-20b": ("gpt_oss", _GPT_OSS, [], ["MXFP4_MOE"]),
}


def write(name: str) -> None:
    model_type, settings, options, types = MODELS[name]
    whole = PEERS / f"{name}.BF16.gguf"
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **settings)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
        convert = [
            PEERS / "venv/bin/python",
            PEERS / "source/vendor/llama.cpp/convert_hf_to_gguf.py",
        ]
        options = [*options, "--outtype", "bf16", "--outfile", whole]
        subprocess.run([*convert, folder, *options], check=True)
    for kind in types:
        target = PEERS / f"{name}.{kind}.gguf"
        subprocess.run([PEERS / "llama/bin/llama-quantize", whole, target, kind], check=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        write(each)
