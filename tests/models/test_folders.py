"""Model folders as people really have them. Each is read as transformers reads it, or refused."""

import hashlib
import json
import os
import shutil
from contextlib import contextmanager

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from octavo_common import architectures, hub, weights
from octavo_common.errors import FatalError
from octavo_common.families import RECORDS
from octavo_common.hashed_files import HashedFiles
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model, model_config
from tests.support import checkpoints, families, in_process
from tests.support.checkpoints import edit_json, write_llama
from tests.support.families import assert_equals_transformers

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def load(folder, **options):
    return model.load(SchedulerConfig(model=str(folder), **options))


@contextmanager
def edited_tensors(folder, name=weights.SINGLE):
    tensors = {key: each.clone() for key, each in load_file(folder / name).items()}
    yield tensors
    save_file(tensors, folder / name)


@pytest.mark.parametrize("change", [0, 0.5])
def test_a_tied_config_whose_head_is_stored_too(tmp_path, change):
    with edited_tensors(write_llama(tmp_path, tie_word_embeddings=True)) as tensors:
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding + change * torch.randn_like(embedding)
    assert_equals_transformers(tmp_path)
    loaded = in_process.Worker(tmp_path).rank.runner.model
    assert (loaded.head is loaded.embedding) == (not change)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClass"),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"transformers_weights": "../model.safetensors"}, "transformers_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("mixtral", {"num_experts_per_tok": 6}, "a token takes 6 experts, and there are 5"),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(
    folder_of, tmp_path, name, changes, message
):
    folder = shutil.copytree(folder_of(name), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=message):
        load(folder)


@pytest.mark.parametrize("kind", RECORDS)
def test_a_setting_that_a_later_transformers_adds_must_have_its_default(kind):
    settings = model_config.complete({"model_type": kind}, "config.json")
    architectures.check_settings(settings | {"qk_clip": None}, settings | {"qk_clip": None})
    with pytest.raises(FatalError, match="qk_clip is 8"):
        architectures.check_settings(settings | {"qk_clip": 8}, settings | {"qk_clip": None})


