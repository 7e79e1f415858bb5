"""The grammars of single schemas, keyword by keyword."""

import datetime as dt
import json
import re

import pytest
from jsonschema import Draft7Validator

from tests.support.matchers import Constraint, Refused

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


def matching(pattern, **more):
    return STRING | {"pattern": pattern} | more


ESCAPED = r'"Jos\u00e9 Garc\u00EDa \/ \u0041 \ud83d\ude42 \b\f\n\r\t\"\\"'


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING, ESCAPED),
        (STRING | {"minLength": 25, "maxLength": 25}, ESCAPED),
        (matching("^J"), ESCAPED),
        ({"type": "object"}, f"{{{ESCAPED}: [{ESCAPED}]}}"),
        (record(a=INTEGER) | {"additionalProperties": True}, f"{{{ESCAPED}: 1}}"),
    ],
)
def test_every_escape_can_be_written(schema, text):
    assert Constraint(schema).accepts(text)


@pytest.mark.parametrize("text", [r'"\ud83d"', r'"\ude42\ud83d"', r'"\x41"', '"\n"', r'"\u00g0"'])
def test_no_broken_escape_can_be(text):
    assert not Constraint(STRING).accepts(text)


def test_an_escape_never_leads_to_another_value():
    answers = Constraint({"enum": ["José", "Jose"]}).answers(9, '"Jos\\')
    assert set(map(json.loads, answers)) == {"José"}
    assert Constraint(matching("^[^,]+$")).accepts(r'"R\u0026D"')
    assert not Constraint(matching("^[^,]+$")).accepts(r'"R\u002cD"')
    is_open = Constraint(record(a=INTEGER) | {"additionalProperties": STRING})
    assert is_open.accepts(r'{"\u0062": ""}') and not is_open.accepts(r'{"\u0061": ""}')


def test_whitespace_is_free_within_a_bound():
    constraint, value = Constraint({}), {"a": [1, {"b": []}], "c": {}}
    for style in {"indent": 2}, {"indent": "\t"}, {"separators": (" , ", " : ")}:
        assert constraint.accepts(json.dumps(value, **style))
    assert constraint.accepts("[\r\n" + " " * 40 + "1]")
    for text in "[\n" + " " * 41 + "1]", "[1,\n\n2]", " 1", "1\n":
        assert not constraint.accepts(text)


def test_on_one_line_every_answer_is_as_json_dumps_writes_it():
    value = {"a": [True, {"b": []}], "c": {}}
    assert set(Constraint({"const": value}, one_line=True).answers(20)) == {json.dumps(value)}


@pytest.mark.parametrize("pattern", [r"^\[[^]]+\]$", "^[]a]+$", "^[^][]+$", r"^[\000-\037]\012$"])
def test_a_pattern_that_only_python_and_rust_read_means_what_it_does_there(pattern):
    constraint = Constraint(matching(pattern))
    for text in "[a]", "[a]]", "a]", "a", "[", "\t\n", "\t\x0012":
        assert constraint.allows(text) == bool(re.fullmatch(pattern, text))


def test_a_date_is_one_that_python_reads():
    constraint = Constraint(STRING | {"format": "date"})
    for year in 0, 1, 4, 100, 400, 1900, 2000, 2023, 2024, 9999:
        for month, day in [(m, d) for m in range(14) for d in (0, 1, 28, 29, 30, 31, 32)]:
            try:
                exists = bool(dt.date(year, month, day))
            except ValueError:
                exists = False
            assert constraint.allows(f"{year:04}-{month:02}-{day:02}") == exists
    moments = Constraint(STRING | {"format": "date-time"})
    assert all(dt.datetime.fromisoformat(json.loads(each)) for each in moments.answers(100))
    assert not moments.allows("2016-12-31T23:59:60Z")


