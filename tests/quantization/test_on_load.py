"""`--quantization`, which quantises a plain checkpoint as it loads."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import accuracy, quality
from octavo_common.errors import FatalError
from octavo_common.quantization import ON_LOAD
from tests.quantization import samples, support
from tests.quantization.support import rounded
from tests.support import checkpoints, in_process
from tests.support.servers import octavo


@pytest.mark.parametrize("name", ON_LOAD)
def test_each_weight_gets_the_nearest_code(name):
    weight = torch.randn(6, 75, generator=torch.Generator().manual_seed(0))
    weight *= torch.tensor([0, 1e-3, 1, 1, 1, 1e3])[:, None]
    weight[2] = 0.37
    weight[3] += 5
    bound = {
        "int8": weight.abs().amax(dim=1, keepdim=True) / 254,
        "int4": torch.maximum(
            weight.abs().amax(dim=1, keepdim=True) / 16, weight.abs() / 8
        ),  # 8 is cut to 7
        "fp8": weight.abs() / 16,
    }[name]
    of_scales = weight.abs().amax(dim=1, keepdim=True) / 1000  # which are float16
    assert ((rounded(name, weight) - weight).abs() <= bound + of_scales).all()


@pytest.mark.parametrize("name", ON_LOAD)
@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (checkpoints.write_llama, {"dtype": torch.bfloat16, "attention_bias": True}),
        (checkpoints.write_gpt2, {}),
        (checkpoints.write_opt, {"word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    ],
)
def test_answers_follow_transformers_on_the_rounded_weights(name, write, settings, tmp_path):
    source = write(tmp_path / "source", **settings)
    tensors = {key: t.float() for key, t in load_file(source / "model.safetensors").items()}
    for key, weight in tensors.items():
        if any(word in key for word in ("embed_tokens", "wte", "lm_head")):
            tensors[key] = rounded("int8", weight)
        elif weight.ndim == 2 and not any(word in key for word in ("wpe", "positions")):
            tensors[key] = rounded(name, weight.T).T if ".h." in key else rounded(name, weight)
    exact = shutil.copytree(source, tmp_path / "exact")
    support.replace_weights(exact, tensors)
    assert support.errors(source, exact, quantization=name, backend="reference").max() < 1e-4
    bound = 0.1 if name == "int4" else 0.001  # int4 rounds its inputs to 8 bits
    assert support.errors(source, exact, quantization=name, backend="cpu").max() < bound


def test_the_fingerprint_follows_the_quantisation(tiny_llama):
    workers = [in_process.Worker(tiny_llama, quantization=name) for name in (None, *ON_LOAD)]
    assert len({worker.ready.fingerprint for worker in workers}) == 4


def test_a_plain_gguf_file_can_be_quantised():
    file = samples.FOLDER / "llama-F16.gguf"
    plain, narrow = (
        in_process.Worker(file, quantization=q).generate([5], 1)[1] for q in (None, "int8")
    )
    assert plain != narrow == pytest.approx(plain, abs=0.05)


@pytest.mark.parametrize(
    ("sample", "name"), [("awq", "awq"), ("fp8-blocks", "fp8"), ("gpt2-Q8_0.gguf", "gguf")]
)
def test_it_may_name_a_checkpoints_own_format_but_no_other(sample, name, tiny_llama):
    source = samples.FOLDER / sample
    options = {"tokenizer": tiny_llama} if source.is_dir() else {}
    assert not support.load(source, quantization=name, **options).spec.quantization
    with pytest.raises(FatalError, match=f"already quantised, as {name}"):
        support.load(source, quantization="int4", **options)


def test_a_plain_checkpoint_cannot_be_made_into_awq(tiny_llama):
    with pytest.raises(FatalError, match="--quantization awq needs a checkpoint in that format"):
        support.load(tiny_llama, quantization="awq")


def test_an_unknown_name_is_refused():
    result = octavo("scheduler", "-q", "int3", COLUMNS="200")
    assert result.returncode and b"'int3' is not one of int8, int4, fp8" in result.stderr


@pytest.mark.slow
def test_int8_moves_a_real_models_logprobs_little():
    prompts = accuracy.prompts_for(checkpoints.SMOLLM, length=300)[::2]
    exact = accuracy.transformers_logprobs(checkpoints.SMOLLM, torch.float32, prompts)
    for options in ({"quantization": "int8"}, {"kv_cache_dtype": "int8"}):
        ours = accuracy.octavo_logprobs(
            checkpoints.SMOLLM, prompts, compute_dtype="float32", **options
        )
        assert 0.005 < accuracy.errors(ours, exact)[0] < 0.05


def test_the_benchmark_of_quality_measures_the_quantisation_alone(tiny_llama):
    prompts = [list(range(3, 40))]
    with torch.inference_mode():
        exact = quality.logprobs_of(quality.transformers_logits(str(tiny_llama), prompts))
        whole, int4 = (
            quality.logprobs_of(quality.octavo_logits(tiny_llama, prompts, quantization=each))
            for each in (None, "int4")
        )
    assert (
        100 * quality.divergences(exact, whole).abs().mean()
        < quality.divergences(exact, int4).mean()
    )
