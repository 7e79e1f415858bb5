"""Constrained output from a real server, whose tiny model knows nothing of JSON."""

import json
import re
from contextlib import suppress

import jsonschema
import psutil
import pytest

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.engine.grammars.cache import MAX_IDLE, MAX_IN_USE
from tests.support import oracle
from tests.support.chat_models import RECORD, grpc_chat
from tests.support.checkpoints import EOS, sentencepiece_tokenizer
from tests.support.servers import beam_request, fails, has_exited, joined, request, wait_until

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH
FREE = {"ignore_eos": False, "max_tokens": 300, "temperature": 1, "seed": 1}
ENDLESS = 'start: /[bc]{9}/ ("o" /[b-z]{900}/ | "x" /a{50000}/{100000})'
token_of = sentencepiece_tokenizer().token_to_id


def byte(char):
    return token_of(f"<0x{ord(char):02X}>")


def schema(value):
    return {"json_schema": json.dumps(value)}


def test_every_answer_that_ends_normally_validates(tiny):
    """tests/grammar has the keywords. This has the sampler, at any temperature."""
    whole = {"type": "array", "items": {"oneOf": [RECORD, {"not": {"type": "object"}}]}}
    closing = {byte(char): 3 for char in '"}]'}
    for temperature in 0.7, 1000:
        sampling = {"temperature": temperature, "logit_bias": closing, "n": 32}
        choices = tiny.generate("one", constraint=schema(whole), **FREE | sampling).choices
        values = [json.loads(each.text) for each in choices if each.finish_reason == STOP]
        assert len(values) > 8
        for value in values:
            jsonschema.validate(value, whole)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[ é]\n?"}, r"[0-9]{3}/[ é]\n?"),
        ({"choice": {"values": ["one", "one two", ' "</s>▁\\']}}, r'one|one two| "</s>▁\\'),
        ({"grammar": 'start: "(" start ")" | NUMBER\nNUMBER: /[0-2]/'}, r"\(*[0-2]\)*"),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-b]'}, "[ab](,[ab])?"),
        ({"grammar": '?start: "a"'}, "a"),
        (schema({"const": [], "uniqueItems": False}), r"\[\s*\]"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_each_kind_in_a_prompt_and_in_a_chat(tiny, constraint, pattern):
    settings = FREE | {"n": 12, "logit_bias": {byte("}"): 3}, "constraint": constraint}
    for reply in (
        tiny.generate([5], **settings),
        tiny.generate(None, chat=grpc_chat(tools=[]), **settings),
    ):
        texts = {choice.text for choice in reply.choices if choice.finish_reason == STOP}
        assert texts and all(re.fullmatch(pattern, text) for text in texts)


def test_each_token_is_the_likeliest_that_is_allowed_and_has_the_models_logprob(tiny, tiny_llama):
    """Forced tokens are among them, and count towards the penalties."""
    constraint = {"regex": "([1-3]=1 )+"}
    settings = {"constraint": constraint, "max_tokens": 40, "frequency_penalty": 0.25}
    choice = tiny.choice([5], logprobs=True, top_logprobs=2, **settings)
    tokens, digits = list(choice.token_ids), [byte(char) for char in "123"]
    rows = oracle.logprobs(tiny_llama, [5], tokens)
    for position, (entry, row) in enumerate(zip(choice.logprobs, rows, strict=True)):
        assert entry.logprob == pytest.approx(row[tokens[position]].item(), abs=1e-4)
        assert [top.token_id for top in entry.top] == row.topk(2).indices.tolist()
        if position % 4 == 0:
            best = max(digits, key=lambda t: row[t] - 0.25 * tokens[:position].count(t))
            assert tokens[position] == best
    assert len(set(tokens[::4])) > 1
    assert tiny.choice([5], **settings).token_ids == tokens


def test_choice_0_is_the_same_for_any_n_and_a_stream_joins_to_it(tiny):
    """With several choices, the first forced token is sampled. Alone, it is not."""
    settings = FREE | {"constraint": schema(RECORD), "logprobs": True, "repetition_penalty": 1.3}
    settings |= {"top_p": 0.9, "top_k": 50, "min_p": 0.01, "presence_penalty": 1}
    alone, several = tiny.choice("one", **settings), tiny.generate("one", n=5, **settings).choices
    assert alone == several[0] == joined(tiny.stream("one", **settings))
    assert len({choice.text for choice in several}) > 2


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {byte("\n"): 100, token_of("▁"): 100}},
        {"logit_bias": {EOS: 100, byte("{"): -100}},
        {"logit_bias": {EOS: -100}},
        {"min_tokens": 250},
        {"ignore_eos": True},
        {"stop_token_ids": [byte('"'), byte("{"), byte("}"), token_of("▁")]},
    ],
)
def test_no_option_keeps_a_value_from_closing_or_cuts_it_short(tiny, settings):
    choice = tiny.choice("one", constraint=schema(RECORD), **FREE | settings)
    jsonschema.validate(json.loads(choice.text), RECORD)
    assert (choice.finish_reason, choice.token_ids[-1]) == (STOP, EOS)


