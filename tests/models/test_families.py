import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import backends, checkpoints, in_process, oracle
from tests.support.checkpoints import edit_json, write_gpt2, write_llama, write_opt
from tests.support.in_process import params
from tests.support.servers import random_prompt


def assert_equals_transformers(folder, prompt_length=30, **options):
    loaded, prompt = in_process.Worker(folder, **options), random_prompt(prompt_length)
    loaded.rank.runner.cache.blocks.fill_(torch.nan)
    tokens, logprobs = loaded.generate(prompt, 6)
    best, expected = oracle.logprobs(folder, prompt, tokens).max(dim=1)
    assert tokens == expected.tolist()
    assert logprobs == pytest.approx(best.tolist(), abs=1e-4)


WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
FAMILIES = {
    "llama": (write_llama, {}),
    "gpt2": (write_gpt2, {}),
    "mistral": (write_llama, {"family": "mistral", "sliding_window": 24}),
    "qwen2": (write_llama, {"family": "qwen2", **WINDOWED}),
    "qwen3": (write_llama, {"family": "qwen3", "tie_word_embeddings": True}),
    "opt": (write_opt, {}),
    "opt-350m": (write_opt, {"do_layer_norm_before": False, "word_embed_proj_dim": 24}),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    write, settings = FAMILIES[request.param]
    return write(tmp_path_factory.mktemp(request.param), **settings)


@pytest.mark.parametrize("name", backends.ALL)
def test_each_family_on_each_back_end(family, name):
    assert_equals_transformers(family, 40 if name == "triton" else 130, **backends.options(name))


@pytest.mark.parametrize("name", backends.INSTRUCTION_SETS)
def test_each_family_in_bfloat16(family, name):
    options = {"compute_dtype": "bfloat16", "kv_cache_dtype": "auto", **backends.options(name)}
    worker, prompt = in_process.Worker(family, **options), random_prompt(130)
    tokens, logprobs = worker.generate(prompt, 30)
    exact, theirs = (
        oracle.logprobs(family, prompt, tokens, dtype)[range(len(tokens)), tokens]
        for dtype in (torch.float32, torch.bfloat16)
    )
    # Rounding these float32 weights is most of both errors, so ours need not be the smaller.
    assert (torch.tensor(logprobs) - exact).abs().mean() < 2 * (theirs - exact).abs().mean()
    assert worker.run([([5], params(9)), (prompt, params(30))], budget=7)[1] == (tokens, logprobs)


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (write_llama, {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
        (write_llama, {"dtype": torch.float16, "max_shard_size": "50KB"}),
        (write_llama, {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        (write_llama, {"num_key_value_heads": 6, "head_dim": None}),
        (write_llama, {"family": "mistral", "sliding_window": None}),
        (write_llama, {"family": "qwen2", "sliding_window": 8}),  # unused, as in Qwen's own files
        (write_llama, {"family": "qwen3", "attention_bias": True, **WINDOWED}),
        (write_opt, {"enable_bias": False, "layer_norm_elementwise_affine": False}),
        (write_gpt2, {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "relu"}),
        (write_gpt2, {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_config_variants(tmp_path, write, settings):
    assert_equals_transformers(write(tmp_path, **settings))


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, **ORIGINAL}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": LLAMA3},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"beta_fast": 8.0, "truncate": False, "attention_factor": 1.2}},
        {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 2.0}},
    ],
)
def test_rope_hundreds_of_positions_in(tmp_path, rope):
    edit_json(write_llama(tmp_path) / "config.json", **rope)
    assert_equals_transformers(tmp_path, 700)


def test_a_tied_head_whose_tensor_is_stored_too(tmp_path):
    file = write_llama(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    assert_equals_transformers(tmp_path)


def test_spare_output_rows_are_never_sampled(tmp_path):
    folder, prompt = write_llama(tmp_path, vocab_size=3000), random_prompt(10)
    tokens, _ = in_process.Worker(folder).generate(prompt, 20)
    logits = oracle.logits(folder, prompt, tokens)
    assert (logits.argmax(dim=1) >= checkpoints.VOCAB_SIZE).any()
    assert tokens == logits[:, : checkpoints.VOCAB_SIZE].argmax(dim=1).tolist()
