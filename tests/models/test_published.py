"""The configs and the layouts of published checkpoints, which are too large to run in a test."""

import re
from copy import deepcopy

import pytest
import torch

from octavo_common import architectures, families, quantization, tensor_names
from octavo_common.errors import FatalError
from octavo_scheduler.frontend import model_config
from tests.models import published
from tests.models.published.configs import CONFIGS
from tests.support import in_process
from tests.support.families import assert_equals_transformers


def completed(config):
    return model_config.complete(deepcopy(config), "config.json")


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_is_accepted_as_it_stands(name):
    settings, stated = completed(CONFIGS[name]), published.text_of(CONFIGS[name])
    assert settings["model_type"] == stated["model_type"]
    assert architectures.max_positions(settings) == stated["max_position_embeddings"]
    assert settings["tie_word_embeddings"] == stated.get("tie_word_embeddings", False)
    assert bool(quantization.scheme_of(settings)) == ("quantization_config" in stated)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_at_full_size_each_linear_module_has_transformers_shape(name):
    theirs = {
        tensor_names.canonical(f"{key}.weight"): tuple(module.weight.shape)
        for key, module in published.empty_model(CONFIGS[name]).named_modules()
        if isinstance(module, torch.nn.Linear)
        and not (key == "lm_head" or tensor_names.is_unloaded(key))
    }
    ours = families.of(completed(CONFIGS[name])).linears()
    assert {f"{key}.weight": (each.outputs, each.inputs) for key, each in ours.items()} == theirs


@pytest.mark.parametrize("name", CONFIGS)
def test_a_small_checkpoint_with_the_layout_equals_transformers(name, tmp_path):
    assert_equals_transformers(published.write(tmp_path, *published.small(name)))


def test_a_head_of_its_own_is_used_though_only_the_text_config_unties_it(tmp_path):
    """As in the larger Ministral 3 models. The whole model's config is tied by default."""
    config, tensors = published.small("Ministral-3-3B")
    config["text_config"]["tie_word_embeddings"] = False
    embedding = tensors["language_model.model.embed_tokens.weight"]
    tensors["language_model.lm_head.weight"] = embedding.flip(0)
    assert_equals_transformers(published.write(tmp_path, config, tensors))


@pytest.mark.parametrize("depth", [2, 3])
def test_a_fine_tune_that_was_saved_with_repeated_prefixes(depth, tmp_path):
    """Some versions of transformers also saved the tower inside the text model."""
    config, tensors = published.small("Qwen3.5-4B")
    prefixes = {"language_model": "language_model." * depth, "visual": "language_model.visual."}
    nested = {
        re.sub(r"(?<=^model\.)(\w+)\.", lambda match: prefixes[match[1]], name): tensor
        for name, tensor in tensors.items()
    }
    plain = published.write(tmp_path / "plain", config, tensors)
    folder = published.write(tmp_path / "nested", config, nested)
    assert_equals_transformers(folder, expected_folder=plain)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("Qwen3.6-27B", "output_gate_type", "sigmoid"),
        ("gemma-4-31B", "is_causal", False),
        ("gpt-oss-20b", "swiglu_limit", 5.0),
    ],
)
def test_another_value_of_a_published_setting_is_refused_by_name(name, setting, value):
    config = deepcopy(CONFIGS[name])
    published.text_of(config)[setting] = value
    with pytest.raises(FatalError, match=setting):
        completed(config)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("Qwen3.5-4B", "model.language_model.layers.0.linear_attn.conv1d.bias"),
        ("gemma-4-31B", "model.language_model.layers.1.self_attn.v_proj.weight"),
    ],
)
def test_a_tensor_beyond_the_published_ones_is_refused_by_name(name, tensor, tmp_path):
    config, tensors = published.small(name)
    with pytest.raises(FatalError, match=f"has the tensor {tensor}, which"):
        in_process.Worker(published.write(tmp_path, config, tensors | {tensor: torch.ones(4)}))


def test_a_setting_that_transformers_adds_is_not_harmless_for_starting_with_output():
    settings = completed(CONFIGS["Qwen3.6-27B"]) | {"output_scale": 2}
    with pytest.raises(FatalError, match="the setting output_scale is 2"):
        architectures.check_settings(settings, {"output_scale": 1})
