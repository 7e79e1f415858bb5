"""LoRA adapters, from peft's files to a worker's results."""

import json
import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_common import wire
from octavo_common.errors import FatalError
from octavo_kernels import lora
from octavo_scheduler.adapter_room import MAX_ADAPTER_BYTES
from octavo_scheduler.frontend.adapters import peft_config, reader
from octavo_scheduler.frontend.adapters.targets import targets_of
from tests.support import adapters, backends, in_process, oracle
from tests.support.adapters import assert_equals_peft
from tests.support.checkpoints import edit_json, write_llama
from tests.support.in_process import params
from tests.support.servers import random_prompt

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def three(tiny_llama, tmp_path_factory):
    """Adapters of different ranks, types and layers."""
    kinds = [
        {},
        {"r": 19, "dtype": torch.bfloat16},
        {"r": 1, "dtype": torch.float16, "target_modules": ["v_proj", "up_proj"]},
    ]
    return [
        adapters.write(tmp_path_factory.mktemp("adapter"), tiny_llama, seed, **settings)
        for seed, settings in enumerate(kinds)
    ]


def test_each_family_equals_pefts_merged_model(family, tmp_path):
    worker = assert_equals_peft(family, tmp_path)
    shapes = {}
    for target in worker.rank.backend.adapters.targets:
        shapes[target.module] = target.outputs.stop, target.inputs.stop
    assert shapes == targets_of(json.loads(worker.served.spec.config_json))


@pytest.mark.parametrize("name", backends.ALL)
def test_each_back_end_equals_pefts_merged_model(tiny_llama, tmp_path, name):
    settings = {"r": 20, "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj"]}
    assert_equals_peft(tiny_llama, tmp_path, settings, **backends.options(name))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 9},
        {"rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp.*": 7}},
        {"alpha_pattern": {"layers.0.self_attn.v_proj": 20, "gate_proj": 0.5}},
        {"layers_to_transform": [1], "target_modules": ["k_proj", "gate_proj"]},
        {"target_modules": r".*\.(o|down)_proj", "exclude_modules": ["layers.0.mlp.down_proj"]},
        {"target_modules": "all-linear", "init_lora_weights": "gaussian", "lora_dropout": 0.3},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "r": 70},
    ],
)
def test_pefts_settings_are_followed(tiny_llama, tmp_path, settings):
    assert_equals_peft(tiny_llama, tmp_path, settings)


@pytest.mark.parametrize("head_size", [4, 6, 12])
def test_sections_that_end_within_a_panel_or_a_vector(tmp_path, head_size):
    assert_equals_peft(write_llama(tmp_path / "base", head_dim=head_size), tmp_path, {"r": 3})


def mixed_requests(worker, folders, lengths=(9, 1, 30, 5, 5, 17, 3), count=6):
    kinds = [None, *map(worker.adapter, folders)]
    return [
        (random_prompt(length), params(count, adapter=kinds[index % len(kinds)]))
        for index, length in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    "options",
    [
        *(backends.options(name) for name in backends.CPU),
        {"compute_dtype": "bfloat16", "kv_cache_dtype": "auto"},
        {"quantization": "int4"},
    ],
    ids=str,
)
def test_a_requests_bits_are_the_same_alone_and_among_other_adapters(tiny_llama, three, options):
    worker = in_process.Worker(tiny_llama, **options)
    requests = mixed_requests(worker, three)
    together = worker.run(requests, budget=40)
    assert together == [worker.run([each], budget=7)[0] for each in requests]
    assert together[0] == in_process.Worker(tiny_llama, **options).run(requests[:1])[0]


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_gpu")
def test_so_they_are_on_deterministic_triton_whose_graphs_serve_later_adapters(tiny_llama, three):
    worker = in_process.Worker(tiny_llama, deterministic=True, **backends.options("triton"))
    requests = mixed_requests(worker, three[:2], (2, 3, 2), count=3)
    alone = worker.run(requests[1:2])
    runner = worker.rank.runner
    eager = runner.num_steps - runner.forward_graphs.replayed.total()
    together = worker.run(requests)
    assert together[1:2] == alone
    assert runner.num_steps - runner.forward_graphs.replayed.total() == eager
    for (tokens, logprobs), right in zip(
        together, in_process.Worker(tiny_llama).run(requests), strict=True
    ):
        assert (tokens, logprobs) == (right[0], pytest.approx(right[1], abs=1e-4))


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"compute_dtype": "bfloat16"}])
def test_an_adapter_on_narrower_weights_stays_near_the_merged_model(tmp_path, options):
    base = in_process.Worker(write_base(tmp_path), **options)
    adapter = adapters.write(tmp_path / "adapter", tmp_path)
    prompt = random_prompt(20)
    ((tokens, logprobs),) = base.run([(prompt, params(12, adapter=base.adapter(adapter)))])
    errors = [
        (oracle.logprobs(model, prompt, tokens)[range(12), tokens] - torch.tensor(logprobs)).abs()
        for model in (adapters.merged(tmp_path / "merged", tmp_path, adapter), tmp_path)
    ]
    assert errors[0].mean() < errors[1].mean() / 20


def write_base(folder):
    """Its widths are multiples of 32, so that bfloat16 arithmetic passes on rounded inputs."""
    return write_llama(folder, hidden_size=96, intermediate_size=96)