PAYMENT = record("", card=STRING, iban=STRING, address=STRING)
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
# Each schema, values that can be written, and values that cannot.
CASES = {
    "a record, as Zod writes it": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{}, {"é": 1}],
        [{"a": ""}],
    ),
    "an email address with look-aheads, as Zod writes it": (
        matching(
            r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([a-z\d][a-z\d-]*\.)+[a-z]{2,}$", format="email"
        ),
        ["o'neil.x@example.org"],
        [".a@example.org", "a..b@example.org", "a@b"],
    ),
    "an optional value, as Zod 3 writes it": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "keys from an enum": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 1},
        [{"b": 1, "a": 2}],
        [{}, {"c": 1}],
    ),
    "unique items from an enum": (
        {"type": "array", "items": {"enum": [*"abc"]}, "uniqueItems": True, "minItems": 2},
        [["c", "a"], [*"bca"]],
        [["a"], [*"aba"]],
    ),
    "as many unique items as the limit": (
        {"type": "array", "items": {"enum": list(range(64))}, "uniqueItems": True},
        [list(range(63, -1, -1))],
        [[63, 63]],
    ),
    "huge counts": (
        {"type": ["array", "string"], "minItems": 10**20, "maxItems": 10**30, "maxLength": 2**63},
        ["a"],
        [[1]],
    ),
    "an unknown format": (STRING | {"format": "colour"}, ["any"], [1]),
    "a URI": (STRING | {"format": "uri"}, ["https://a.example:80/b?c=%20#d", "urn:a"], ["a b"]),
    "a host name": (STRING | {"format": "hostname"}, ["a-b.example"], ["-a", "a." * 130 + "a"]),
    "a whole step, for a float": ({"type": "number", "multipleOf": 3}, [6, 6.0], [7, 6.3]),
    "a branch that requires a forbidden key": (
        {"anyOf": [record("a", a=False, b=INTEGER), STRING]},
        [""],
        [{}, {"b": 1}],
    ),
    "cents": (
        {"type": "number", "multipleOf": 0.01, "exclusiveMinimum": 0, "maximum": 0.55},
        [0.5, 0.55, 0.01],
        [0, 0.0, 0.125, 0.56],
    ),
    "one of two keys": (
        PAYMENT | {"oneOf": [{"required": ["card"]}, {"required": ["iban"]}]},
        [{"card": ""}, {"iban": "", "address": ""}],
        [{}, {"card": "", "iban": ""}],
    ),
    "not both keys": (
        PAYMENT | {"not": {"required": ["card", "iban"]}},
        [{}, {"card": "", "address": ""}, {"iban": ""}],
        [{"card": "", "iban": ""}],
    ),
    "a key that needs another": (
        PAYMENT | {"dependencies": {"card": ["address"], "iban": {"maxProperties": 1}}},
        [{"address": ""}, {"card": "", "address": ""}, {"iban": ""}],
        [{"card": ""}, {"iban": "", "address": ""}],
    ),
    "a condition": (
        record("kind", kind={"enum": ["a", "b"]})
        | {"if": record(kind={"const": "a"}), "then": record("size", size=INTEGER)},
        [{"kind": "a", "size": 1}, {"kind": "b"}],
        [{"kind": "a"}],
    ),
    "objects that overlap": (
        {"oneOf": [record("a", a=INTEGER, b=INTEGER), record("b", b=INTEGER)]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}],
    ),
    "strings that overlap": (
        {"oneOf": [{"enum": ["auto", "1px"]}, matching(r"^\d+px$")]},
        ["auto", "2px"],
        ["1px"],
    ),
    "numbers that overlap": ({"oneOf": [INTEGER, {"type": "number"}]}, [0.5], [1, 1.0]),
    "lists that overlap": (
        {"oneOf": [{"type": "array", "items": each} for each in (STRING, INTEGER)]},
        [["a", "b"], [1]],
        [[], ["a", 1]],
    ),
    "two formats": (
        STRING | {"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
        ["1.2.3.4", "::1"],
        ["a"],
    ),
    "excluded values": ({"not": {"enum": ["root", 0, None]}}, ["roo", 1, {}], ["root", 0.0, None]),
    "an object in two parts": (
        {"allOf": [record("a", a=INTEGER), record(b=STRING)]},
        [{"a": 1, "b": ""}],
        [{"b": ""}],
    ),
    "references by pointer, anchor and id": (
        {
            "items": [{"$ref": "#/definitions/a~1b"}, {"$ref": "#c"}, {"$ref": "d.json"}],
            "definitions": {"a/b": INTEGER, "c": {"$id": "#c"} | STRING, "d": {"$id": "d.json"}},
            "$schema": "http://json-schema.org/draft-07/schema#",
        },
        [[1, "", None]],
        [[""], [1, 1]],
    ),
    "Unicode's classes": (matching(r"^[\p{Greek}--[λ]]\u{1F642}$"), ["β🙂"], ["λ🙂", "b🙂"]),
    "a class on which dialects differ": (matching(r"^\W[\w\W]$"), ["-é"], ["éé", "a-"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_forms_that_real_schemas_use(name):
    schema, good, bad = CASES[name]
    constraint = Constraint(schema)
    assert [value for value in good + bad if constraint.allows(value)] == good
    if name not in ("Unicode's classes", "cents"):  # the oracle has neither those nor decimals
        oracle = Draft7Validator(schema, format_checker=Draft7Validator.FORMAT_CHECKER)
        for answer in constraint.answers(20):
            oracle.validate(json.loads(answer))


@pytest.mark.parametrize("schema", [STRING, {"enum": ["a"]}, {"allOf": [STRING]}])
def test_nullable_allows_null(schema):
    constraint = Constraint(schema | {"nullable": True})
    assert constraint.allows(None) and constraint.allows("a") and not constraint.allows(1)
    assert not Constraint(schema | {"nullable": False}).allows(None)


def test_the_exclusive_bounds_of_draft_4():
    constraint = Constraint(DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True})
    assert constraint.allows(2) and not constraint.allows(1)


def test_no_digits_round_to_an_excluded_bound():
    constraint = Constraint({"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 1})
    assert not constraint.accepts("0.1" + "0" * 20 + "1")
    assert not constraint.accepts("0." + "9" * 20)


def test_an_object_gets_other_properties_only_if_its_schema_says_so():
    schema, value = record("a", a=INTEGER), {"a": 1, "b": 2}
    assert not Constraint(schema).allows(value)
    for more in {"additionalProperties": True}, {"allOf": [{"required": ["b"]}]}:
        assert Constraint(schema | more).allows(value)


def test_large_unions_are_not_compared_pair_by_pair():
    """Pair by pair, either would take minutes."""
    tagged = [record("tag", tag={"const": f"t{i}"}) for i in range(1500)]
    assert Constraint({"oneOf": tagged}).allows({"tag": "t1499"})
    assert Constraint({"oneOf": [{"const": f"v{i}"} for i in range(5000)]}).allows("v4999")


MANY_DEPENDENCIES = {"dependencies": {f"a{i}": [f"b{i}"] for i in range(40)}}
# Each holds one keyword that cannot be enforced, and some words of the error.
FAULTS = [
    (matching(r"\bword\b"), r"pattern cannot be enforced with \b"),
    (matching(r"(a)\1"), r"with \1"),
    (matching("(?<=a)b"), "with (?<="),
    (matching("^((?!a).)*$"), "repeated group"),
    (matching("(" * 2000 + ")" * 2000), "nested"),
    (matching("("), "a pattern is not valid"),
    (matching("[z-a]"), "backwards"),
    (matching("a{2,1}"), "backwards"),
    (matching("a{1, 3}"), "dialects differ"),
    (matching("[[a-z][0-9]]"), "dialects differ"),
    (matching("[a-c~~b-d]"), "dialects differ"),
    (STRING | {"minimum": 1e999}, "too large"),
    (STRING | {"const": 1e999}, "too large"),
    (matching(r"\p{Nope}"), r"\p{Nope}"),
    (matching(r"\u{110000}"), "unknown"),
    (STRING | {"maxLength": "5"}, "maxLength needs a number"),
    (STRING | {"required": True}, "required needs a list"),
    (STRING | {"$ref": "#/components/schemas/X"}, "#/components/schemas/X"),
    (STRING | {"$ref": "#/properties/odd"}, "defined as itself"),
    (STRING | {"enum": [1, 2]}, "no value"),
    (STRING | {"not": {"pattern": r"\B"}}, r"\B"),
    ({"oneOf": [matching(r"a\b"), matching(r"b\b")]}, r"\b"),
    ({"type": ["string", "array"], "uniqueItems": True}, "uniqueItems"),
    ({"type": ["string", "array"], "contains": INTEGER}, "contains"),
    ({"type": ["string", "object"], "minProperties": 2}, "minProperties"),
    ({"type": ["string", "object"], "unevaluatedProperties": False}, "unevaluatedProperties"),
    ({"type": ["string", "object"]} | MANY_DEPENDENCIES, "dependencies cannot be enforced"),
    ({"type": ["string", "number"], "multipleOf": 0.123456789}, "multipleOf"),
    ({"type": "str", "enum": ["text"]}, "type needs"),
]


@pytest.mark.parametrize(("odd", "words"), FAULTS)
def test_a_fault_is_named_or_if_lenient_only_its_keyword_is_dropped(odd, words):
    schema = record("odd size", odd=odd, size=INTEGER)
    with pytest.raises(Refused) as refusal:
        Constraint(schema)
    assert words in str(refusal.value)
    constraint = Constraint(schema, lenient=True)
    assert constraint.allows({"odd": "text", "size": 1})
    for value in {"odd": True, "size": 1}, {"odd": "text", "size": ""}, {"odd": "text"}:
        assert not constraint.allows(value)


@pytest.mark.parametrize("odd", [False, "string", record("odd", odd={"$ref": "#/properties/odd"})])
def test_if_lenient_a_hopeless_property_leaves_the_others_enforced(odd):
    constraint = Constraint(record("odd size", odd=odd, size=INTEGER), lenient=True)
    answers = list(map(json.loads, constraint.answers(10)))
    assert answers and all(isinstance(each["size"], int) for each in answers)


def test_if_lenient_keys_come_in_any_order_and_every_answer_still_fits():
    schema = record("b", a=INTEGER, b=INTEGER, never=False, c=record("x y", x=INTEGER, y=False))
    answers = list(map(json.loads, Constraint(schema, lenient=True).answers(40)))
    assert {tuple(each) for each in answers} == {("b",), ("a", "b"), ("b", "a")}


def test_a_property_that_no_value_fits_is_never_begun():
    schema = record(loop={"$ref": "#/$defs/loop"}, never=matching("^a$", minLength=2), size=INTEGER)
    schema["$defs"] = {"loop": record("next", next={"$ref": "#/$defs/loop"})}
    assert {key for each in Constraint(schema).answers(30) for key in json.loads(each)} == {"size"}
