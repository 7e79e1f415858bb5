"""transformers in float32, as the judge of right answers."""

from functools import cache

import tokenizers
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    TokenizersBackend,
)
from transformers.utils import cached_file


def load(source, dtype):
    is_causal = type(AutoConfig.from_pretrained(source)) in MODEL_FOR_CAUSAL_LM_MAPPING
    kind = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    return kind.from_pretrained(source, dtype=dtype)


model = cache(load)


def tokenizer_json(source):
    return tokenizers.Tokenizer.from_file(cached_file(source, "tokenizer.json"))


@cache
def tokenizer(source):
    """tokenizer.json with the chat template. `AutoTokenizer` would split by its class's rules."""
    named = AutoTokenizer.from_pretrained(source)
    return TokenizersBackend(
        tokenizer_object=tokenizer_json(source),
        chat_template=named.chat_template,
        bos_token=named.bos_token,
        eos_token=named.eos_token,
    )


@torch.no_grad()
def logits(source, prompt, output, dtype=torch.float32):
    """A row for each output token, from just before it."""
    ids = torch.tensor([[*prompt, *output]])
    return model(source, dtype)(ids).logits[0, len(prompt) - 1 : -1].float()


def logprobs(source, prompt, output, dtype=torch.float32):
    return logits(source, prompt, output, dtype).log_softmax(dim=1)


@torch.no_grad()
def next_logprobs(source, tokens):
    return model(source, torch.float32)(torch.tensor([tokens])).logits[0, -1].log_softmax(dim=0)


def greedy(source, prompt, count, **settings):
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0} | settings
    output = model(source, torch.float32).generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings
    )
    return output[0, len(prompt) :].tolist()


def beams(source, prompt, width, count, stop_ids, **settings):
    """Every beam's output, best first, and their scores."""
    ids = torch.tensor([prompt])
    result = model(source, torch.float32).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        num_beams=width,
        num_return_sequences=width,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    outputs = []
    for padded in result.sequences[:, len(prompt) :].tolist():
        ends = [index + 1 for index, token in enumerate(padded) if token in stop_ids]
        outputs.append(padded[: min(ends, default=None)])
    return outputs, result.sequences_scores.tolist()
