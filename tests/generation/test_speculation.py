"""Servers with speculation give the bits of one without, and say what they drafted."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

import octavo
from benchmarks.real_text import COPY_OR_EDIT, OPEN_CHAT
from octavo.commands import vllm_flags
from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import draft_model, model
from tests.support import checkpoints
from tests.support.checkpoints import SMOLLM
from tests.support.servers import (
    beam_request,
    chat,
    joined,
    random_prompt,
    request,
    run,
    scheduler,
    serve,
    wait_until,
)

FEW = list(range(40, 44))  # allowed tokens, so that even a random model repeats itself
STYLES = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "n": 3},
    {"temperature": 1, "allowed_token_ids": FEW, "frequency_penalty": 0.2, "n": 2},
    {"allowed_token_ids": FEW, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"temperature": 1, "constraint": {"regex": "[ab]*"}, "frequency_penalty": 0.1},
    {"constraint": {"regex": '"[a-c]{40}","[x-z]*'}, "n": 2},
    {"ignore_eos": False, "allowed_token_ids": FEW, "stop_token_ids": FEW[:2], "min_tokens": 70},
]
REQUESTS = [
    request(random_prompt(40 + i), max_tokens=200, seed=i, logprobs=True, top_logprobs=2, **style)
    for i, style in enumerate(STYLES)
] + [beam_request(random_prompt(9), 2)]


def choices(replies):
    return [list(reply.choices) for reply in replies]


def drafter(name, draft):
    return {"draft_model": draft, "draft_quantization": "int4"} if name == "draft" else {}


def through_a_sigkill(server, victim, requests, **options):
    """Streams the requests. Their worker dies after some drafts, and another then joins."""

    def read(message):
        messages = list(server.api.StreamGenerate(message, timeout=240))
        return [joined(messages, index) for index in range(message.n or 1)]

    accepted = server.metric("spec_decode_num_accepted_tokens_total")
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = pool.map(read, requests)
        wait_until(lambda: server.metric("spec_decode_num_accepted_tokens_total") > accepted)
        victim.popen.kill()
        assert wait_until(lambda: server.stats().num_migrations)
        with server.worker(**options):
            return list(answers)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with serve(tiny_llama, speculation="off", num_blocks=256) as server:
        yield server


@pytest.fixture(scope="module")
def perfect(tiny_llama):
    """Every greedy draft is right, since the model drafts for itself."""
    options = {"draft_model": tiny_llama, "draft_quantization": "none", "num_speculative_tokens": 7}
    with serve(tiny_llama, max_model_len=100, num_blocks=256, **options) as server:
        yield server


@pytest.mark.parametrize("name", ["ngram", "draft"])
def test_every_kind_of_request_alone_together_swapped_and_through_a_sigkill(
    tiny_llama, plain, name
):
    replies = plain.together(REQUESTS)
    assert not any(reply.usage.draft_tokens for reply in replies)
    expected = choices(replies)
    options = {"num_speculative_tokens": 3, "preemption_mode": "swap", **drafter(name, tiny_llama)}
    with scheduler(tiny_llama, **options) as server, server.worker(num_blocks=64) as victim:
        alone = [server.api.Generate(each) for each in REQUESTS]
        assert choices(alone) == expected
        assert alone[0].fingerprint == replies[0].fingerprint
        usages = [reply.usage for reply in alone]
        assert all(0 < u.accepted_draft_tokens <= u.draft_tokens for u in usages[2:-1]), usages
        assert not usages[-1].draft_tokens
        for metric, field in (("draft", "draft_tokens"), ("accepted", "accepted_draft_tokens")):
            total = sum(getattr(usage, field) for usage in usages)
            assert server.metric(f"spec_decode_num_{metric}_tokens_total") == total
        assert choices(server.together(REQUESTS)) == expected
        assert server.stats().num_swaps
        assert through_a_sigkill(server, victim, REQUESTS, num_blocks=64) == expected
        assert server.is_idle()


@pytest.mark.parametrize("ending", ["stop_token_ids", "stop", "max_tokens", "the context"])
def test_an_answer_that_ends_within_a_draft(plain, perfect, ending):
    """Its first token comes with the prompt, and then each step gives eight."""
    settings = {"logprobs": True, "allowed_token_ids": range(3, 3 + 128)}
    prompt = random_prompt(20)
    whole = plain.choice(prompt, max_tokens=9, **settings)
    lengths = set()
    for length in range(2, 9):
        own = limit = {"max_tokens": 30, "ignore_eos": False} | {
            "stop_token_ids": {"stop_token_ids": [whole.token_ids[length - 1]]},
            "stop": {"stop": [whole.text[length - 2 : length]]},
        }.get(ending, {"max_tokens": length})
        if ending == "the context":
            prompt, own = random_prompt(100 - length), {"max_tokens": None}
        expected = plain.generate(prompt, **settings, **limit)
        messages = list(perfect.stream(prompt, **settings, **own))
        assert joined(messages) == expected.choices[0]
        usage = messages[-1].usage
        assert usage.completion_tokens == expected.usage.completion_tokens <= length
        assert usage.accepted_draft_tokens == max(0, usage.completion_tokens - 2)
        lengths.add(usage.completion_tokens)
    assert len(lengths) > 3
    wait_until(perfect.is_idle)


def test_the_usage_of_each_api_and_the_log(perfect):
    counts = {"draft_tokens": 14, "accepted_draft_tokens": 14}
    body = {"temperature": 0, "ignore_eos": True, "prompt": [5, 6], "max_tokens": 17}
    usage = json.loads(perfect.post("/v1/completions", body)[2])["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 0} | counts
    wait_until(lambda: counts.items() <= perfect.process.events("request ended")[-1].items())
    body = {"temperature": 0, "input": "one", "max_output_tokens": 17}
    usage = json.loads(perfect.post("/v1/responses", body)[2])["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": 0} | counts
    with octavo.Client(perfect.address) as client:
        usage = client.generate([5, 6], temperature=0, ignore_eos=True, max_tokens=17).usage
    assert usage == octavo.replies.Usage(2, 17, 0, **counts)


def load_draft(target, draft, **options):
    config = SchedulerConfig(str(target), draft_model=str(draft), **options)
    return draft_model.load(config, model.load(config))


def test_a_draft_model_with_other_tokens_is_refused_at_start(tiny_llama, tiny_gpt2):
    with run("scheduler", tiny_llama, draft_model=tiny_gpt2) as process:
        said = process.failure()
    assert f"--draft-model {tiny_gpt2}: its vocabulary is not the served model's" in said
    assert not [line for line in said.splitlines() if "listening" in line]


def test_which_vocabularies_match(tiny_llama, tiny_gpt2, tmp_path):
    with pytest.raises(FatalError, match="it has embeddings for only 299 of 300 tokens"):
        load_draft(tiny_llama, checkpoints.write_llama(tmp_path / "few", vocab_size=299))
    with pytest.raises(FatalError, match="its vocabulary is not"):
        load_draft(tiny_llama, tiny_gpt2, tokenizer=str(tiny_llama))
    padded = checkpoints.write_llama(tmp_path / "padded", vocab_size=320)
    tokenizer = transformers.AutoTokenizer.from_pretrained(padded)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(padded)
    assert load_draft(tiny_llama, padded).vocab_size == 300
    for file in padded.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(FatalError, match=r"--draft-model .* has no tokenizer\.json"):
        load_draft(tiny_llama, padded)
    assert load_draft(tiny_llama, padded, tokenizer=str(tiny_llama))


def test_options_that_do_not_go_together(tiny_llama):
    with pytest.raises(FatalError, match="--speculation draft needs --draft-model"):
        SchedulerConfig(speculation="draft")
    with pytest.raises(FatalError, match="--speculation ngram or --draft-model, not both"):
        load_draft(tiny_llama, tiny_llama, speculation="ngram")
    assert load_draft(tiny_llama, "/no/such/model", speculation="off") is None


def test_vllms_flags_for_speculation_point_to_ours():
    for arguments in (["--speculative-config", "{}"], ["--speculative_model=small"]):
        with pytest.raises(FatalError, match="--draft-model"):
            vllm_flags.translate(arguments)


def test_the_log_says_how_each_worker_drafts(plain, perfect):
    methods = [
        each.process.await_event("worker joined")["speculation"] for each in (plain, perfect)
    ]
    assert methods == ["off", "draft"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ngram", "draft"])
def test_two_ranks(tiny_llama, tmp_path, name):
    """The draft model's three KV heads would not divide between them."""
    draft = checkpoints.write_llama(tmp_path, num_key_value_heads=3)
    options = {"tensor_parallel_size": 2, "num_blocks": 256}
    with serve(tiny_llama, speculation="off", **options) as server:
        expected = choices(server.together(REQUESTS))
    for depth in ({"num_speculative_tokens": 3}, {}):
        with serve(tiny_llama, **options, **depth, **drafter(name, draft)) as server:
            assert choices(server.together(REQUESTS)) == expected
            assert not depth or server.metric("spec_decode_num_accepted_tokens_total") > 20


