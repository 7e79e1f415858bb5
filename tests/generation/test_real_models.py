"""Real checkpoints through the whole service, against transformers in float32."""

import pytest
import torch

from benchmarks import accuracy
from octavo_common.protos import generation_pb2 as pb
from tests.support import backends, oracle
from tests.support.checkpoints import GPT2, SMOLLM
from tests.support.servers import beam_request, chat, joined, request, serve

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea, there lived a clockmaker. " * 20 + "One night",
]
ENDINGS = {  # prompts of which some beams reach EOS and some do not
    SMOLLM: "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I",
    GPT2: "The Associated Press contributed to this",
}


@pytest.fixture(scope="module", params=[SMOLLM, pytest.param(GPT2, marks=pytest.mark.slow)])
def source(request):
    return request.param


@pytest.fixture(scope="module")
def exact(source):
    with serve(source, backend="cpu", kv_cache_dtype="float32", num_blocks=128) as server:
        yield server


def test_greedy_with_a_float32_cache(source, exact):
    assert largest_difference(source, exact, same_tokens=True) < 1e-3


@pytest.mark.slow
def test_greedy_with_a_float16_cache(source):
    with serve(source, backend="cpu", compute_dtype="float32", num_blocks=128) as server:
        assert largest_difference(source, server, same_tokens=False) < 0.02


@pytest.mark.parametrize("name", dict.fromkeys([backends.INSTRUCTION_SETS[0], backends.CPU[0]]))
@pytest.mark.slow
def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(name):
    prompts = accuracy.prompts_for(SMOLLM, length=300)[::2]
    exact, theirs = (
        accuracy.transformers_logprobs(SMOLLM, dtype, prompts)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = accuracy.octavo_logprobs(SMOLLM, prompts, compute_dtype="bfloat16", instruction_set=name)
    for our_error, their_error in zip(
        *(accuracy.errors(x, exact) for x in (ours, theirs)), strict=True
    ):
        assert 0.001 < our_error <= their_error


def largest_difference(source, server, same_tokens):
    replies = server.together(request(text, max_tokens=40, logprobs=True) for text in PROMPTS)
    worst = 0
    for text, reply in zip(PROMPTS, replies, strict=True):
        prompt, (choice,) = oracle.tokenizer(source).encode(text), reply.choices
        assert reply.usage.prompt_tokens == len(prompt)
        expected = oracle.logprobs(source, prompt, choice.token_ids)
        if same_tokens:
            assert list(choice.token_ids) == expected.argmax(dim=1).tolist()
        for entry, row in zip(choice.logprobs, expected, strict=True):
            worst = max(worst, abs(entry.logprob - row[entry.token_id].item()))
    print(f"largest logprob difference: {worst:.6f}")
    return worst


@pytest.mark.parametrize("width", [4, *(pytest.param(w, marks=pytest.mark.slow) for w in (2, 6))])
def test_beams(source, exact, width):
    tokenizer = oracle.tokenizer(source)
    prompt = tokenizer.encode(ENDINGS[source])
    choices = exact.api.Generate(beam_request(prompt, width, max_tokens=12)).choices
    outputs, scores = oracle.beams(source, prompt, width, 12, [tokenizer.eos_token_id])
    assert [choice.token_ids for choice in choices] == outputs
    assert [choice.beam_score for choice in choices] == pytest.approx(scores, abs=1e-3)
    assert {c.finish_reason for c in choices} == {pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH}


def test_chat_is_rendered_as_in_transformers_and_ends_at_eos(smollm):
    question = chat("What is the capital of France?")
    tokenizer = oracle.tokenizer(SMOLLM)
    prompt = tokenizer.apply_chat_template(question["messages"], add_generation_prompt=True)
    assert smollm.api.Tokenize(pb.TokenizeRequest(chat=question)).token_ids == prompt["input_ids"]
    choice = smollm.choice(None, chat=question, ignore_eos=False, max_tokens=None)
    assert "Paris" in choice.text
    assert choice.text == tokenizer.decode(choice.token_ids[:-1])
    assert choice.token_ids[-1] == tokenizer.eos_token_id
    assert (choice.finish_reason, choice.matched_stop) == (pb.FINISH_REASON_STOP, "<|im_end|>")


def test_split_characters_stream_whole(smollm):
    prompt, settings = "你好🙂" * 8, {"max_tokens": 24, "logprobs": True, "top_logprobs": 3}
    choice = smollm.choice(prompt, **settings)
    assert joined(smollm.stream(prompt, **settings)) == choice
    assert "你好🙂你好🙂" in choice.text
    assert any("\ufffd" in entry.token for entry in choice.logprobs)
    assert b"".join(e.bytes for e in choice.logprobs).decode(errors="replace") == choice.text


def test_a_short_request_does_not_wait_for_long_ones(smollm):
    long_ones = [smollm.stream(f"Story {i}:", max_tokens=4000) for i in range(3)]
    for stream in long_ones:
        next(stream)
    assert smollm.generate("Two and two make", max_tokens=3).usage.completion_tokens == 3
    assert smollm.stats().num_running == 3
    for stream in long_ones:
        stream.cancel()


def test_get_model(smollm):
    model = smollm.api.GetModel(pb.GetModelRequest())
    assert (model.model, model.architecture, model.vocab_size) == (SMOLLM, "llama", 49152)
    assert (model.eos_token_ids, model.has_chat_template, len(model.revision)) == ([2], True, 40)
