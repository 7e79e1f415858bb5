"""Has each format's makers quantise a small random model, into `samples`.

    python -m tests.quantization.write_samples [NAME ...]

It needs `make build/peers/ready`, for llama.cpp, and installs the other packages itself.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks import engines, makers
from tests.quantization import samples
from tests.support.checkpoints import edit_json

LLAMA_CPP = engines.PEERS / "source/vendor/llama.cpp"
# The converter knows a pre-tokenizer by a hash of its results, which a small vocabulary changes.
CONVERT = f"""
import runpy, sys
sys.path[:0] = [{str(LLAMA_CPP)!r}, {str(LLAMA_CPP / "gguf-py")!r}]
from conversion.base import TextModel
name = sys.argv.pop(1)
TextModel.get_vocab_base_pre = lambda *_: name
runpy.run_path({str(LLAMA_CPP / "convert_hf_to_gguf.py")!r}, run_name="__main__")
"""
SENTENCEPIECE = """
import sentencepiece
words = "one two three four five green".split()
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter([" ".join(words)] * 9), model_prefix="tokenizer", model_type="bpe",
    vocab_size=300, byte_fallback=True)
"""


def write_gguf(name, scratch):
    sample = samples.GGUF[name]
    source = sample.write_source(scratch / "source")
    edit_json(source / "config.json", n_ctx=256)  # which the converter wants of a GPT-2
    python = engines.PEERS / "venv/bin/python"
    if sample.pre_tokenizer == "default":
        subprocess.run([python, "-c", SENTENCEPIECE], cwd=source, check=True)
    if name.startswith("gemma4"):  # the converter wants that vocabulary as a tokenizer.json
        (source / "tokenizer.json").unlink()
        transformers.LlamaTokenizer.from_pretrained(source).save_pretrained(source)
    plain = scratch / "plain.gguf"
    command = [python, "-c", CONVERT, sample.pre_tokenizer, source]
    command += ["--no-mtp"] * name.startswith("qwen3_5")  # transformers saves no such head
    subprocess.run([*command, "--outtype", "f32", "--outfile", plain], check=True)
    *flags, kind = sample.quantize.split()
    target = samples.FOLDER / f"{name}.gguf"
    subprocess.run(
        [engines.PEERS / "llama/bin/llama-quantize", *flags, plain, target, kind], check=True
    )


def write_safetensors(name, scratch):
    source = samples.write_source(scratch / "source")
    edit_json(source / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    makers.write_checkpoint(name, str(source), scratch / name, group_size=32)
    (samples.FOLDER / name).mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "model.safetensors", "dequantized.json"):
        shutil.copyfile(scratch / name / file, samples.FOLDER / name / file)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*makers.RECIPES, *samples.GGUF]:
        with tempfile.TemporaryDirectory() as scratch:
            (write_gguf if name in samples.GGUF else write_safetensors)(name, Path(scratch))
