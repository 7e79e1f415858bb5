import math
from collections import Counter

import pytest

import octavo
from octavo_common.protos import generation_pb2 as pb
from tests.support import oracle
from tests.support.checkpoints import BOS, EOS, MAX_LEN, VOCAB_SIZE
from tests.support.servers import chat, fails, joined, random_prompt, request, serve

PROMPT = random_prompt(12)

BAD_VALUES = {
    "temperature": [math.nan, math.inf, -0.1],
    "top_p": [math.nan, -0.1, 1.1],
    "top_k": [-2],
    "min_p": [math.nan, 1.1],
    "repetition_penalty": [0, -1, math.nan, math.inf],
    "presence_penalty": [math.nan, 2.5],
    "frequency_penalty": [-math.inf],
    "logit_bias": [{-1: 1}, {VOCAB_SIZE: 1}, {5: math.nan}, {5: 101}],
    "stop_token_ids": [[-1], [VOCAB_SIZE], [5] * 1025],
    "token_ids": [{"ids": [-1]}, {"ids": [5, VOCAB_SIZE]}, {"ids": []}],
    "max_tokens": [0, -1],
    "min_tokens": [-1, 9],
    "stop": [[""], ["x" * 1025], ["x"] * 65],
    "top_logprobs": [-1, 21, 1],
    "n": [0, -1, 129],
    "priority": [-1001, 1001],
    "cache_salt": ["x" * 257],
    "correlation_id": ["x" * 257],
    "chat": [{}, {"messages": [{"content": "x"}]}, chat("x", chat_template="{{ 1 }}")],
}


def test_each_bad_value_is_refused_by_name_while_a_stream_goes_on(tiny):
    undisturbed = tiny.choice(PROMPT, max_tokens=1000)
    stream = tiny.stream(PROMPT, max_tokens=1000)
    for field, values in BAD_VALUES.items():
        for value in values:
            prompt = None if field in ("token_ids", "chat") else PROMPT
            with fails("INVALID_ARGUMENT", "INVALID_FIELD", field):
                tiny.generate(prompt, **{field: value})
    assert joined(stream) == undisturbed


def test_a_stream_is_refused_before_any_message(tiny):
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "input"):
        next(tiny.stream(None))


def test_another_models_name(tiny, tiny_llama):
    assert tiny.generate(PROMPT, model=str(tiny_llama)).model == str(tiny_llama)
    with fails("NOT_FOUND", "MODEL_NOT_FOUND", "gpt-9"):
        tiny.generate(PROMPT, model="gpt-9" * 9999)


def test_an_unknown_field_is_refused(tiny):
    message = request(PROMPT)
    message.sampling.MergeFromString(b"\xf8\x06\x01")
    with fails("INVALID_ARGUMENT", "UNKNOWN_FIELD", "field 111 of Sampling"):
        tiny.api.Generate(message)


def test_what_cannot_fit_is_refused_with_the_numbers(tiny):
    too_long = "INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED", str(MAX_LEN)
    with fails(*too_long, "token_ids"):
        tiny.generate([5] * MAX_LEN, max_tokens=None)
    with fails(*too_long, "max_tokens", "1000", "1025"):
        tiny.generate([5] * 1000, max_tokens=25)
    with fails(*too_long, "min_tokens"):
        tiny.generate([5] * 1000, max_tokens=None, min_tokens=25)
    with fails(*too_long, "prompt", "5000000 characters"):
        tiny.generate("x" * 5_000_000)
    with fails(*too_long[:2], "262144"):
        tiny.api.Tokenize(pb.TokenizeRequest(prompt="1," * 4_000_000))
    choice = tiny.choice([5] * 1000, max_tokens=None)
    assert (len(choice.token_ids), choice.finish_reason) == (24, pb.FINISH_REASON_LENGTH)


def test_the_context_is_fitted_to_a_small_pool(tiny_gpt2):
    with serve(tiny_gpt2, num_blocks=4) as server:
        assert server.api.GetModel(pb.GetModelRequest()).max_model_len == 64
        assert server.process.events("context length fitted")
        assert server.generate(PROMPT, max_tokens=None).usage.completion_tokens == 64 - 12
        with fails("INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED", "65", "64"):
            server.generate(PROMPT, max_tokens=53)
        for prompt, max_tokens in [(PROMPT, 32000), ([5] * 5000, 1), ("x" * 500_000, 1)]:
            with fails("INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED", "length is 64 tokens"):
                server.generate(prompt, max_tokens=max_tokens)
        with octavo.Client(server.address) as client:
            for n in (1, 2):  # a caller that trims to the stated limit succeeds at once
                with pytest.raises(octavo.Error) as caught:
                    client.generate(PROMPT, n=n, max_tokens=32000)
                limit = int(caught.value.metadata["max_model_len"])
                assert limit == 64 // n and f"length is {limit} tokens" in str(caught.value)
                assert client.generate(PROMPT, n=n, max_tokens=limit - len(PROMPT)).usage
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "prompt: has no tokens"):
            server.generate("")
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "no chat template"):
            server.generate(None, chat=chat("Hello"))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-30}, {"top_p": 0}, {"top_p": 1e-30}, {"top_k": 1}, {"min_p": 1}],
)
def test_values_that_mean_greedy(tiny, settings):
    assert tiny.choice(PROMPT, **{"temperature": 1} | settings) == tiny.choice(PROMPT)


