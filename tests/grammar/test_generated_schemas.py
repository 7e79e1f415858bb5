"""Generated schemas: every value that fits can be written, and no value that does not."""

import json
import math
import random
import re
from contextlib import suppress

import pytest
from jsonschema import Draft202012Validator

from tests.support.matchers import Constraint, Refused

KEYS = ["a", "b b", 'q"', "größe", "a/b", "</s>", "type"]
CHARACTERS = 'ab1 /"\\\n\t\x00\x7fé你\u2028🙂'
# Each pattern, with some texts in which it is found.
PATTERNS = {
    r"^\d{2}-[a-f]+$": ["07-a", "99-faced"],
    r"^(x|y z)?$": ["", "y z"],
    r"b/": ["b/", "é\nb/🙂"],
    r"^[^a\"]{1,3}$": ["é", "\\\n🙂"],
    r"^(?!\.)(?!.*\.\.)[\w.]+$": ["a.b_c", "Z."],
    r"^(?=.*\d)(?=.*[A-Z]).{3,}$": ["é1A", "A/ 7"],
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": ["-0.5", "1", "+.1"],
    "(?x) ^a +  # a comment\n [ ]x$": ["aa x"],
    r"(^|,)é(,|$)": ["é", "a,é,b"],
    r"(?i)^\S+\.png$": ["ü.PNG", "a.png"],
}
FORMATS = {
    "date": ["0001-01-01", "2000-02-29", "1999-12-31"],
    "ipv4": ["0.0.0.0", "192.168.1.255"],
    "ipv6": ["::", "fe80::1", "1:2:3:4:5:6:7:8", "::ffff:1.2.3.4"],
    "uuid": ["123e4567-e89b-12d3-A456-426614174000"],
    "email": ["a.b+c@example.co.uk"],
}
DEFINITIONS = {"$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
BOUNDS = [0, 1, 5, 10, 99, 100, 0.1, 0.55, 2.5, 1e-7, 1234.5678, 2**53, 2**63 - 1, 1e22, 3.4e38]


def oracle_of(schema):
    return Draft202012Validator(
        schema | DEFINITIONS, format_checker=Draft202012Validator.FORMAT_CHECKER
    )


def text(rng, least=0, most=4):
    return "".join(rng.choices(CHARACTERS, k=rng.randint(least, most)))


def scalar(rng):
    return rng.choice([None, True, False, 0, -3, 2**53 + 1, 0.5, 1e-30, 2.0, text(rng), text(rng)])


def numbers(rng):
    """The values are those at and around the bounds, of which the oracle keeps the valid ones."""
    low, high = sorted(rng.choice(BOUNDS) * rng.choice([1, -1]) for _ in range(2))
    schema = {"type": rng.choice(["integer", "number"])}
    for keywords, bound in ("minimum exclusiveMinimum", low), ("maximum exclusiveMaximum", high):
        if rng.random() < 0.8:
            schema[rng.choice(keywords.split())] = bound
    values = [int(bound) + step for bound in (low, high, 0) for step in (-1, 0, 1)]
    if schema["type"] == "number":
        values += [math.nextafter(each, to) for each in (low, high) for to in (-math.inf, math.inf)]
        values += [float(low), float(high), rng.uniform(low, high), round(high * 0.9, 1) + 0.0]
    return schema, [value for value in values if value or str(value)[0] != "-"]


def multiples(rng):
    step = rng.choice([2, 3, 15, 0.5, 0.25])
    schema = {"type": "number", "multipleOf": step, "minimum": -20, "exclusiveMaximum": 60}
    return schema, [rng.randint(-9, 9) * each for each in (1, step, step)]


def strings(rng):
    least, most = sorted(rng.choices(range(6), k=2))
    name, pattern = rng.choice(list(FORMATS)), rng.choice(list(PATTERNS))
    keywords, values = rng.choice(
        [
            ({}, [text(rng), text(rng)]),
            ({"minLength": least, "maxLength": most}, [text(rng, n, n) for n in (least, most)]),
            ({"pattern": pattern}, PATTERNS[pattern]),
            ({"pattern": pattern, "maxLength": 4}, PATTERNS[pattern]),
            ({"format": name}, FORMATS[name]),
        ]
    )
    return {"type": "string"} | keywords, values


def constants(rng):
    values = [rng.choice([scalar(rng), scalar(rng), [scalar(rng)], {"é": 1}]) for _ in range(3)]
    return rng.choice([({"enum": values}, values), ({"const": values[0]}, values[:1])])


def others(rng):
    return rng.choice(
        [
            ({}, [scalar(rng), [{text(rng): [1.5e300]}]]),
            ({"type": ["null", "boolean"]}, [None, True]),
            ({"$ref": "#/$defs/tree"}, [[], [[[]], []]]),
            ({"type": "array", "items": {"enum": ["é", 1, None]}, "uniqueItems": True}, [[1, "é"]]),
        ]
    )


def arrays(rng, inner):
    prefix, (items, values) = [inner() for _ in range(rng.choice([0, 0, 2]))], inner()
    least, most = sorted(rng.choices(range(5), k=2))
    schema = {"type": "array", "prefixItems": [each for each, _ in prefix], "items": items}
    schema |= rng.choice([{}, {"minItems": least}, {"minItems": least, "maxItems": most}])
    pools = [pool for _, pool in prefix] + [values] * 4
    return schema, [list(map(rng.choice, pools[:size])) for size in (least, most, most)]


def objects(rng, inner):
    """A value has its listed keys first, and in their order."""
    members = {key: inner() for key in rng.sample(KEYS, rng.randint(0, 3))}
    required = [key for key in members if rng.random() < 0.5]
    schema = {"type": "object", "properties": {key: each[0] for key, each in members.items()}}
    extra = inner()
    keywords, extra_keys = rng.choice(
        [
            ({}, []),
            ({"minProperties": 1, "maxProperties": 2, "additionalProperties": False}, []),
            ({"additionalProperties": extra[0]}, ["ä", ""]),
            ({"patternProperties": {"^x": extra[0], "y$": {}}}, ["x/", "xy"]),
            ({"propertyNames": {"maxLength": 5}, "additionalProperties": extra[0]}, ["你"]),
        ]
    )
    members |= dict.fromkeys(extra_keys, extra)
    values = [
        {
            k: rng.choice(pool)
            for k, (_, pool) in members.items()
            if k in required or rng.random() < p
        }
        for p in (0, 0.5, 1)
    ]
    return schema | {"required": required} | keywords, values


def unions(rng, inner):
    """A value that fits only the other branch may have another order of keys, so is left out."""
    branches = [inner(), inner()]
    values = [value for each, pool in branches for value in pool if oracle_of(each).is_valid(value)]
    return {"anyOf": [each for each, _ in branches]}, values or [None]


def plain(rng, depth=2):
    """A schema with no negation in it, and values that are likely to fit."""
    if not depth or rng.random() < 0.25:
        return rng.choice([numbers, numbers, multiples, strings, strings, constants, others])(rng)
    return rng.choice([arrays, objects, objects, unions])(rng, lambda: plain(rng, depth - 1))


def combined(rng, depth=2):
    """A schema of parts that often overlap."""
    if not depth:
        return plain(random.Random(rng.random()), rng.choice([0, 1]))
    kind = rng.choice([numbers, strings, arrays, objects, objects, None])

    def part():
        if kind in (arrays, objects):
            schema, values = kind(rng, lambda: combined(rng, depth - 1))
        else:
            schema, values = kind(rng) if kind else combined(rng, depth - 1)
        return {key: each for key, each in schema.items() if rng.random() < 0.9}, values

    (a, some), (b, more), (c, rest) = part(), part(), part()
    first, second = rng.sample(KEYS, 2)
    schemas = [
        {"oneOf": [a, b, c]},
        {"allOf": [a, {"not": b}]},
        {"not": {"oneOf": [a, {"not": b}]}},
        {"if": a, "then": b, "else": c},
        {"allOf": [a, b]},
        a | {"dependentRequired": {first: [second]}, "dependentSchemas": {second: b}},
    ]
    return rng.choice(schemas), some + more + rest


def generated(make, seeds):
    for seed in seeds:
        schema, values = make(random.Random(seed))
        yield schema | DEFINITIONS, values, oracle_of(schema)


def spellings(value):
    escaped = json.dumps(value)
    yield from (escaped, escaped.replace("/", "\\/"), json.dumps(value, ensure_ascii=False))
    yield from (json.dumps(value, indent=4), json.dumps(value, separators=(",", ":")))


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_a_value_can_be_written_if_and_only_if_it_fits(first_seed):
    num_valid = num_answers = 0
    for schema, values, oracle in generated(plain, range(first_seed, first_seed + 100)):
        try:
            constraint = Constraint(schema)
        except Refused as error:
            assert "no value" in str(error) and not any(map(oracle.is_valid, values)), schema
            continue
        for value in values:
            num_valid += oracle.is_valid(value)
            for each in spellings(value):
                assert constraint.accepts(each) == oracle.is_valid(value), (schema, each)
        for answer in constraint.answers(3):
            num_answers += 1
            assert oracle.is_valid(json.loads(answer)), (schema, answer)
    assert num_valid > 200 and num_answers > 200


def test_if_lenient_a_value_that_fits_can_be_written_with_its_keys_in_any_order():
    num_answers = 0
    for schema, values, oracle in generated(plain, range(400, 500)):
        constraint = Constraint(schema, lenient=True)
        for value in filter(oracle.is_valid, values):
            if not re.search("m..Properties", str(schema)):
                backwards = json.loads(json.dumps(value), object_pairs_hook=lambda p: dict(p[::-1]))
                assert constraint.allows(backwards), (schema, backwards)
        num_answers += len(list(map(json.loads, constraint.answers(3))))
    assert num_answers > 200


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_no_combination_lets_a_wrong_value_through(first_seed):
    num_compiled = 0
    for schema, values, oracle in generated(combined, range(first_seed, first_seed + 50)):
        with suppress(Refused):
            constraint = Constraint(schema)
            num_compiled += 1
            accepted = [each for each in map(json.dumps, values) if constraint.accepts(each)]
            for answer in accepted + constraint.answers(4):
                assert oracle.is_valid(json.loads(answer)), (schema, answer)
    assert num_compiled > 25


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_and_its_negation_agree_with_python(pattern):
    rng = random.Random(0)
    schemas = {"pattern": pattern}, {"not": {"pattern": pattern}}
    found, missing = (Constraint({"type": "string"} | each) for each in schemas)
    for _ in range(200):
        letters = list(rng.choice(PATTERNS[pattern]))
        letters.insert(rng.randint(0, len(letters)), rng.choice(["", *".,a1A/x"]))
        value = "".join(letters[rng.randint(0, 1) :])
        assert found.allows(value) == bool(re.search(pattern, value)) != missing.allows(value)
