"""Parallel sampling and beam search through the service."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from octavo_common.protos import generation_pb2 as pb
from tests.support import oracle, puppet
from tests.support.checkpoints import EOS
from tests.support.servers import (
    beam_request,
    fails,
    joined,
    random_prompt,
    request,
    scheduler,
    wait_until,
)

PROMPT = random_prompt(21)


def test_choices_differ_repeat_with_a_seed_and_start_with_the_single_answer(tiny):
    settings = {"temperature": 1, "max_tokens": 30, "logprobs": True}
    reply = tiny.generate(PROMPT, n=4, seed=5, **settings)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (21, 120)
    assert reply.choices[0] == tiny.choice(PROMPT, seed=5, **settings)
    messages = list(tiny.stream(PROMPT, n=4, seed=5, **settings))
    assert [joined(messages, index) for index in range(4)] == list(reply.choices)
    unseeded = [c for _ in range(2) for c in tiny.generate(PROMPT, n=4, **settings).choices]
    assert len({choice.text for choice in [*reply.choices, *unseeded]}) == 12


def test_a_stop_string_ends_only_its_own_choice(tiny):
    settings = {"temperature": 2, "max_tokens": 12, "n": 12, "seed": 1}
    free = tiny.generate(PROMPT, **settings).choices
    stopped = tiny.generate(PROMPT, stop=[" w1"], **settings).choices
    assert [c.text for c in stopped] == [c.text.split(" w1")[0] for c in free]
    assert {c.finish_reason for c in stopped} == {pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH}
    assert tiny.is_idle()


def test_eight_choices_hold_a_long_prompts_blocks_once(bare, worker):
    stream = bare.stream(random_prompt(512), n=8, max_tokens=10)
    worker.say([5] * 3)
    assert len(next(stream).choices) == 8
    assert bare.stats().workers[0].num_used_blocks == 512 // 16 + 8
    stream.cancel()
    wait_until(bare.is_idle)


@pytest.mark.parametrize(
    ("settings", "warper"),
    [
        ({"temperature": 0.7}, TopPLogitsWarper(1.0)),
        ({"temperature": 1, "top_k": 12}, TopKLogitsWarper(12)),
        ({"temperature": 1, "top_p": 0.5}, TopPLogitsWarper(0.5)),
        ({"temperature": 1.2, "min_p": 0.2}, MinPLogitsWarper(0.2)),
    ],
)
def test_sampled_frequencies_pass_a_chi_square_test(tiny, tiny_llama, settings, warper):
    logits = oracle.logits(tiny_llama, PROMPT, [0]).double()
    shares = warper(None, logits / settings["temperature"]).softmax(dim=1)[0]
    replies = tiny.together(
        request(PROMPT, max_tokens=1, n=128, seed=s, **settings) for s in range(40)
    )
    tokens = torch.tensor([choice.token_ids[0] for reply in replies for choice in reply.choices])
    seen, expected = tokens.bincount(minlength=len(shares)), shares * len(tokens)
    assert not seen[shares == 0].any()
    bins = [[token] for token in (expected >= 5).nonzero()[:, 0].tolist()]
    if (rare := (expected > 0) & (expected < 5)).any():
        bins.append(rare)
    assert len(bins) > 5
    statistic = sum((seen[b].sum() - expected[b].sum()) ** 2 / expected[b].sum() for b in bins)
    assert torch.special.gammaincc(torch.tensor((len(bins) - 1) / 2), statistic / 2) > 0.001


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize(("width", "min_tokens"), [(2, 0), (5, 0), (4, 3)])
def test_beam_rules_follow_transformers(
    tiny, tiny_llama, width, min_tokens, length_penalty, early_stopping
):
    stop_ids = list(range(3, 300, 7))  # so many that beams end at all lengths
    rules = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    message = beam_request(PROMPT, width, rules, min_tokens=min_tokens, stop_token_ids=stop_ids)
    choices = tiny.api.Generate(message).choices
    outputs, scores = oracle.beams(
        tiny_llama, PROMPT, width, 16, [EOS, *stop_ids], min_new_tokens=min_tokens, **rules
    )
    assert [choice.token_ids for choice in choices] == outputs
    assert [choice.beam_score for choice in choices] == pytest.approx(scores, abs=1e-4)


def test_the_best_n_beams_stream_once_final_with_their_logprobs(tiny):
    whole = tiny.api.Generate(beam_request(PROMPT, 4, logprobs=True, top_logprobs=7))
    (message,) = tiny.api.StreamGenerate(
        beam_request(PROMPT, 4, n=2, logprobs=True, top_logprobs=7)
    )
    assert list(message.choices) == whole.choices[:2]
    for choice in message.choices:
        assert [(e.token_id, len(e.top)) for e in choice.logprobs] == [
            (t, 7) for t in choice.token_ids
        ]
        mean = sum(entry.logprob for entry in choice.logprobs) / len(choice.logprobs)
        assert choice.beam_score == pytest.approx(mean)


@pytest.mark.parametrize(
    ("message", "field"),
    [
        (beam_request(PROMPT, 0, n=1), "beam.width"),
        (beam_request(PROMPT, 65), "beam.width"),
        (beam_request(PROMPT, 2, stop_token_ids=range(65)), "stop_token_ids"),
        (beam_request(PROMPT, 2, n=3), "n:"),
        (beam_request(PROMPT, 2, {"length_penalty": float("nan")}), "length_penalty"),
        (beam_request(PROMPT, 2, temperature=1), "together with sampling"),
        (beam_request(PROMPT, 2, stop=["x"]), "stopping.stop"),
        (beam_request(PROMPT, 2, max_tokens=0, prompt_logprobs=True), "max_tokens"),
    ],
)
def test_bad_beams_are_refused(tiny, message, field):
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", field):
        tiny.api.Generate(message)


def test_a_group_that_fits_no_worker_is_refused_or_cut(tiny):
    # 2,048 blocks: one of the prompt, and 15 for each of 128 choices.
    with fails("INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED", "max_tokens", "257", "128", "256"):
        tiny.generate(PROMPT, n=128, max_tokens=236)
    reply = tiny.generate(PROMPT, n=128, max_tokens=None)
    assert {len(choice.token_ids) for choice in reply.choices} == {235}


def test_two_fresh_servers_choose_different_seeds(tiny_llama):
    with scheduler(tiny_llama) as one, scheduler(tiny_llama) as other:
        seeds = set()
        for server in (one, other):
            with puppet.join(server) as worker:
                call = server.start(PROMPT, temperature=1, max_tokens=1, n=4)
                worker.answer(5)
                seeds.add(call.result().seed)
    assert len(seeds) == 2