def test_values_that_mean_no_filter_beside_a_row_that_has_one(tiny):
    styles = [{}, {"top_p": 1}, {"top_k": -1}, {"top_k": 2**31 - 1}, {"top_k": 5}]
    requests = [request(PROMPT, temperature=1, seed=1, max_tokens=200, **s) for s in styles]
    plain, *same, filtered = (reply.choices[0] for reply in tiny.together(requests))
    assert same == [plain] * 3
    assert plain != filtered == tiny.api.Generate(requests[-1]).choices[0]


@pytest.mark.parametrize("settings", [{"temperature": 3e38}, {"repetition_penalty": 1e-44}])
def test_extreme_values_give_finite_logprobs(tiny, settings):
    choice = tiny.choice(PROMPT, logprobs=True, **{"temperature": 1} | settings)
    assert [math.isfinite(entry.logprob) for entry in choice.logprobs] == [True] * 8


def test_seeds(tiny):
    settings = {"temperature": 1, "max_tokens": 30}
    texts = set()
    for seed in (0, -1, 2**63 - 1, -(2**63), None, None):
        reply = tiny.generate(PROMPT, seed=seed, **settings)
        assert reply.seed == seed if seed is not None else 0 <= reply.seed < 2**53
        assert tiny.choice(PROMPT, seed=reply.seed, **settings) == reply.choices[0]
        texts.add(reply.choices[0].text)
    assert len(texts) == 6


def test_penalties_and_bias_change_tokens_but_not_logprobs(tiny, tiny_llama):
    bias = {PROMPT[0]: 2.0, 7: 3.0, 8: -100.0}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": -1.5, "frequency_penalty": 0.5}
    choice = tiny.choice(
        PROMPT, max_tokens=60, logit_bias=bias, logprobs=True, top_logprobs=4, **penalties
    )
    output = list(choice.token_ids)
    assert len(set(output)) < 50, "the penalties must have had repeats to act on"
    for index, logits in enumerate(oracle.logits(tiny_llama, PROMPT, output)):
        entry, logprobs = choice.logprobs[index], logits.log_softmax(dim=0)
        assert entry.logprob == pytest.approx(logprobs[output[index]].item(), abs=1e-4)
        assert [top.token_id for top in entry.top] == logprobs.topk(4).indices.tolist()
        for token in {*PROMPT, *output[:index]}:
            logits[token] *= 1 / 1.2 if logits[token] > 0 else 1.2
        for token, count in Counter(output[:index]).items():
            logits[token] -= 0.5 * count - 1.5
        for token, value in bias.items():
            logits[token] += value
        assert logits.argmax() == output[index]


def test_stop_ids_ignore_eos_and_min_tokens(tiny):
    eager = {"logit_bias": {EOS: 100, 50: 50}}
    assert tiny.choice(PROMPT, ignore_eos=False, **eager).token_ids == [EOS]
    assert tiny.choice(PROMPT, **eager).token_ids == [EOS] * 8
    late = tiny.choice(PROMPT, ignore_eos=False, min_tokens=3, **eager)
    assert (late.token_ids, late.finish_reason) == ([50, 50, 50, EOS], pb.FINISH_REASON_STOP)
    own = tiny.choice(PROMPT, stop_token_ids=[50], logit_bias={50: 100})
    assert (own.token_ids, own.text, own.matched_stop) == ([50], "", "/")


def test_a_template_that_writes_bos_gives_one_bos(tiny):
    question = chat("one", greeting="green")
    ids = tiny.api.Tokenize(pb.TokenizeRequest(chat=question)).token_ids
    assert ids[0] == BOS and BOS not in ids[1:]
    assert len(ids) > len(tiny.api.Tokenize(pb.TokenizeRequest(chat=chat("one"))).token_ids)
    assert tiny.choice(None, chat=question) == tiny.choice(list(ids))


def test_totals_come_last_in_a_stream(tiny):
    *earlier, last = tiny.stream(PROMPT, max_tokens=600)
    assert earlier and not any(m.HasField("usage") or m.choices[0].finish_reason for m in earlier)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (12, 600)
    times = [getattr(last.timings, n).ToNanoseconds() for n in ("queue", "first_token", "total")]
    assert 0 < times[0] < times[1] < times[2]
    assert len({(m.id, m.fingerprint) for m in [*earlier, last]}) == 1
