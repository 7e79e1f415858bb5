"""Constrained output from a real server, whose tiny model knows nothing of JSON."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.engine.grammars.cache import MAX_IDLE
from tests.support import oracle
from tests.support.chat_models import RECORD, grpc_chat
from tests.support.checkpoints import EOS, sentencepiece_tokenizer
from tests.support.servers import beam_request, fails, joined, request, wait_until

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH
FREE = {"ignore_eos": False, "max_tokens": 300, "temperature": 1, "seed": 1}
token_of = sentencepiece_tokenizer().token_to_id


def byte(char):
    return token_of(f"<0x{ord(char):02X}>")


def schema(value):
    return {"json_schema": json.dumps(value)}


def bounded(kind, low, high, values):
    def build(pair):
        return {"type": kind} | dict(zip((low, high), sorted(pair), strict=True))

    return st.just({"type": kind}) | st.tuples(values, values).map(build)


def objects(inner):
    names = st.sampled_from(["a", "b b", 'q"', "é", "</s>", "type"])

    def build(properties, num_required, others):
        required = list(properties)[:num_required]
        more = {} if others is None else {"additionalProperties": others}
        return {"type": "object", "properties": properties, "required": required} | more

    others = st.none() | st.booleans() | inner
    return st.builds(build, st.dictionaries(names, inner, max_size=3), st.integers(0, 3), others)


def compounds(inner):
    arrays = st.builds(
        lambda size, items: size | {"items": items},
        bounded("array", "minItems", "maxItems", st.integers(0, 3)),
        inner,
    )
    pairs = st.lists(inner, min_size=2, max_size=2)
    return st.one_of(
        objects(inner),
        arrays,
        pairs.map(lambda each: {"anyOf": each}),
        pairs.map(lambda each: {"type": "array", "prefixItems": each, "items": False}),
    )


SCALARS = st.none() | st.booleans() | st.integers(-9, 10**6) | st.text('a "\\\n你', max_size=3)
LEAVES = st.one_of(
    st.sampled_from([{"type": "boolean"}, {"type": ["null", "integer"]}, {"$ref": "#/$defs/tree"}]),
    bounded("string", "minLength", "maxLength", st.integers(0, 6)),
    bounded("integer", "minimum", "maximum", st.integers(-300, 300)),
    bounded("number", "minimum", "maximum", st.integers(-40, 40).map(lambda each: each / 4)),
    st.sampled_from(["integer", "number"]).map(
        lambda kind: {"type": kind, "minimum": -(2**63), "exclusiveMaximum": 2**63}
    ),
    st.sampled_from([2**53 - 1, 1e-7, -0.123456789012345]).map(lambda each: {"const": each}),
    st.integers(2, 12).map(lambda each: {"type": "integer", "multipleOf": each}),
    st.lists(SCALARS, min_size=1, max_size=4).map(lambda each: {"enum": each}),
    st.sampled_from([r"^\d{2}-[a-f]+$", "^(x|y z)?$", "ab"]).map(
        lambda each: {"type": "string", "pattern": each}
    ),
    st.sampled_from(["uuid", "ipv4"]).map(lambda each: {"type": "string", "format": each}),
)
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}


def test_every_answer_that_ends_normally_validates(tiny):
    outcomes = []
    closing = {byte(char): 3 for char in '"}]'} | {EOS: 3}

    @settings(max_examples=80)
    @given(st.recursive(LEAVES, compounds, max_leaves=6), st.sampled_from([0.7, 2, 1000]))
    def check(generated, temperature):
        whole = generated | {"$defs": {"tree": TREE}}
        sampling = {"temperature": temperature, "logit_bias": closing, "n": 4, "max_tokens": 120}
        for choice in tiny.generate("one", constraint=schema(whole), **FREE | sampling).choices:
            outcomes.append((temperature, choice.finish_reason))
            if choice.finish_reason == STOP:
                checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
                jsonschema.validate(json.loads(choice.text), whole, format_checker=checker)

    check()
    assert outcomes.count((1000, STOP)) > 30 and outcomes.count((0.7, STOP)) > 30


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[ é]\n?"}, r"[0-9]{3}/[ é]\n?"),
        ({"choice": {"values": ["one", "one two", ' "</s>▁\\']}}, r'one|one two| "</s>▁\\'),
        ({"grammar": 'start: "(" start ")" | NUMBER\nNUMBER: /[0-2]/'}, r"\(*[0-2]\)*"),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-b]'}, "[ab](,[ab])?"),
        ({"grammar": '?start: "a"'}, "a"),
        (schema({"const": [], "uniqueItems": False}), r"\[\]"),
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


def test_an_object_gets_other_properties_only_if_its_schema_says_so(tiny):
    def texts(**more):
        whole = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]} | more
        settings = FREE | {"logit_bias": {byte(","): 100}, "max_tokens": 12}
        return tiny.choice([5], constraint=schema(whole), **settings).text[:8]

    assert texts() == '{"a": 1}'
    assert texts(additionalProperties=True) == texts(allOf=[{"required": ["b"]}]) == '{"a": 1,'


def optional_properties(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        (schema({"type": "nope"}), "nope"),
        (schema({"type": "string", "pattern": "("}), "pattern"),
        (schema({"$ref": "#"}), "no text can satisfy it"),
        (schema({"$ref": "#/$defs/missing"}), "missing"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"type": "string", "format": "colour"}), "format"),
        (schema({"items": {"enum": [1, {"id": 2**53 + 1}]}}), "enum"),
        (schema({"const": 1e-30}), "const"),
        (schema({"type": "integer", "minimum": 1234567890123456789}), "minimum"),
        (schema({"type": "object", "minProperties": 2}), "minProperties"),
        (schema({"oneOf": [{}, {}]}), "oneOf"),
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
