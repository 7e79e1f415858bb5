"""The arguments that a tool's schema allows can be written in each format, and are read back."""

import json
import re
from itertools import permutations
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from octavo_scheduler.errors import RequestError
from octavo_scheduler.grammar.messages import Continuation
from tests.support import real_templates
from tests.support.call_grammars import REQUIRED, Required, mask_maker
from tests.support.chat_models import FAMILIES, NOW, grpc_chat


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


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("family", "name", "start", "end"),
    [
        ("gemma", "gemma4_v10", "<|tool_call>", "<|tool_response>"),
        ("gemma_as_text", "gemma4_v10", "<|tool_call>", "<|tool_response>"),
        ("olmo", "olmo3_instruct", "<function_calls>g", "</s>"),
    ],
)
def test_a_call_with_literals_as_its_template_writes_it_is_allowed_and_read_back(
    frontend, family, name, start, end, strict
):
    schema = Edit.model_json_schema()
    schema["properties"] = dict(sorted(schema["properties"].items()))  # as Gemma's template does
    call = Required(frontend(family), {"name": "go", "parameters": schema, "strict": strict})

    @given(EDITS)
    def check(arguments):
        arguments = dict(sorted(arguments.items()))
        made = [{"type": "function", "function": {"name": "go", "arguments": arguments}}]
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": made}]
        (prompt,), _ = render_jinja_template(
            [messages], chat_template=real_templates.source(name), eos_token="</s>"
        )
        assert call.accepts(arguments, prompt[prompt.index(start) : prompt.rindex(end)])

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


@pytest.mark.parametrize("family", ["gemma", "gemma_as_text", "olmo"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"pattern": r'"\n'}, ['a "b"\n\\ <c>'], ['"', 1]),
        (TEXT | {"maxLength": 3}, ["", 'é"\n'], ["four"]),
        (TEXT | {"not": {"enum": ["no", "a\nb"]}}, ["yes", ""], ["no", "a\nb"]),
        ({"items": {"enum": ["a", 1]}, "uniqueItems": True}, [["a", 1]], [["a", "a"]]),
        ({"patternProperties": {"^x": INTEGER}}, [{"x1": 1, "y": "a"}], [{"x1": "a"}]),
        ({"$ref": "#"}, [{"a": {}}], [{"b": 1}]),
    ],
)
def test_literals_follow_a_strict_tools_schema(frontend, family, schema, good, bad):
    call = taking(frontend(family), True, properties={"a": schema}, additionalProperties=False)
    assert all(call.accepts({"a": value}) for value in good)
    assert not any(call.accepts({"a": value}) for value in bad)


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("gemma", '<|tool_call>call:f{<|"|>a:=b<|"|>:1}<tool_call|>'),
        ("olmo", '<function_calls>f("a:=b"=1)</function_calls>'),
    ],
)
def test_a_key_that_cannot_be_bare_has_quotes(frontend, family, said):
    assert taking(frontend(family), True, properties={"a:=b": INTEGER}).accepts({"a:=b": 1}, said)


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


@pytest.mark.parametrize("family", ["plain", "qwen", "xml", "olmo"])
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
