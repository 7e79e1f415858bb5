"""Whatever a request's grammar allows, the parser reads as the calls and the text asked for."""

import json
import random

import jsonschema
import numpy as np
import pytest

from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.output.text import ChoiceText, TextRules
from octavo_scheduler.outputs import FinishReason
from tests.support.call_grammars import REQUIRED, Required, mask_maker
from tests.support.chat_models import FAMILIES, NOW, WEATHER, grpc_chat

STRICT = [WEATHER | {"strict": True}, NOW | {"strict": True}]
ANSWER = {"properties": {"name": {"enum": ["Ada"]}}, "required": ["name"], "type": "object"}
SCHEMAS = {"get_weather": WEATHER["parameters"], "now": {"maxProperties": 0}}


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
                [
                    "<think>",
                    "</think>",
                    "[THINK]",
                    "[/THINK]",
                    "<function=",
                    "<channel|>",
                    "<|end|>",
                    "<|channel|>final",
                    request.text.syntax.calls.start if request.text.syntax.calls else "<tool_call>",
                ]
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
    assert any(len(names) > 1 for *_, names in found) == (family not in ("llama", "harmony"))
    can_reason = frontend(family).model.chat_templates.own.dialect.reasoning is not None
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
    assert {("".join(text.split()), bool(names)) for _, text, names in found} == {
        ("", True),
        ('{"name":"Ada"}', False),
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


@pytest.mark.parametrize(
    ("begun", "rests"),
    [
        ('{"name":', {'"Ada"}'}),
        (' {"name": "A', {'da"}'}),
        ('```json\n{"name":', {'"Ada"}'}),
        ("Here it is: ", {'{"name":"Ada"}', ""}),  # or a call
    ],
)
def test_json_goes_on_from_where_a_prefill_has_left_it(frontend, begun, rests):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": begun}]
    chat = {"messages": messages, "continue_final_message": True}
    served, constraint = frontend("plain"), {"json_schema": json.dumps(ANSWER)}
    found = answers(served, 9, constraint, **chat)
    assert {"".join(text.split()) for _, text, _ in found} == rests


def test_a_prefill_that_no_answer_begins_with_is_refused(frontend):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": '{"age"'}]
    chat = grpc_chat(messages=messages, tools=[], continue_final_message=True)
    request = frontend("plain").validate(chat=chat, constraint={"json_schema": json.dumps(ANSWER)})
    assert "last message" in mask_maker(frontend("plain")).compile(request.core.params.grammar.text)


@pytest.mark.parametrize("family", FAMILIES)
def test_free_calls_need_a_grammar_only_in_a_format_that_the_model_never_learned(frontend, family):
    assert bool(frontend(family).validate(chat=grpc_chat()).core.params.grammar) == (
        family == "plain"
    )


@pytest.mark.parametrize(("ending", "is_allowed"), [("}]", True), ("]}", True), ("]}, ", False)])
def test_a_list_of_calls_may_end_as_small_models_end_it(frontend, ending, is_allowed):
    said = '<tool_call>[{"name": "now", "arguments": {}' + ending + "</tool_call>"
    assert Required(frontend("plain"), NOW).accepts({}, said) == is_allowed


@pytest.mark.parametrize("begun", ["", "Sure"])
def test_harmony_goes_on_within_a_prefilled_message_and_calls_in_a_new_one(frontend, begun):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": begun}]
    served, chat = frontend("harmony"), {"messages": messages, "continue_final_message": True}
    found = answers(served, 5, {"regex": "a"}, tools=[], **chat)
    assert {(reasoning, text) for reasoning, text, _ in found} == {("", "a")}
    request = served.validate(chat=grpc_chat(tool_choice=REQUIRED, **chat))
    maker = mask_maker(served)
    forced, *_ = maker.continuation(maker.compile(request.core.params.grammar.text))
    assert served.model.tokenizer.vocabulary.text_of(forced).startswith("<|end|><|start|>")
    assert all(names for *_, names in answers(served, 5, tool_choice=REQUIRED, **chat))