def test_min_tokens_and_stop_ids_count_where_the_text_may_end(tiny):
    settings = FREE | {"constraint": {"regex": "a+"}, "min_tokens": 5, "logit_bias": {260: 100}}
    choice = tiny.choice([5], stop_token_ids=[260], **settings)
    assert (choice.text, choice.token_ids[-1]) == ("aaaaa", 260)


def test_max_tokens_may_run_out_anywhere_in_a_value(tiny):
    settings = FREE | {"constraint": schema(RECORD)}
    tokens = tiny.choice("one", **settings).token_ids
    for count in range(1, len(tokens)):
        choice = joined(tiny.stream("one", **settings | {"max_tokens": count}))
        assert (choice.token_ids, choice.finish_reason) == (tokens[:count], LENGTH)


def test_a_real_model_keeps_its_own_escapes_and_whitespace(smollm):
    """It continues a run of equal records, so its free answer is known to fit."""
    text = '{\n  "name": "Jos\\u00e9 Garc\\u00eda",\n  "page": "a\\/b"\n}'
    strings = {key: {"type": "string"} for key in ["name", "page"]}
    for constraint in schema({"type": "object", "properties": strings}), {"json_object": True}:
        settings = {"constraint": constraint, "max_tokens": 60, "ignore_eos": False}
        assert smollm.choice(f"{text}\n" * 4, **settings).text == text


def optional_properties(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        (schema({"type": "nope"}), "nope"),
        (schema({"type": "string", "pattern": "("}), "pattern"),
        (schema({"$ref": "#"}), "$ref"),
        (schema({"$ref": "#/$defs/missing"}), "missing"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"type": "object", "minProperties": 2}), "minProperties"),
        (schema({"oneOf": [{}, {}]}), "no value that satisfies it"),
        (schema(optional_properties(5000)), "5000 optional properties, and the limit is 1000"),
        (schema(optional_properties(20_000)), "262144"),
        ({"json_schema": "{"}, "must be JSON"),
        ({"json_schema": "true"}, "must be a JSON object"),
        ({"json_object": False}, "set one of"),
        ({}, "set one of"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"choice": {}}, "is empty"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "what"}, "GBNF"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tiny, constraint, words):
    for _ in range(2):
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "constraint", words):
            tiny.generate([5], constraint=constraint)


def test_an_object_at_the_limit_of_optional_properties_works(tiny):
    settings = FREE | {
        "constraint": schema(optional_properties(1000)),
        "logit_bias": {byte('"'): 100},
    }
    assert json.loads(tiny.choice([5], **settings).text)


def test_a_long_chain_of_references_works(tiny):
    links = {f"{i}": {"properties": {"next": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(2000)}
    whole = {"type": "object", "$ref": "#/$defs/0", "$defs": links | {"2000": {}}}
    assert tiny.choice([5], constraint=schema(whole), max_tokens=1).text == "{"


def test_a_constraint_is_refused_with_beams_or_allowed_tokens(tiny):
    constraint = {"regex": "a"}
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "beam"):
        tiny.api.Generate(beam_request([5], 2, constraint=constraint))
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "allowed_token_ids"):
        tiny.generate([5], constraint=constraint, allowed_token_ids=[5])


