"""The oracle for a quantised model: transformers, on its dequantised weights."""

import json

import torch
from safetensors.torch import load_file, save_file

from octavo_common import tensor_names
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
    checkpoint = Checkpoint(str(path), None, json.loads(served.spec.config_json))
    tensors = {}
    for name, plain in load_file(source / "model.safetensors").items():
        own = tensor_names.canonical(name)
        module = own.removesuffix(".weight")
        is_transposed = own.startswith("transformer.h.")  # in GPT-2
        shape = plain.shape[::-1] if is_transposed else plain.shape
        if plain.ndim == 2 and (stored := checkpoint.quantized(module, *shape)):
            weight = quantized.whole(stored).dequantize()
            tensors[name] = weight.T if is_transposed else weight
        else:
            tensors[name] = checkpoint.tensor(own, *plain.shape).float()
    return tensors


def replace_weights(source, tensors):
    save_file({name: t.contiguous() for name, t in tensors.items()}, source / "model.safetensors")


def errors(path, exact, prompt=PROMPT, **options):
    """How far the logprobs of an answer lie from transformers' for the model in `exact`."""
    tokens, logprobs = in_process.Worker(path, **options).generate(prompt, 8)
    expected = oracle.logprobs(exact, prompt, tokens)[range(len(tokens)), tokens]
    return (torch.tensor(logprobs) - expected).abs()


def rounded(name, weight):
    return quantized.whole(quantize(name, weight.__getitem__, *weight.shape)).dequantize()
