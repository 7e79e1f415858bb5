"""Each feature as a GPU serves it: real processes, gRPC, and bfloat16, beside transformers.

Without a GPU they run in Triton's interpreter, which needs float16 and far shorter requests.
"""

import re
import shutil
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.quantization import samples, support
from tests.support import adapters, backends, checkpoints, families, oracle
from tests.support.servers import joined, random_prompt, request, scheduler, wait_until

pytestmark = pytest.mark.slow

HAS_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
LONG = 3000 if HAS_GPU else 140  # tokens in a prompt; either is more than one fixed segment
ANSWER = 40 if HAS_GPU else 4
SIZES = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 8192}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128}
PATTERN = "([12]==){3}"
CONSTRAINED = {"constraint": {"regex": PATTERN}, "max_tokens": 10, "ignore_eos": False}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.write_llama(tmp_path_factory.mktemp("llama"), dtype=DTYPE, **SIZES)


def add_worker(server, **options):
    options = {"dtype": str(DTYPE).removeprefix("torch.")} | backends.options("triton") | options
    prefix = () if HAS_GPU else (sys.executable, "-m", "tests.support.emulation")
    return server.worker(prefix=prefix, **options)


@contextmanager
def serving(model, requests, worker=None, **options):
    """Queues the requests before the worker joins, so that they share steps at any speed.

    It then checks that every step came from a graph, and that no kernel compiled meanwhile.
    """
    budget = 1000 if HAS_GPU else 100
    with scheduler(
        model, **{"max_num_batched_tokens": budget, "worker_wait": 280} | options
    ) as server:
        calls = [server.api.Generate.future(each, timeout=280) for each in requests]
        wait_until(lambda: server.num_requests() == len(requests))
        with add_worker(server, **{"num_blocks": 1024} | (worker or {})) as process:
            served = SimpleNamespace(server=server, replies=[call.result() for call in calls])
            served.choices = [reply.choices[0] for reply in served.replies]
            yield served
            process.popen.terminate()
            assert process.popen.wait(60) == 0
            (served.counts,) = process.events("steps run")
    assert served.counts["forward_graphs"] == served.counts["steps"] > 0
    assert served.counts["kernels_compiled"] == 0


def assert_follows_transformers(
    model, prompt, choice, *, is_greedy=True, rounding=0, quantiles=(0.5, 1)
):
    """Our median and largest errors are within three times transformers' own, in the same 16 bits.

    `rounding` allows for values of 8 bits, which transformers does not have.
    """
    exact, theirs = (
        oracle.logprobs(model, prompt, choice.token_ids, t).numpy() for t in (torch.float32, DTYPE)
    )
    bounds = 3 * np.quantile(np.abs(theirs - exact), quantiles) + rounding
    expected = exact[range(len(exact)), list(choice.token_ids)]
    if choice.logprobs:
        errors = np.abs([entry.logprob for entry in choice.logprobs] - expected)
        np.testing.assert_array_less(np.quantile(errors, quantiles), bounds)
    if is_greedy:
        np.testing.assert_array_less(np.quantile(exact.max(axis=1) - expected, quantiles), bounds)


def greedy(prompts, **settings):
    return [request(prompt, **{"max_tokens": ANSWER} | settings) for prompt in prompts]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_graphs(llama, kv_cache_dtype):
    """Prompts share steps with decodes, choices fork, and the worker sizes its own cache."""
    prompts = [random_prompt(length, length) for length in (1, 14, LONG)]
    worker = {"kv_cache_dtype": kv_cache_dtype} | ({"num_blocks": None} if HAS_GPU else {})
    with serving(llama, greedy(prompts, n=2), worker, max_num_seqs=16) as served:
        again = served.server.choice(prompts[-1], max_tokens=ANSWER, logprobs=True)
    assert served.counts["sampling_graphs"] >= ANSWER
    rounding = 0.15 if kv_cache_dtype == "int8" else 0
    assert_follows_transformers(llama, prompts[-1], again, rounding=rounding)
    for prompt, reply in zip(prompts, served.replies, strict=True):
        for choice in reply.choices:
            assert_follows_transformers(llama, prompt, choice, rounding=rounding)


