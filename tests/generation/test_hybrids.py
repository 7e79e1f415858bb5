"""A served hybrid: its conversations hit the prefix cache, and its streams outlive a worker."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from transformers import AutoTokenizer

from tests.support import families, oracle, real_templates
from tests.support.servers import (
    beam_request,
    joined,
    random_prompt,
    request,
    scheduler,
    wait_until,
)

BLOCK_SIZE = 16
TAGS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Qwen3.5's own template, with its tags as tokens."""
    folder = tmp_path_factory.mktemp("hybrid")
    families.write(folder, "qwen3_5", vocab_size=300 + len(TAGS), max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = real_templates.source("qwen3_5_think")
    tokenizer.save_pretrained(folder)
    with scheduler(folder) as server, ExitStack() as stack:
        server.folder = folder
        server.add_worker = lambda: stack.enter_context(server.worker(num_blocks=1024))
        server.workers = [server.add_worker()]
        yield server


@pytest.mark.parametrize("thinks", [True, False])
def test_each_of_ten_turns_computes_at_most_two_blocks_more_than_attention_would(fleet, thinks):
    """Attention alone would hit every whole block that a prompt shares with the last sequence."""
    tokenizer, messages, last = oracle.tokenizer(fleet.folder), [], []
    for turn in range(10):
        messages.append({"role": "user", "content": f"{thinks} {turn}: " + "one two " * 7 * turn})
        chat = {"messages": messages, "template_kwargs": {"enable_thinking": thinks}}
        reply = fleet.api.Generate(request(None, chat=chat, max_tokens=30 + 11 * turn), timeout=60)
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=thinks
        )["input_ids"]
        assert reply.usage.prompt_tokens == len(prompt)
        same = [a == b for a, b in zip(prompt, last, strict=False)]
        shared = [*same, False].index(False) // BLOCK_SIZE * BLOCK_SIZE
        assert shared - 2 * BLOCK_SIZE <= reply.usage.cached_tokens <= max(shared, BLOCK_SIZE)
        last = [*prompt, *reply.choices[0].token_ids]
        answer = {"content": "three four " * (3 + turn), "reasoning": "five " * 20}
        messages.append({"role": "assistant"} | answer)
    assert reply.usage.cached_tokens > 400


def test_a_prompt_that_goes_on_from_an_answer_hits_the_answers_last_boundary(fleet):
    prompt = random_prompt(40, 99)
    answer = fleet.choice(prompt, max_tokens=100).token_ids
    reply = fleet.api.Generate(request([*prompt, *answer, 5, 6], max_tokens=1), timeout=60)
    assert reply.usage.cached_tokens == 139 // BLOCK_SIZE * BLOCK_SIZE


def test_more_choices_than_the_cache_has_states_for_are_refused_as_such(fleet):
    with pytest.raises(grpc.RpcError, match="no worker's KV cache has room for 128 sequences"):
        fleet.api.Generate(request([5], n=128, temperature=1), timeout=60)


def test_streams_and_beams_have_the_same_bits_through_a_sigkill(fleet):
    sampled = {"temperature": 1, "max_tokens": 600, "logprobs": True}
    requests = [
        beam_request(random_prompt(20), 3, max_tokens=300, ignore_eos=True),
        *(request(random_prompt(5 + 9 * i, i), seed=i, n=1 + i % 2, **sampled) for i in range(8)),
    ]
    expected = [list(fleet.api.Generate(each, timeout=120).choices) for each in requests]
    victim = fleet.workers[0].popen
    fleet.workers.append(fleet.add_worker())

    def read(message):
        messages = list(fleet.api.StreamGenerate(message, timeout=120))
        return [joined(messages, index) for index in range(message.n or 1)]

    def num_steps():
        return next(each.num_steps for each in fleet.stats().workers if each.pid == victim.pid)

    with ThreadPoolExecutor(len(requests)) as pool:
        first_step, answers = num_steps(), pool.map(read, requests)
        wait_until(lambda: num_steps() > first_step + 20)
        victim.kill()
        assert list(answers) == expected
    assert fleet.stats().num_migrations
    assert fleet.is_idle()
