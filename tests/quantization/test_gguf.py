"""GGUF files, as llama.cpp's converter and quantiser wrote them."""

import random
import shutil
import struct
from operator import itemgetter

import gguf
import pytest
import torch
from safetensors.torch import load_file

from octavo_common import gguf_header, gguf_names
from octavo_common.errors import FatalError
from octavo_kernels.quantized import QuantizedWeight
from octavo_scheduler.frontend.gguf import config as gguf_config
from octavo_worker.loading.formats import ggml_types
from tests.quantization import samples, support
from tests.quantization.gguf_writing import rewrite
from tests.support import backends, in_process
from tests.support.servers import random_prompt

FILE = samples.FOLDER / "qwen2-Q4_0.gguf"


def file_of(name):
    return samples.FOLDER / f"{name}.gguf"


def test_the_samples_have_every_type_and_architecture():
    headers = [gguf_header.read([file_of(name)]) for name in samples.GGUF]
    found = {info.type for header in headers for info in header.tensors.values()}
    assert found == set(gguf_header.TYPES) == {"F32", "F16", "BF16", *ggml_types.TYPES}
    architectures = {header.metadata["general.architecture"] for header in headers}
    assert architectures == set(gguf_names.ARCHITECTURES)


@pytest.mark.parametrize("name", samples.GGUF)
def test_the_header_and_the_weights_equal_those_of_the_gguf_package(name):
    theirs, header = gguf.GGUFReader(file_of(name)), gguf_header.read([file_of(name)])
    assert header.metadata == {k: f.contents() for k, f in theirs.fields.items() if "GGUF" not in k}
    for tensor in theirs.tensors:
        if kind := ggml_types.TYPES.get(tensor.tensor_type.name):
            data = torch.tensor(tensor.data).flatten(0, -2)
            expected = torch.tensor(gguf.dequantize(data.numpy(), tensor.tensor_type))
            rows = kind.rows(data)
            weight = QuantizedWeight(
                kind.type, expected.shape, lambda own, r=rows: r.map(itemgetter(own))
            )
            assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("name", samples.GGUF)
@pytest.mark.slow
def test_answers_on_triton(name, tmp_path):
    source = samples.GGUF[name].write_source(tmp_path)
    support.replace_weights(source, support.dequantized(file_of(name), source))
    options = backends.options("triton") | {"dtype": "float32"}
    assert support.errors(file_of(name), source, random_prompt(9), **options).max() < 1e-3


@pytest.mark.parametrize("name", samples.GGUF)
def test_a_file_is_the_model_that_was_converted(name, tmp_path):
    source = samples.GGUF[name].write_source(tmp_path)
    weights = support.dequantized(file_of(name), source)
    for key, plain in load_file(source / "model.safetensors").items():
        if plain.isfinite().all():  # as a tower's bounds are not
            assert (weights[key] - plain).norm() < 0.35 * plain.float().norm()  # as for 2 bits
    support.replace_weights(source, weights)
    prompt = random_prompt(240)
    assert support.errors(file_of(name), source, prompt, backend="reference").max() < 1e-3
    # The cpu back end rounds the inputs of narrow weights to 8 bits.
    bound = 0.001 if name.endswith(("16", "Q8_0")) else 0.2
    assert support.errors(file_of(name), source, prompt, backend="cpu").mean() < bound


@pytest.mark.parametrize(
    ("name", "on_cpu", "on_gpu"),
    [
        ("llama-F16", torch.float16, torch.float16),
        ("qwen3-BF16", torch.bfloat16, torch.bfloat16),
        ("gpt2-Q8_0", torch.float16, torch.bfloat16),
    ],
)
def test_the_type_that_each_device_computes_in(name, on_cpu, on_gpu):
    dtype = in_process.Worker(file_of(name)).rank.weights.checkpoint.dtype
    assert (dtype(torch.device("cpu")), dtype(torch.device("cuda"))) == (on_cpu, on_gpu)