def test_more_adapters_than_slots_and_in_pieces_change_no_answer(tiny_llama, three, monkeypatch):
    roomy = in_process.Worker(tiny_llama)
    requests = mixed_requests(roomy, three)
    expected = roomy.run(requests)
    monkeypatch.setattr(reader, "PIECE_BYTES", 1)
    requests = mixed_requests(roomy, three)
    assert len(requests[1][1].adapter.pieces) == 2  # one for each layer
    for speculation in ("off", "ngram"):
        settings = {"max_loras": 1, "speculation": speculation, "preemption_mode": "swap"}
        cramped = in_process.Worker(tiny_llama, num_blocks=4, scheduler=settings)
        assert cramped.run(requests) == expected
        assert cramped.counts["adapter_loads"] > len(three)


def test_an_adapter_that_finds_no_memory_fails_only_its_own_requests(tiny_llama, three):
    worker = in_process.Worker(tiny_llama)
    requests = mixed_requests(worker, three[:2], (9, 4, 7))
    expected = worker.run(requests)
    load = worker.rank.backend.adapters.load

    def fail_at_rank_19(slot, modules):
        load(slot, modules)
        if any(len(each.a) == 19 for each in modules.values()):
            raise torch.OutOfMemoryError("CUDA out of memory")

    worker.rank.backend.adapters.load = fail_at_rank_19
    assert worker.run(requests) == [*expected[:2], ([wire.NO_TOKEN], [])]


@pytest.fixture(scope="module")
def read(tiny_llama):
    return in_process.Worker(tiny_llama).adapter


@pytest.fixture
def adapter(three, tmp_path):
    return shutil.copytree(three[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "setting bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["gate.weight"]}, "experts or routers"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": None}, "no peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 5}, r"lora_A.weight has the shape \[4, 100\], .* imply \[5, 100\]"),
        ({"r": 513}, "from 1 to 512"),
        ({"r": "4"}, "rank r"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"target_modules": ["q_proj"]}, "down_proj.*target_modules leave out"),
        ({"layers_to_transform": 0}, r"layers\.1.*leave out"),
        ({"rank_pattern": {"(": 4}}, "adapter_config.json is not valid"),
        ({"rank_pattern": [4]}, "adapter_config.json is not valid"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused_by_name(read, adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(FatalError, match=message):
        read(adapter)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{Q_PROJ}.lora_B.weight", None, "only one of lora_A and lora_B"),
        (f"{Q_PROJ}.lora_B.weight", torch.ones(64, 4), r"shape \[64, 4\]"),
        (f"{Q_PROJ}.lora_B.weight", torch.ones(96, 4, dtype=torch.int8), "type I8"),
        (f"{Q_PROJ}.lora_A.weight", torch.full((4, 72), torch.nan), "not finite"),
        (f"{Q_PROJ}.lora_A.weight", torch.full((4, 72), 1e6).half(), "not finite"),
        (f"{Q_PROJ}.lora_magnitude_vector", torch.ones(96), "lora_magnitude_vector"),
        (f"{Q_PROJ.replace('0', '2')}.lora_A.weight", torch.ones(4, 72), r"layers\.2"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(4, 72), "lm_head"),
        ("base_model.model.lm_head.base_layer.weight", torch.ones(999, 72), "resizes the vocab"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(read, adapter, name, tensor, message):
    file = adapter / "adapter_model.safetensors"
    tensors = load_file(file) | {name: tensor}
    save_file({key: each for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(FatalError, match=message):
        read(adapter)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("size", [None, 0, 100])
def test_a_missing_or_damaged_file_is_named(read, adapter, name, size):
    (adapter / name).unlink() if size is None else os.truncate(adapter / name, size)
    with pytest.raises(FatalError, match=name):
        read(adapter)


def test_only_a_setting_that_peft_acts_on_is_refused(read, adapter):
    expected = read(adapter).digest
    edit_json(adapter / "adapter_config.json", unsloth_training_method="lora", unsloth_fixed=True)
    assert read(adapter).digest == expected
    followed_or_harmless = {
        *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "eva_config", "r"),
        *("ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "inference_mode"),
        *("init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha", "revision"),
        *("lora_dropout", "megatron_core", "peft_type", "peft_version", "qalora_group_size"),
        *("rank_pattern", "runtime_config", "target_modules", "task_type", "use_rslora"),
    }
    assert vars(peft.LoraConfig()).keys() - {"_custom_modules"} == (
        followed_or_harmless | peft_config.UNFOLLOWED
    )


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_on_the_head(tmp_path, name, is_tied):
    """Merging would change a tied embedding too, so the oracle is peft's unmerged model."""
    base = write_llama(tmp_path / "base", tie_word_embeddings=is_tied)
    folder = adapters.write(tmp_path / "adapter", base, target_modules=["lm_head", "q_proj"])
    worker, prompt = in_process.Worker(base, **backends.options(name)), random_prompt(40)
    requests = [(prompt, params(3, adapter=each)) for each in (worker.adapter(folder), None)]
    adapted = peft.PeftModel.from_pretrained(oracle.load(base, torch.float32), folder)
    models = adapted, oracle.model(base, torch.float32)
    for (tokens, logprobs), model in zip(worker.run(requests), models, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert logprobs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=1e-4)


def test_the_limits(read, adapter):
    assert peft_config.MAX_RANK == lora.MAX_RANK
    os.truncate(adapter / "adapter_model.safetensors", MAX_ADAPTER_BYTES + 1)
    with pytest.raises(FatalError, match=f"the limit is {MAX_ADAPTER_BYTES}"):
        read(adapter)


def test_the_digest_follows_the_weights_and_their_scales_alone(read, adapter, three):
    file = adapter / "adapter_config.json"
    edit_json(file, base_model_name_or_path="elsewhere", a_later_setting=False)
    file.write_text(file.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    assert read(adapter) == read(three[0]) != read(three[1])
    file.write_text(file.read_text("utf-8-sig"))
    edit_json(file, lora_alpha=7)
    assert read(adapter) != read(three[0])