def test_swaps(llama):
    prompts = [random_prompt(14, seed) for seed in range(3)]
    options = {"preemption_mode": "swap", "enable_prefix_caching": False}
    requests = greedy(prompts, max_tokens=6, logprobs=True)
    with serving(llama, requests, {"num_blocks": 4}, **options) as served:
        stats = served.server.stats()
    assert stats.num_swaps == stats.num_preemptions > 0
    for prompt, choice in zip(prompts, served.choices, strict=True):
        assert_follows_transformers(llama, prompt, choice)


def test_constraints(llama):
    requests = [request([5], temperature=1, seed=seed, top_p=0.9, **CONSTRAINED) for seed in (1, 2)]
    with serving(llama, [*requests, *greedy([[6, 7]])]) as served:
        pass
    assert served.counts["sampling_graphs"] == served.counts["steps"]
    assert all(re.fullmatch(PATTERN, choice.text) for choice in served.choices[:2])
    assert_follows_transformers(llama, [6, 7], served.choices[2])


def test_penalties_under_a_constraint(llama):
    edits = {"frequency_penalty": 2, "presence_penalty": 2, "logit_bias": {4: 1}}
    with serving(llama, [request([5], logprobs=True, **edits, **CONSTRAINED)]) as served:
        (choice,) = served.choices
    assert served.counts["sampling_graphs"] == served.counts["steps"]
    assert re.fullmatch(PATTERN, choice.text)
    assert {choice.text[i] for i in (0, 3)} == {"1", "2"}  # the penalty changes the digit
    assert_follows_transformers(llama, [5], choice, is_greedy=False)


def test_bad_words_and_requested_logprobs(llama):
    one, two = oracle.tokenizer(llama).convert_tokens_to_ids(["▁one", "▁two"])
    settings = {"bad_words": ["one one"], "logit_bias": {one: 100, two: 50}, "max_tokens": 4}
    with serving(
        llama, [request([5], logprobs=True, logprob_token_ids=[one], **settings)]
    ) as served:
        (choice,) = served.choices
    assert served.counts["sampling_graphs"] == served.counts["steps"]
    assert choice.text == " one two one two"
    assert [entry.top[0].logprob == entry.logprob for entry in choice.logprobs] == [True, False] * 2
    assert_follows_transformers(llama, [5], choice, is_greedy=False)


# The last two also round their inputs to 8 bits.
@pytest.mark.parametrize(("name", "rounding"), [("awq", 0), ("ct-w8a8", 0.15), ("ct-fp8", 0.3)])
def test_quantised_weights(tmp_path, name, rounding):
    source = samples.write_source(tmp_path / "source")
    exact = shutil.copytree(source, tmp_path / "exact")
    support.replace_weights(exact, support.dequantized(samples.FOLDER / name, source))
    prompts = [random_prompt(length, length) for length in (3, 20)]
    requests = greedy(prompts, logprobs=True)
    with serving(samples.FOLDER / name, requests, tokenizer=source) as served:
        pass
    for prompt, choice in zip(prompts, served.choices, strict=True):
        assert_follows_transformers(exact, prompt, choice, rounding=rounding)