def test_the_parts_of_a_split_file_are_one_model(tmp_path):
    rewrite(FILE, tmp_path / "split.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.iterdir())
    expected = in_process.Worker(FILE).generate([5, 6], 8)
    assert in_process.Worker(first).generate([5, 6], 8) == expected
    assert in_process.Worker(second).generate([5, 6], 8) == expected
    with pytest.raises(FatalError, match="is one of 3 parts"):
        support.load(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.unlink()
    with pytest.raises(FatalError, match=f"cannot read {third}"):
        support.load(first)


def test_a_file_may_have_any_name_or_be_a_workers_own_copy(tmp_path):
    odd = shutil.copy(FILE, tmp_path / "my model [v2].GGUF")
    (link := tmp_path / "link.gguf").symlink_to(shutil.copy(FILE, tmp_path / "blob"))
    expected = in_process.Worker(FILE).ready.fingerprint
    assert in_process.Worker(odd).ready.fingerprint == expected
    assert in_process.Worker(link).ready.fingerprint == expected
    assert in_process.Worker(FILE, model_path=odd).ready.fingerprint == expected


def test_a_missing_file_or_its_folder_gets_advice(tmp_path):
    with pytest.raises(FatalError, match=r"none\.gguf does not exist"):
        support.load(tmp_path / "none.gguf")
    with pytest.raises(FatalError, match=r"as some/model/FILE\.gguf"):
        support.load("some/model:Q4_K_M")
    with pytest.raises(FatalError, match="is --model-path a copy of"):
        in_process.Worker(file_of("llama-F16"), quantization="int8", model_path=FILE)
    shutil.copy(FILE, tmp_path)
    with pytest.raises(FatalError, match=f"give its file, such as {tmp_path / FILE.name}"):
        support.load(tmp_path)


def test_end_tokens_and_defaults_come_from_the_file(tmp_path):
    changes = {
        "tokenizer.ggml.eot_token_id": 7,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 9,
    }
    served = support.load(rewrite(FILE, tmp_path / "a.gguf", changes))
    assert {2, 7} <= served.eos_token_ids
    assert (served.default_sampling.temperature, served.default_sampling.top_k) == (0.5, 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "GGUF architecture mamba is not supported"),
        ({"general.type": "adapter"}, "kind of GGUF file adapter is not supported"),
        ({"qwen2.pooling_type": 3}, "an embedding model"),
        ({"qwen2.attn_logit_softcapping": 50.0}, "sets qwen2.attn_logit_softcapping"),
        ({"qwen2.block_count": None}, "qwen2.block_count is missing"),
        ({"qwen2.attention.head_count": 0}, "qwen2.attention.head_count is 0"),
        ({"qwen2.attention.head_count_kv": [2, 1]}, "head_count_kv is missing, or is not one int"),
        ({"qwen2.rope.dimension_count": 8}, "rope.dimension_count 8 is not supported"),
        ({"qwen2.rope.scaling.type": "longrope", "qwen2.rope.scaling.factor": 2.0}, "longrope"),
        ({"tokenizer.ggml.pre": "deepseek-llm"}, "pre-tokenizer deepseek-llm .* --tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "kind of tokenizer t5 .* --tokenizer"),
        ({"tokenizer.ggml.merges": ["no pe"]}, "merge 'no pe' makes no token"),
    ],
)
def test_the_scheduler_refuses_what_is_not_supported_by_name(changes, message, tmp_path):
    with pytest.raises(FatalError, match=rf"a\.gguf: .*{message}"):
        support.load(rewrite(FILE, tmp_path / "a.gguf", changes))


@pytest.mark.parametrize(
    ("spellings", "kinds", "ends"),
    [
        (["<|end|>", "<end_of_turn>", "</s>"], [3, 1, 3], {0, 1, 2}),
        (["<|end|>", "<|return|>", "<|call|>"], [3, 3, 3], {1, 2}),  # Harmony
        (["</s>", "<turn|>", "<|tool_response>"], [4, 3, 4], {1, 2}),  # Gemma has an HTML tag
    ],
)
def test_a_turn_ends_with_a_token_that_is_known_by_its_spelling(spellings, kinds, ends):
    metadata = {"tokenizer.ggml.tokens": spellings, "tokenizer.ggml.token_type": kinds}
    settings = gguf_config.generation_settings(gguf_header.Header(metadata, {}))
    assert set(settings["eos_token_id"]) - {None} == ends


def test_yarn_attn_factor_is_ignored_as_llama_cpp_ignores_it(tmp_path):
    file, changes = file_of("qwen3-BF16"), {"qwen3.rope.scaling.yarn_attn_factor": 0.878}
    changed = rewrite(file, tmp_path / "a.gguf", changes)
    assert support.load(changed).spec.config_json == support.load(file).spec.config_json


def test_a_tensor_that_the_model_would_not_use_is_refused(tmp_path):
    content = FILE.read_bytes().replace(b"blk.1.ffn_gate.weight", b"blk.1.ffn_exps.weight")
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(FatalError, match=r"'blk\.1\.ffn_exps\.weight' is no part of a qwen2"):
        support.load(tmp_path / "a.gguf")


def test_a_layer_beyond_the_block_count_is_refused(tmp_path):
    with pytest.raises(FatalError, match="2 layers, but a block_count of 1"):
        support.load(rewrite(FILE, tmp_path / "a.gguf", {"qwen2.block_count": 1}))


@pytest.mark.parametrize(("number", "name"), [(20, "IQ4_NL"), (34, "TQ1_0"), (200, "200")])
def test_an_unsupported_type_is_named(number, name, tmp_path):
    content, tensor = bytearray(FILE.read_bytes()), b"blk.0.ffn_up.weight"
    struct.pack_into("<I", content, content.index(tensor) + len(tensor) + 4 + 2 * 8, number)
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(FatalError, match=rf"'blk\.0\.ffn_up\.weight' in the type {name}, which"):
        support.load(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "is not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "is not a GGUF file"),
        (lambda data: data[:2000], "is damaged: its header is cut short"),
        (lambda data: data[:-1], r"is damaged: it has [\d,]+ bytes, and its tensors need"),
        (lambda data: b"GGUF\1" + data[5:], "is of version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "is big-endian"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "has a wrong length"),
    ],
)
def test_a_damaged_file_gets_one_line(damage, message, tmp_path):
    (tmp_path / "a.gguf").write_bytes(damage(FILE.read_bytes()))
    with pytest.raises(FatalError, match=rf"^[^\n]*a\.gguf [^\n]*{message}[^\n]*$"):
        support.load(tmp_path / "a.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2-Q4_0", "llama-F16"])
def test_a_header_with_any_byte_changed_loads_or_gets_one_line(name, tmp_path):
    content, rng, file = file_of(name).read_bytes(), random.Random(0), tmp_path / "a.gguf"
    end = min(info.start for info in gguf_header.read([file_of(name)]).tensors.values())
    places = [*rng.sample(range(1200), 150), *rng.sample(range(end - 2000, end), 150)]
    refusals = 0
    for place in places:
        file.write_bytes(
            content[:place] + bytes([rng.choice([0, 1, 9, 127, 255])]) + content[place + 1 :]
        )
        try:
            in_process.Worker(file, backend="reference").generate([5, 6], 1)
        except FatalError as error:
            assert len(str(error).split("\n")) == 1
            refusals += 1
    assert refusals > 100
