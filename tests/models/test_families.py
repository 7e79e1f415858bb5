import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import backends, checkpoints, families, in_process, oracle
from tests.support.checkpoints import edit_json, write_gpt2, write_llama, write_opt
from tests.support.families import FAMILIES, GEMMA, WINDOWED, assert_equals_transformers
from tests.support.in_process import params
from tests.support.servers import random_prompt


@pytest.mark.parametrize("name", backends.WITH_SLOW_TRITON)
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
        (write_llama, {"family": "mixtral", "sliding_window": 8, "num_experts_per_tok": 8}),
        (write_llama, FAMILIES["qwen3_moe"][1] | {"norm_topk_prob": False, "mlp_only_layers": []}),
        (write_llama, FAMILIES["qwen3_moe"][1] | {"decoder_sparse_step": 2, **WINDOWED}),
        (write_llama, {"family": "phi3", "pad_token_id": 0, "head_dim": 12, "sliding_window": 9}),
        (write_llama, {"family": "granite", "attention_bias": True, "mlp_bias": True}),
        (write_llama, {"family": "gemma3_text", "attention_bias": True, "num_hidden_layers": 7}),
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


def test_gemmas_config_as_google_publishes_it(tmp_path):
    write_llama(tmp_path, family="gemma3_text", **GEMMA)
    old = {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 3}
    scaling = {"rope_type": "linear", "factor": 8.0}
    new = {"rope_parameters": None, "layer_types": None}
    edit_json(tmp_path / "config.json", rope_scaling=scaling, **old, **new)
    assert_equals_transformers(tmp_path, 200)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe", "gemma3"])
def test_tensors_under_transformers_own_names_and_with_experts_stacked(tmp_path, name):
    file = families.write(tmp_path, name) / "model.safetensors"
    names = load_file(file).keys()
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(
        tmp_path, save_original_format=False
    )
    assert load_file(file).keys() != names
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize("name", [backends.CPU[0], "reference", backends.SLOW_TRITON])
def test_long_rope_switches_its_factors_when_a_sequence_passes_the_original_length(tmp_path, name):
    folder = families.write(tmp_path, "phi3", original_max_position_embeddings=20)
    prompt = random_prompt(21)
    requests = [(prompt[:length], params(24 - length)) for length in (21, 20, 17)]
    worker = in_process.Worker(folder, **backends.options(name))
    for (start, _), (tokens, logprobs) in zip(requests, worker.run(requests), strict=True):
        # A pass for each token, since transformers chooses the factors by the pass's length.
        rows = [oracle.next_logprobs(folder, start + tokens[:i]) for i in range(len(tokens))]
        best, expected = torch.stack(rows).max(dim=1)
        assert (tokens, logprobs) == (expected.tolist(), pytest.approx(best.tolist(), abs=1e-4))


def test_spare_output_rows_are_never_sampled(tmp_path):
    folder, prompt = write_llama(tmp_path, vocab_size=3000), random_prompt(10)
    tokens, _ = in_process.Worker(folder).generate(prompt, 20)
    logits = oracle.logits(folder, prompt, tokens)
    assert (logits.argmax(dim=1) >= checkpoints.VOCAB_SIZE).any()
    assert tokens == logits[:, : checkpoints.VOCAB_SIZE].argmax(dim=1).tolist()
