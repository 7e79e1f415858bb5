"""Whatever a request's grammar allows, the parser reads as the calls and the text asked for."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.output.parser import Kind
from octavo_scheduler.frontend.output.text import ChoiceText, TextRules
from octavo_scheduler.grammar.masks import MaskMaker
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.outputs import FinishReason
from tests.support.chat_models import FAMILIES, NOW, WEATHER, grpc_chat

REQUIRED = {"mode": "MODE_REQUIRED"}
STRICT = [WEATHER | {"strict": True}, NOW | {"strict": True}]
ANSWER = {"properties": {"name": {"enum": ["Ada"]}}, "required": ["name"], "type": "object"}
SCHEMAS = {"get_weather": WEATHER["parameters"], "now": {"maxProperties": 0}}


@cache
def mask_maker(served):
    return MaskMaker(served.model.tokenizer_spec())


def random_answer(served, request, rng):
    """The reasoning, the text and the calls. Markers are often tried, so that free text ends."""
    maker, tokenizer = mask_maker(served), served.model.tokenizer
    matcher, tokens, plan = maker.compile(request.core.params.grammar.text), [], []
    while True:
        forced, mask, can_end = maker.continuation(matcher)
        tokens += forced
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
        if can_end and (not len(allowed) or rng.random() < 0.15):
            break
        if not plan and rng.random() < 0.6:
            marker = rng.choice(
                ["<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "[THINK]", "[/THINK]"]
            )
            plan = tokenizer.encode(marker, add_special_tokens=False)
        if not plan or plan[0] not in allowed:
            plan = [int(rng.choice(allowed))]
        tokens.append(plan.pop(0))
        matcher.consume_token(tokens[-1])
    text = ChoiceText(TextRules(request.text, tokenizer.vocabulary))
    pieces = text.add([*tokens, 2], FinishReason.STOP, False)
    names, arguments = ([t for k, t in pieces if k is kind] for kind in (Kind.NAME, Kind.ARGUMENTS))
    for name, each in zip(names, arguments, strict=True):
        jsonschema.validate(json.loads(each), {"maxProperties": 2} | SCHEMAS[name])
    reasoning, said = (
        "".join(t for k, t in pieces if k is kind) for kind in (Kind.REASONING, Kind.TEXT)
    )
    return reasoning, said, names


def answers(served, count=25, constraint=None, **chat):
    request = served.validate(chat=grpc_chat(**chat), constraint=constraint)
    return [random_answer(served, request, random.Random(seed)) for seed in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
def test_required_gives_calls_and_nothing_else(frontend, family):
    found = answers(frontend(family), tool_choice=REQUIRED)
    assert all(names and not text for _, text, names in found)
    assert {name for *_, names in found for name in names} == SCHEMAS.keys()
    assert any(len(names) > 1 for *_, names in found) == (family != "llama")
    can_reason = frontend(family).model.chat_template.reasoning is not None
    assert any(reasoning for reasoning, *_ in found) == can_reason


@pytest.mark.parametrize("family", FAMILIES)
def test_a_named_function_or_no_parallel_calls_gives_one(frontend, family):
    named = answers(frontend(family), tool_choice={"function": "now"})
    assert {(text, *names) for _, text, names in named} == {("", "now")}
    single = answers(frontend(family), tool_choice=REQUIRED, parallel_tool_calls=False)
    assert {len(names) for *_, names in single} == {1}


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_tools_leave_the_model_free_to_answer_in_text(frontend, family):
    found = answers(frontend(family), 300 if family == "llama" else 60, tools=STRICT)
    assert any(names for *_, names in found) and any(t and not names for _, t, names in found)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_open", [False, True])
def test_tools_with_a_schema_give_a_call_or_conforming_json(frontend, family, is_open):
    constraint = {"json_schema": json.dumps(ANSWER)}
    chat = {"tools": STRICT, "template_kwargs": {"open": is_open}}
    found = answers(frontend(family), 40, constraint, **chat)
    assert {(text, bool(names)) for _, text, names in found} == {
        ("", True),
        ('{"name": "Ada"}', False),
    }


@pytest.mark.parametrize("family", ["qwen", "hermes"])
@pytest.mark.parametrize(
    ("constraint", "texts"),
    [
        ({"choice": {"values": ["\n\na", " b", ""]}}, {"\n\na", " b", ""}),
        ({"regex": "[ab]"}, {"a", "b"}),
        ({"grammar": 'root ::= "a" | "b" "c"'}, {"a", "bc"}),
    ],
)
def test_a_constraint_applies_after_the_reasoning(frontend, family, constraint, texts):
    found = answers(frontend(family), 40, constraint, tools=[], template_kwargs={"open": True})
    assert {text for _, text, _ in found} == texts
    assert any(reasoning for reasoning, *_ in found)


def start_of(served, tool):
    request = served.validate(chat=grpc_chat(tools=[NOW, tool], tool_choice=REQUIRED))
    matcher = mask_maker(served).compile(request.core.params.grammar.text)
    return matcher if isinstance(matcher, str) else mask_maker(served).continuation(matcher)


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": "(?=b)"},
        {"type": "string", "pattern": "a\\Z"},
        {"$ref": "#/components/schemas/X"},
        {"type": "dict"},
        {"required": None},
        {"enum": [2**60]},
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(frontend, odd):
    tool = {"name": "odd_one", "parameters": {"properties": {"a": odd}}}
    assert isinstance(start_of(frontend("qwen"), tool), Continuation)
    try:
        fault = start_of(frontend("qwen"), tool | {"strict": True})
    except RequestError as error:
        fault = error.message
    assert fault.startswith("odd_one: ")


@pytest.mark.parametrize(
    ("parameters", "takes_any"), [({"type": "object"}, True), ({"properties": {}}, False)]
)
def test_a_tool_takes_no_arguments_only_if_it_lists_none(frontend, parameters, takes_any):
    served, tools = frontend("llama"), [{"name": "f", "parameters": parameters}]
    request = served.validate(chat=grpc_chat(tools=tools, tool_choice=REQUIRED))
    maker = mask_maker(served)
    assert maker.continuation(maker.compile(request.core.params.grammar.text)).can_end != takes_any


@pytest.mark.parametrize("family", FAMILIES)
def test_free_calls_need_a_grammar_only_in_a_format_that_the_model_never_learned(frontend, family):
    assert bool(frontend(family).validate(chat=grpc_chat()).core.params.grammar) == (
        family == "plain"
    )