def test_a_grammar_past_the_limits_fails_alone_and_others_pass_it(tiny):
    """The first takes llguidance 10 GB to compile. The second fails only after a token."""
    huge = tiny.start([5], constraint={"regex": "a?" * 100_000})
    assert tiny.choice([5], constraint={"regex": "a small one"}, **FREE).text == "a small one"
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "constraint.regex", "limit of 2 s"):
        huge.result()
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "constraint.regex"):
        tiny.generate([5], constraint={"regex": "(x|y)a{100000000}"})
    wait_until(tiny.is_idle)


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"regex": "[bc]{9}(o[b-z]{900}|xa{100000000})"}, "too many states"),
        pytest.param({"grammar": ENDLESS}, "needs more than the limit", marks=pytest.mark.slow),
    ],
)
def test_a_choice_past_the_limits_fails_no_other_of_its_grammar(tiny, constraint, words):
    """The first fails the lexer that the choices share, and the second ends their process."""
    settings = FREE | {"constraint": constraint}
    settings["max_tokens"] = 60
    good, bad = (settings | {"logit_bias": {byte(char): 50}} for char in "ox")
    expected = tiny.choice([5], **good)
    calls = [tiny.start([5], **each) for each in (good, bad, good)]
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "constraint", words):
        calls[1].result()
    assert calls[0].result().choices[0] == calls[2].result().choices[0] == expected
    assert tiny.choice([5], **good) == expected


@pytest.mark.slow
def test_as_many_constraints_as_the_limit_all_run_on_a_new_fork_server(tiny):
    for process in tiny.children("grammar"):
        process.kill()
    wait_until(lambda: not tiny.children("grammar"))
    texts = [f"n{number}" for number in range(MAX_IN_USE)]
    replies = tiny.together([request([5], constraint={"regex": each}, **FREE) for each in texts])
    assert [reply.choices[0].text for reply in replies] == texts


@pytest.mark.slow
def test_frozen_processes_are_replaced_and_the_answer_is_the_same(tiny):
    settings = FREE | {"constraint": {"regex": "([a-z]{2}=[0-9] )+"}, "ignore_eos": True, "n": 2}
    expected = list(tiny.generate([5], **settings).choices)
    stream = tiny.stream([5], **settings)
    messages = [next(stream)]
    fork_server, *others = tiny.children("grammar")
    for process in fork_server, *others:
        process.suspend()
    try:
        messages += stream
        assert [joined(messages, index) for index in range(2)] == expected
        assert list(tiny.generate([5], **settings).choices) == expected
        assert tiny.process.await_event("fork server frozen")["pid"] == fork_server.pid
        assert tiny.process.await_event("grammar process frozen")
        wait_until(lambda: has_exited(fork_server))
    finally:
        for process in others:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_a_grammar_is_compiled_once_and_idle_ones_are_bounded(tiny):
    for number in range(40):
        tiny.generate([5], constraint={"regex": f"{number}"})
    wait_until(lambda: len(tiny.children("grammar")) == 1 + MAX_IDLE)
    before = set(tiny.children("grammar"))
    tiny.together([request([5], constraint={"regex": "39"})] * 3)
    assert set(tiny.children("grammar")) == before


def test_a_stream_outlives_its_grammars_process(tiny):
    settings = FREE | {"constraint": {"regex": "([a-z]{3}=[0-9] )+"}, "ignore_eos": True, "n": 2}
    settings["max_tokens"] = 900
    expected = list(tiny.generate([5], **settings).choices)
    for process in tiny.children("grammar"):
        process.kill()  # idle ones, and the fork server
    wait_until(lambda: not tiny.children("grammar"))
    for _ in range(3):
        stream = tiny.stream([5], **settings)
        messages = [next(stream)]
        for process in tiny.children("grammar")[1:]:
            process.kill()
        messages += stream
        assert [joined(messages, index) for index in range(2)] == expected


def test_a_grammar_is_not_blamed_when_its_process_is_killed_as_it_compiles(tiny):
    tiny.generate([5], constraint={"regex": "a"})
    before = set(tiny.children("grammar"))
    call = tiny.start([5], constraint=schema(optional_properties(999)))
    (process,) = wait_until(lambda: set(tiny.children("grammar")) - before)
    process.kill()
    assert call.result().choices[0].text.startswith("{")
