"""transformers in float32, as the judge of right answers."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@cache
def model(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@cache
def tokenizer(source):
    return AutoTokenizer.from_pretrained(source)


@torch.no_grad()
def logits(source, prompt, output):
    """A row for each output token, from just before it."""
    return model(source)(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1]


def logprobs(source, prompt, output):
    return logits(source, prompt, output).log_softmax(dim=1)


def greedy(source, prompt, count, **settings):
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0} | settings
    output = model(source).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings
    )
    return output[0, len(prompt) :].tolist()