@pytest.fixture(scope="module")
def real_text():
    """Requests for the real model, and their answers without speculation."""
    long_text = {"type": "string", "minLength": 500}
    schema = {"type": "object", "properties": {"copy": long_text}, "required": ["copy"]}
    styles = [
        (COPY_OR_EDIT[0], {}),
        (COPY_OR_EDIT[4], {"temperature": 0.7, "repetition_penalty": 1.02, "stop": ["Mars"]}),
        (COPY_OR_EDIT[1], {"temperature": 0.5, "constraint": {"json_schema": json.dumps(schema)}}),
        (OPEN_CHAT[0], {"temperature": 0.7, "n": 2}),
    ]
    requests = [
        request(None, chat=chat(text), max_tokens=80, seed=1, logprobs=True, **style)
        for text, style in styles
    ]
    with serve(SMOLLM, speculation="off", num_blocks=256) as server:
        return requests, choices(server.together(requests))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ngram", "draft"])
def test_a_real_model_on_real_text_through_a_sigkill(real_text, name):
    requests, expected = real_text
    options = {"num_speculative_tokens": 4, **drafter(name, SMOLLM)}
    with scheduler(SMOLLM, **options) as server, server.worker(num_blocks=256) as victim:
        replies = server.together(requests)
        assert choices(replies) == expected
        assert all(reply.usage.accepted_draft_tokens for reply in replies[:3])
        assert through_a_sigkill(server, victim, requests, num_blocks=256) == expected
