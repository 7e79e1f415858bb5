"""Whatever a request's grammar allows, the parser reads as the calls and the text asked for."""

import json
import random
import re
from functools import cache
from itertools import permutations
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.output.text import ChoiceText, TextRules
from octavo_scheduler.grammar.masks import MaskMaker
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.outputs import FinishReason
from tests.support import real_templates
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
                [
                    "<think>",
                    "</think>",
                    "[THINK]",
                    "[/THINK]",
                    "<function=",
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
    assert any(len(names) > 1 for *_, names in found) == (family != "llama")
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


class Required:
    """A request that must call one tool."""

    def __init__(self, served, tool):
        self.served, self.name = served, tool["name"]
        self.request = served.validate(chat=grpc_chat(tools=[tool], tool_choice=REQUIRED))
        self.start = mask_maker(served).compile(self.request.core.params.grammar.text)

    def accepts(self, arguments, said=None):
        """Whether the model can write that call. If so, the parser must read the same arguments."""
        said = said or self.request.text.syntax.calls.write([(self.name, arguments)])
        tokens = self.served.model.tokenizer.encode(said, add_special_tokens=False)
        matcher = self.start.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return False
        assert self.parsed(tokens) == arguments
        return True

    def parsed(self, tokens):
        text = ChoiceText(TextRules(self.request.text, self.served.model.tokenizer.vocabulary))
        pieces = text.add([*tokens, 2], FinishReason.STOP, False)
        assert [kind for kind, _ in pieces] == [Kind.NAME, Kind.ARGUMENTS]
        return json.loads(pieces[1][1])


class Range(pydantic.BaseModel):
    first: int = 0
    last: int = 0


class Read(pydantic.BaseModel):
    path: str
    offset: int = 0
    limit: int | None = None
    ranges: list[Range] | None = None


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_that_is_not_strict_takes_its_arguments_in_any_order(frontend, family):
    call = Required(frontend(family), {"name": "read", "parameters": Read.model_json_schema()})
    values = {"path": "a.txt", "offset": 5, "limit": 10}
    for count in range(4):
        for keys in permutations(values, count):
            assert call.accepts({key: values[key] for key in keys}) == ("path" in keys)
    assert not call.accepts({"path": "a", "offset": "x"})
    assert not call.accepts({"path": "a", "other": 1})
    assert call.accepts({"ranges": [{"last": 2, "first": 1}, {}], "path": "a"})


@pytest.mark.parametrize("family", ["qwen", "xml"])
def test_a_strict_tool_keeps_its_order_and_no_tool_repeats_an_argument(frontend, family):
    tool = {"name": "read", "parameters": Read.model_json_schema()}
    strict = Required(frontend(family), tool | {"strict": True})
    assert strict.accepts({"path": "a", "limit": 1}) and not strict.accepts(
        {"limit": 1, "path": "a"}
    )
    call = Required(frontend(family), tool)
    said = call.request.text.syntax.calls.write([("read", {"path": "a", "offset": 1, "limit": 2})])
    assert not call.accepts({}, said.replace("limit", "offset"))


@pytest.mark.parametrize("space", [{"separators": (",", ":")}, {"indent": 2}])
def test_arguments_may_have_the_models_own_whitespace(frontend, space):
    call = Required(frontend("qwen"), {"name": "read", "parameters": Read.model_json_schema()})
    arguments = {"limit": 1, "path": "a", "ranges": [{"first": 1}]}
    said = call.request.text.syntax.calls.write([("read", json.dumps(arguments, **space))])
    assert call.accepts(arguments, said)


class Edit(pydantic.BaseModel):
    old: str
    new: str | None
    mode: Literal["1", "a b", 2]
    count: int
    share: float
    all: bool
    seen: bool | None
    lines: list[str]
    where: Range


TEXTS = st.lists(
    st.sampled_from([*'\n <>"\\é🙂{', "    ", "42", "true", "a", "</parameter>b", "</function>c"])
).map("".join)
EDITS = st.fixed_dictionaries(
    {
        "old": TEXTS,
        "new": st.none() | TEXTS,
        "mode": st.sampled_from(["1", "a b", 2]),
        "count": st.integers(-99, 99),
        "share": st.sampled_from([0.5, 2, -1e-3]),
        "all": st.booleans(),
        "seen": st.none() | st.booleans(),
        "lines": st.lists(TEXTS | st.just("</parameter></function>"), max_size=2),
        "where": st.just({"first": 1}),
    }
)


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_5_nothink"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_as_qwens_own_template_writes_it_is_allowed_and_read_back(frontend, name, strict):
    tool = {"name": "edit", "parameters": Edit.model_json_schema(), "strict": strict}
    call = Required(frontend("xml"), tool)

    @given(EDITS)
    def check(arguments):
        if strict:
            arguments = {key: arguments[key] for key in Edit.model_fields}
        made = [{"type": "function", "function": {"name": "edit", "arguments": arguments}}]
        messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": made},
        ]
        (prompt,), _ = render_jinja_template([messages], chat_template=real_templates.source(name))
        said = prompt[prompt.index("<tool_call>") : prompt.rindex("<|im_end|>")]
        tokens = call.served.model.tokenizer.encode(said, add_special_tokens=False)
        assert call.parsed(tokens) == arguments
        holds_tag = "</" in f"{arguments['old']}{arguments['new']}"  # which a grammar may forbid
        assert call.accepts(arguments, said) or holds_tag

    check()