@pytest.mark.parametrize(
    "extra",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_a_tensor_that_the_model_would_leave_out_is_refused(folder, extra):
    with edited_tensors(folder) as tensors:
        tensors[extra] = torch.ones(96)
    with pytest.raises(FatalError, match=f"has the tensor {extra}, which the llama"):
        in_process.Worker(folder)


def test_tensors_that_change_nothing_are_passed_over(folder):
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(0.1)
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(100)
    assert_equals_transformers(folder)


def test_llamas_tensors_without_their_prefix(tmp_path):
    write_llama(tmp_path, tie_word_embeddings=True)
    transformers.AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "norm.weight" in load_file(tmp_path / weights.SINGLE)
    assert_equals_transformers(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["model.norm.weight"] = tensors["norm.weight"] + 1
    with pytest.raises(FatalError, match=r"has both (model\.)?norm\.weight and"):
        in_process.Worker(tmp_path)


def test_the_index_decides_between_a_tensor_and_its_stale_copies(tmp_path, tiny_llama):
    folder = write_llama(tmp_path, max_shard_size="50KB")
    listed = json.loads((folder / weights.INDEX).read_text())["weight_map"]
    for name in set(listed.values()) - {listed[DOWN]}:
        with edited_tensors(folder, name) as tensors:
            tensors[DOWN] = torch.zeros(72, 100)
    assert min(listed.values()) < listed[DOWN] < max(listed.values())
    assert_equals_transformers(folder, expected_folder=tiny_llama)


def test_transformers_weights_names_the_file(folder):
    shutil.copy(folder / weights.SINGLE, folder / "better.safetensors")
    with edited_tensors(folder) as tensors:
        tensors[DOWN].zero_()
    edit_json(folder / "config.json", transformers_weights="better.safetensors")
    assert_equals_transformers(folder)
    assert load(folder).weights.files == [folder / "better.safetensors"]


@pytest.mark.parametrize(("is_zip", "num_files"), [(True, 1), (False, 1), (True, 3)])
def test_pytorch_model_bin(tmp_path, folder_of, is_zip, num_files):
    folder = shutil.copytree(folder_of("opt"), tmp_path / "model")
    tensors = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    (folder / weights.SINGLE).unlink()
    names = (
        [f"pytorch_model-{i}.bin" for i in range(num_files)]
        if num_files > 1
        else ["pytorch_model.bin"]
    )
    listed = {name: names[index % num_files] for index, name in enumerate(tensors)}
    for file in names:
        own = {name: each for name, each in tensors.items() if listed[name] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization=is_zip)
    if num_files > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": listed}))
    assert_equals_transformers(folder, expected_folder=folder_of("opt"))
    assert weights.are_whole(load(folder).weights.files)
    os.truncate(folder / names[0], 3000)
    with pytest.raises(FatalError, match=f"{names[0]} is .*damaged"):
        in_process.Worker(folder)


def test_a_pickle_runs_no_code(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / weights.SINGLE).unlink()
    torch.save({"lm_head.weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(FatalError, match="holds more than tensors"):
        in_process.Worker(folder)
    assert not (folder / "made").exists()


def test_an_adapter_in_the_models_folder_is_named(folder):
    (folder / "adapter_config.json").write_text("{}")
    with capture_logs() as logs:
        load(folder)
    assert ["LoRA adapter, which is not applied" in log["event"] for log in logs] == [True]
    (folder / "config.json").unlink()
    with pytest.raises(FatalError, match="is a LoRA adapter: serve its base model"):
        load(folder)


def test_only_the_end_ids_that_a_file_states(folder):
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token="<s>")
    assert load(folder).eos_token_ids == {checkpoints.BOS}


def test_generation_settings_that_are_not_applied_are_named(folder):
    with capture_logs() as logs:
        load(folder)
        edit_json(folder / "config.json", temperature=0.3, top_p=0.5, top_k=50, num_beams=1)
        unapplied = {"typical_p": 0.5, "no_repeat_ngram_size": 2}
        edit_json(folder / "generation_config.json", top_p=0.9, max_new_tokens=9, **unapplied)
        load(folder)
    assert [(log["file"], log["settings"]) for log in logs] == [
        ("generation_config.json", ["no_repeat_ngram_size", "typical_p"]),
        ("config.json", ["temperature"]),
    ]


@pytest.mark.parametrize("name", ["default", "tool_use"])
def test_a_template_with_a_syntax_error_is_named_at_start(folder, name):
    (folder / "additional_chat_templates").mkdir()
    file = (
        "chat_template.jinja" if name == "default" else "additional_chat_templates/tool_use.jinja"
    )
    (folder / file).write_text("Hello\n{% for m in messages }")
    with capture_logs() as logs:
        assert bool(load(folder).chat_templates.own) == (name != "default")
    ((template, reason),) = [(log["template"], log["reason"]) for log in logs]
    assert template == name and reason.startswith("line 2: ")


def test_yarn_extends_the_context_past_max_position_embeddings(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    write_llama(tmp_path, family="qwen2", max_position_embeddings=64)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=yarn)
    assert load(tmp_path, max_model_len=256).spec.max_len == 256
    assert_equals_transformers(tmp_path, 240)
    with pytest.raises(FatalError, match="above the model's 256 positions"):
        load(tmp_path, max_model_len=257)


def test_mistral_with_layer_types(tmp_path):
    changes = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    edit_json(families.write(tmp_path, "ministral") / "config.json", **changes)
    assert_equals_transformers(tmp_path, 60)


COMMIT = "a" * 40


@pytest.fixture
def cached(folder, tmp_path, monkeypatch):
    """The model in a Hub cache with Xet's layout, as some/model. Its listing has more files."""
    cache = tmp_path / "cache"
    repository = cache / "models--some--model"
    snapshot = repository / "snapshots" / COMMIT
    for each in (
        snapshot,
        cache / "blobs/ff",
        *(repository / n for n in ("blobs", "refs", "trees")),
    ):
        each.mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for index, file in enumerate(folder.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        shutil.copy(file, cache / f"blobs/ff/{index:f>64}")
        (repository / "blobs" / digest).symlink_to(f"../../blobs/ff/{index:f>64}")
        (snapshot / file.name).symlink_to(f"../../blobs/{digest}")
    names = [*(file.name for file in folder.iterdir()), "trainer_state.json"]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "b"} for name in names}}
    (repository / f"trees/{COMMIT}.json").write_text(json.dumps(listing))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_offline_with_a_cache_that_lacks_files_that_are_not_needed(cached, folder):
    with pytest.raises(huggingface_hub.errors.IncompleteSnapshotError):
        huggingface_hub.snapshot_download("some/model", allow_patterns="*.json")
    assert hub.fetch("some/model", None, ["*.json"]) == cached
    assert_equals_transformers("some/model", expected_folder=folder)


def test_the_xet_caches_digest_is_used(cached, folder):
    expected = HashedFiles([folder / weights.SINGLE]).digest()
    os.truncate(cached / weights.SINGLE, 0)  # so that hashing it would give another
    assert HashedFiles([cached / weights.SINGLE]).digest() == expected
