"""Random LoRA adapters, written by peft, and the models that peft makes by merging them."""

import re

import peft
import pytest
import torch
import transformers

from tests.support import in_process, oracle
from tests.support.in_process import params
from tests.support.servers import random_prompt


def write(folder, base, seed=0, dtype=torch.float32, std=0.1, **settings):
    """It is for all the linear layers of attention and of dense MLPs, unless told otherwise."""
    model = oracle.load(base, torch.float32)
    names = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D)
    }
    targets = sorted(names - {"lm_head", "project_in", "project_out"})
    if any("experts" in name for name, _ in model.named_modules()):  # peft would take those too
        targets = [name for name in targets if re.match(r"\w_proj|in_proj|out_proj", name)]
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": targets, "task_type": "CAUSAL_LM"}
    if model.config.model_type == "gemma4":  # peft refuses the layers of its towers
        defaults["exclude_modules"] = r".*(vision|audio).*"
    defaults["fan_in_fan_out"] = model.config.model_type == "gpt2"
    adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
    torch.manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.normal_(std=std).to(dtype)
    adapted.save_pretrained(folder)
    return folder


def merged(folder, base, adapter):
    model = oracle.load(base, torch.float32)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(folder)
    return folder


def assert_equals_peft(base, folder, settings=None, **options):
    adapter = write(folder / "adapter", base, **settings or {})
    worker, prompt = in_process.Worker(base, **options), random_prompt(20)
    requests = [(prompt, params(4, adapter=each)) for each in (worker.adapter(adapter), None)]
    answers = worker.run(requests)
    both = merged(folder / "merged", base, adapter), base
    for (tokens, logprobs), model in zip(answers, both, strict=True):
        best, expected = oracle.logprobs(model, prompt, tokens).max(dim=1)
        assert (tokens, logprobs) == (expected.tolist(), pytest.approx(best.tolist(), abs=1e-4))
    assert answers[0][1] != pytest.approx(answers[1][1], abs=0.01)
    return worker