def taking(served, strict=False, **parameters):
    return Required(served, {"name": "f", "parameters": parameters, "strict": strict})


TEXT, NULL, INTEGER = ({"type": kind} for kind in ("string", "null", "integer"))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"format": "date"}, ["2026-02-03"], ["soon", '"2026-02-03"']),
        (TEXT | {"pattern": r"^[0-9]{2}$"}, ["42"], ["4", "42\n", ""]),
        (TEXT | {"pattern": r'"\n'}, ['a "b"\n\\ <c>'], ['"']),
        (TEXT | {"maxLength": 3}, ["", 'é"\n'], ["four"]),
        ({"anyOf": [TEXT | {"minLength": 5}, NULL]}, [None, "three"], ["two"]),
        ({"type": ["string", "null"], "minLength": 1, "maxLength": 2}, [None, "42"], ["two"]),
        ({"oneOf": [TEXT, NULL]}, [None, "42"], []),
        ({"allOf": [TEXT], "readOnly": True, "x-order": 1}, ["42"], []),
        ({"enum": ["a", 1], "x-order": 1}, ["a", 1], ["b"]),
        ({"$ref": "#a"}, [1], ["a"]),
        ({"dependentRequired": {"title": ["x"]}}, [{"title": 1, "x": 1}], [{"title": 1}]),
    ],
)
def test_xml_enforces_a_values_schema_and_writes_a_string_bare(frontend, schema, good, bad, strict):
    parameters = {"properties": {"a/~ %": schema}, "$defs": {"a": INTEGER | {"$anchor": "a"}}}
    call = taking(frontend("xml"), strict, **parameters, **{"$id": "urn:f"})
    assert all(call.accepts({"a/~ %": value}) for value in good)
    assert not any(call.accepts({"a/~ %": value}) for value in bad)


def test_xml_reads_an_unlisted_argument_by_its_schema(frontend):
    assert taking(frontend("xml"), True, additionalProperties=TEXT).accepts({"zip": "42"})


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"required": "a"}, "required needs"),
        ({"$ref": "#/$defs/a", "required": ["b"], "$defs": {"a": {"required": ["a"]}}}, "required"),
        ({"$ref": "#"}, "$ref"),
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {"x>y": INTEGER}}, "'x>y'"),
        (TEXT, "type object"),
    ],
)
def test_a_strict_tool_that_xml_cannot_enforce_is_refused(frontend, parameters, words):
    with pytest.raises(RequestError, match=re.escape(words)):
        taking(frontend("xml"), True, **parameters)


class Link(pydantic.BaseModel):
    size: int = 0
    città: int = 0
    next: "Link | None" = None
    more: list["Link"] = pydantic.Field([], max_length=2)


@pytest.mark.parametrize("family", ["plain", "qwen", "xml"])
def test_a_recursive_tool_takes_any_order_at_every_depth(frontend, family):
    call = taking(frontend(family), **Link.model_json_schema())
    inner = {"città": 1, "size": 2}
    assert call.accepts({"more": [inner], "next": {"next": inner, "size": 1}, "size": 3})
    assert not call.accepts({"next": {"next": {"size": "a"}}})
    escaped = call.request.text.syntax.calls.write([("f", {"next": inner})])
    assert call.accepts({"next": inner}, escaped.replace("à", r"\u00e0"))


def test_a_union_that_holds_itself_many_times_is_read_as_any_json(frontend):
    union = {"anyOf": [{"$ref": "#/properties/a"}] * 12}
    assert taking(frontend("xml"), properties={"a": union}).accepts({"a": [1]})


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


def start_of(served, tool):
    request = served.validate(chat=grpc_chat(tools=[NOW, tool], tool_choice=REQUIRED))
    matcher = mask_maker(served).compile(request.core.params.grammar.text)
    return matcher if isinstance(matcher, str) else mask_maker(served).continuation(matcher)


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "pattern": "(?<=b)"},
        {"type": "string", "pattern": "a\\b"},
        {"$ref": "#/components/schemas/X"},
        {"type": "dict"},
        {"required": None},
        {"contains": {}},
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
    for family in ("llama", "xml"):
        call = Required(frontend(family), {"name": "f", "parameters": parameters})
        assert (call.accepts({}), call.accepts({"a": 1})) == (True, takes_any)


@pytest.mark.parametrize("family", FAMILIES)
def test_free_calls_need_a_grammar_only_in_a_format_that_the_model_never_learned(frontend, family):
    assert bool(frontend(family).validate(chat=grpc_chat()).core.params.grammar) == (
        family == "plain"
    )


@pytest.mark.parametrize(("ending", "is_allowed"), [("}]", True), ("]}", True), ("]}, ", False)])
def test_a_list_of_calls_may_end_as_small_models_end_it(frontend, ending, is_allowed):
    served = frontend("plain")
    request = served.validate(chat=grpc_chat(tool_choice=REQUIRED))
    matcher = mask_maker(served).compile(request.core.params.grammar.text)
    text = '<tool_call>[{"name": "now", "arguments": {}' + ending + "</tool_call>"
    tokens = served.model.tokenizer.encode(text, add_special_tokens=False)
    is_taken = matcher.try_consume_tokens(tokens) == len(tokens)
    assert (is_taken and matcher.is_accepting()) == is_allowed
