"""The oracle for a quantised model: transformers, on its dequantised weights."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from octavo_common import families, tensor_names
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.loading.quantize import quantize
from tests.support import in_process, oracle, quantized
from tests.support.servers import random_prompt

PROMPT = random_prompt(40)


def load(source, **options):
    """As the scheduler does."""
    paths = {name: str(value) for name, value in options.items()}
    return model.load(SchedulerConfig(model=str(source), **paths))


def dequantized(path, source):
    """What Octavo reads from `path` for each tensor of the plain model in the folder `source`."""
    served = load(path, tokenizer=source) if path.is_dir() else load(path)
    config = json.loads(served.spec.config_json)
    checkpoint, family = Checkpoint(str(path), None, config), families.of(config)
    tensors = {}
    for name, plain in load_file(source / "model.safetensors").items():
        own = tensor_names.canonical(name)
        if tensor_names.is_unloaded(name) or family.is_unused(own):
            tensors[name] = plain.float()
        elif match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", own):
            is_interleaved = family.experts(0).is_interleaved
            tensors[name] = _stacked(checkpoint, *match.groups(), plain.shape, is_interleaved)
        elif own.startswith("transformer.h.") and plain.ndim == 2:  # GPT-2's are transposed
            stored = checkpoint.quantized(own.removesuffix(".weight"), *plain.shape[::-1])
            whole = stored and quantized.whole(stored).dequantize().T
            tensors[name] = whole if stored else _read(checkpoint, own, plain.shape)
        else:
            tensors[name] = _read(checkpoint, own, plain.shape)
    return tensors


def _read(checkpoint, name, shape):
    if len(shape) == 2 and (stored := checkpoint.quantized(name.removesuffix(".weight"), *shape)):
        return quantized.whole(stored).dequantize()
    return checkpoint.tensor(name, *shape).float()


def _stacked(checkpoint, module, kind, bias, shape, is_interleaved):
    """One of transformers' tensors for all of a layer's experts."""
    count, outputs, *inputs = (shape[0], *shape[:0:-1]) if is_interleaved else shape
    kinds = [kind] if checkpoint.has_weight(f"{module}.0.{kind}_proj") else ["gate", "up"]
    experts = []
    for index in range(count):
        names = [f"{module}.{index}.{each}_proj.{'bias' if bias else 'weight'}" for each in kinds]
        parts = [_read(checkpoint, name, (outputs // len(kinds), *inputs)) for name in names]
        experts.append(torch.stack(parts, int(is_interleaved)).flatten(0, 1))
    return torch.stack([each.t() for each in experts] if is_interleaved else experts)


def replace_weights(source, tensors):
    save_file({name: t.contiguous() for name, t in tensors.items()}, source / "model.safetensors")


def errors(path, exact, prompt=PROMPT, **options):
    """How far the logprobs of an answer lie from transformers' for the model in `exact`."""
    tokens, logprobs = in_process.Worker(path, **options).generate(prompt, 8)
    expected = oracle.logprobs(exact, prompt, tokens)[range(len(tokens)), tokens]
    return (torch.tensor(logprobs) - expected).abs()


def rounded(name, weight):
    return quantized.whole(quantize(name, weight.__getitem__, *weight.shape)).dequantize()