def test_speculation(llama):
    """The model drafts for itself, under a mask too."""
    prompt = random_prompt(LONG // 2)
    constrained = request([5], constraint={"regex": "[a-z]{50}"}, max_tokens=6, ignore_eos=False)
    requests = [*greedy([prompt], max_tokens=2 * ANSWER), constrained]
    with serving(llama, requests, draft_model=llama, num_speculative_tokens=4) as served:
        pass
    assert served.replies[0].usage.accepted_draft_tokens >= ANSWER
    assert served.counts["sampling_graphs"] >= served.counts["steps"] - 1  # a first chunk has none
    assert re.fullmatch("[a-z]+", served.choices[1].text)
    assert_follows_transformers(llama, prompt, served.choices[0])


# Rounding gives a few tokens other experts, in transformers too, and their errors are then large.
@pytest.mark.parametrize(
    ("family", "quantiles"),
    [
        ("mixtral", [0.5]),
        ("ministral", [0.5, 1]),
        ("qwen3_5", [0.5, 1]),
        ("gemma4", [0.5, 1]),
        ("gemma4_moe", [0.5]),
        ("gpt_oss", [0.5]),
    ],
)
def test_kinds_of_layer(tmp_path, family, quantiles):
    model = families.write(tmp_path, family, dtype=DTYPE, **SIZES)
    prompts = [random_prompt(length, length) for length in (3, LONG // 3)]
    with serving(model, greedy(prompts, logprobs=True)) as served:
        pass
    for prompt, choice in zip(prompts, served.choices, strict=True):
        assert_follows_transformers(model, prompt, choice, quantiles=quantiles)


def test_lora(llama, tmp_path):
    lora = adapters.write(tmp_path / "lora", llama)
    models = {"": llama, "own": adapters.merged(tmp_path / "merged", llama, lora)}
    prompt = random_prompt(20)
    requests = [request(prompt, model=name, max_tokens=ANSWER, logprobs=True) for name in models]
    with serving(llama, requests, lora_modules=f"own={lora}") as served:
        pass
    assert served.choices[0].token_ids != served.choices[1].token_ids
    for model, choice in zip(models.values(), served.choices, strict=True):
        assert_follows_transformers(model, prompt, choice)


def test_deterministic_gives_the_same_bits_alone_and_in_a_batch(llama, monkeypatch):
    monkeypatch.setenv("CHECKS_ITSELF", "1")
    lengths = [LONG, 9, *(range(5, 400, 7) if HAS_GPU else [])]
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    sampling = {"temperature": 1, "top_p": 0.9, "seed": 1, "logprobs": True, "top_logprobs": 20}
    requests = greedy(prompts[::-1], **sampling)
    options = {"enable_prefix_caching": False, "num_speculative_tokens": 2}
    with serving(llama, requests, {"deterministic": True}, **options) as served:
        alone = [served.server.api.Generate(each, timeout=240).choices[0] for each in requests]
    assert alone == served.choices
    assert_follows_transformers(llama, prompts[0], alone[-1], is_greedy=False)


def test_a_deterministic_hybrid_gives_the_same_bits_in_a_batch_alone_and_from_a_snapshot(tmp_path):
    """Prompts of two tokens repeat themselves, so they get drafts, most of which are rejected."""
    sizes = SIZES | {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if HAS_GPU else {}
    model = families.write(tmp_path, "qwen3_5", dtype=DTYPE, **sizes)
    lengths = [LONG // 3, 9, *(range(5, 400, 21) if HAS_GPU else [])]
    prompts = [[5 + token % 2 for token in random_prompt(n, n)] for n in lengths]
    sampling = {"temperature": 1, "seed": 1, "logprobs": True, "logit_bias": {5: 6, 6: 6}}
    requests = greedy(prompts, **sampling)
    options = {"num_speculative_tokens": 3, "preemption_mode": "swap"}
    worker = {"deterministic": True, "num_blocks": 400}
    with serving(model, requests, worker, **options) as served:
        alone = [served.server.api.Generate(each, timeout=240) for each in requests * 2]
    assert [reply.choices[0] for reply in alone] == served.choices * 2
    assert any(reply.usage.cached_tokens for reply in alone)
    assert any(r.usage.draft_tokens > r.usage.accepted_draft_tokens for r in served.replies)
    assert_follows_transformers(model, prompts[0], served.choices[0], is_greedy=False)


def test_failover_between_two_workers_on_one_card(llama):
    settings = {
        "temperature": 1,
        "seed": 1,
        "logprobs": True,
        "max_tokens": 5000 if HAS_GPU else 12,
    }
    with scheduler(llama, speculation="off", max_num_seqs=8) as server, ExitStack() as stack:
        options = {"deterministic": True, "num_blocks": 512}
        workers = [stack.enter_context(add_worker(server, **options)) for _ in range(2)]
        stream = server.stream(random_prompt(9), **settings)
        messages = [next(stream)]
        (busy,) = [each.pid for each in server.stats().workers if each.num_running]
        next(each for each in workers if each.popen.pid == busy).popen.kill()
        messages += stream
        assert server.stats().num_migrations == 1
        undisturbed = server.choice(random_prompt(9), **settings)
    assert joined(messages).logprobs == undisturbed.logprobs
