"""Reads a JSON Schema of any draft from 4 on into nodes, and checks each keyword's value."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from octavo_scheduler.grammar.schemas import terms
from octavo_scheduler.grammar.schemas.errors import SchemaError, unenforceable
from octavo_scheduler.grammar.schemas.formats import FORMATS, Pattern
from octavo_scheduler.grammar.schemas.keywords import restricting
from octavo_scheduler.grammar.schemas.patterns import pattern_term
from octavo_scheduler.grammar.schemas.shapes import (
    ANYTHING,
    EVERY_SHAPE,
    NOTHING,
    TYPES,
    AllOf,
    AnyOf,
    Array,
    Constant,
    High,
    If,
    Keywords,
    Low,
    Node,
    Not,
    Number,
    Object,
    OneOf,
    Shape,
    Shapes,
    String,
    Unlisted,
)
from octavo_scheduler.json_values import Json

if TYPE_CHECKING:
    from referencing._core import Resolver

_TYPES = TYPES | {"integer": (Number(is_integer=True),)}
_COMBINERS: dict[str, type[AllOf | AnyOf | OneOf]] = {
    "allOf": AllOf,
    "anyOf": AnyOf,
    "oneOf": OneOf,
}
# The keywords that restrict a value, and that are never enforced.
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
_UNENFORCEABLE = ("contains", "$dynamicRef", "$recursiveRef")


class Reader:
    """Reads one schema. If lenient, it drops a keyword where it would otherwise raise."""

    def __init__(self, root: Json, is_lenient: bool) -> None:
        self._root = root
        self._is_lenient = is_lenient
        self._draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
        self._nodes: dict[int, Keywords] = {}  # by the subschema's identity
        self._parents: dict[Keywords, list[Keywords]] = defaultdict(list)
        self._unread: list[tuple[Json, Keywords, Resolver[Any]]] = []
        self._current = Keywords()
        self._resolver: Resolver[Any] = Registry().resolver()

    def read(self, reference: str) -> Node:
        """Reads from a work list, so that deep nesting or a chain of references cannot overflow."""
        resource = self._draft.create_resource(self._root)
        registry = Registry().with_resource("", resource)
        with suppress(Exception):  # a malformed schema still has its JSON pointers
            registry = registry.crawl()
        self._resolver = registry.resolver()
        root = self._node(self._root) if reference == "#" else self._target(reference)
        while self._unread:
            schema, self._current, self._resolver = self._unread.pop()
            self._read_keywords(schema)
        self._mark_partial()
        return root

    def _mark_partial(self) -> None:
        partial = [node for node in self._nodes.values() if node.is_partial]
        while partial:
            for parent in self._parents.pop(partial.pop(), []):
                parent.is_partial = True
                partial.append(parent)

    def _node(self, schema: Any, resolver: "Resolver[Any] | None" = None) -> Node:
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            self._refuse(SchemaError(f"a schema must be an object, and one is {_brief(schema)}"))
            return ANYTHING
        if id(schema) not in self._nodes:
            if not resolver:
                resolver = self._resolver
                with suppress(AttributeError, TypeError, ValueError):  # its `$id` is no URI
                    resolver = resolver.in_subresource(self._draft.create_resource(schema))
            self._nodes[id(schema)] = Keywords()
            self._unread.append((schema, self._nodes[id(schema)], resolver))
        self._parents[self._nodes[id(schema)]].append(self._current)
        return self._nodes[id(schema)]

    def _refuse(self, error: SchemaError) -> None:
        if not self._is_lenient:
            raise error
        self._current.is_partial = True

    def _read_keywords(self, schema: Json) -> None:
        nodes = {}
        for keyword in sorted(restricting(schema), key=lambda each: each != "type"):
            try:
                found = self._combination(keyword, schema) or self._limit(keyword, schema)
            except SchemaError as error:
                self._refuse(error)
            else:
                if found:
                    nodes[keyword] = found
        if schema.get("nullable") is True:  # OpenAPI's
            nodes = {"nullable": AnyOf((Keywords(nodes), Shapes(TYPES["null"])))}
        self._current.nodes = nodes

    def _combination(self, keyword: str, schema: Json) -> Node | None:
        """The node of a keyword that applies to a value of any type."""
        value = schema[keyword]
        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                if not all(isinstance(name, str) and name in _TYPES for name in names):
                    raise _malformed(keyword, "the name of a JSON type", value)
                return Shapes(tuple(shape for name in names for shape in _TYPES[name]))
            case "const":
                return _constants([value])
            case "enum":
                return _constants(_checked(keyword, value, list))
            case "$ref":
                return self._target(_checked(keyword, value, str))
            case "allOf" | "anyOf" | "oneOf":
                parts = tuple(map(self._node, _checked(keyword, value, list)))
                return _COMBINERS[keyword](parts)
            case "not":
                return Not(self._node(value))
            case "if":
                then, otherwise = (self._node(schema.get(key, True)) for key in ("then", "else"))
                return If(self._node(value), then, otherwise)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                dependencies = _checked(keyword, value, dict).items()
                return AllOf(tuple(self._dependency(keyword, *each) for each in dependencies))
        if keyword in _UNENFORCEABLE or (keyword in _UNEVALUATED and value is not True):
            raise unenforceable(keyword)
        return None

    def _target(self, reference: str) -> Node:
        try:
            found = self._resolver.lookup(reference)
        except Exception:  # referencing lets any error of a malformed schema through
            raise SchemaError(f"the $ref {_brief(reference)} is not in the schema") from None
        return self._node(found.contents, found.resolver)

    def _dependency(self, keyword: str, key: str, needs: Any) -> If:
        then = (
            Shapes((_requiring(keyword, needs),)) if isinstance(needs, list) else self._node(needs)
        )
        return If(Shapes((Object(required={key: None}),)), then, ANYTHING, keyword)

    def _limit(self, keyword: str, schema: Json) -> Node | None:
        """The node of a keyword that applies to one type, and lets the others pass."""
        shape = (
            _number(keyword, schema)
            or _string(keyword, schema[keyword])
            or self._array(keyword, schema)
            or self._object(keyword, schema)
        )
        if not shape:
            return None
        return Shapes((shape, *(each for each in EVERY_SHAPE if type(each) is not type(shape))))

    def _array(self, keyword: str, schema: Json) -> Array | None:
        value = schema[keyword]
        match keyword:
            case "items" if isinstance(value, list):  # before draft 2020-12
                rest = schema.get("additionalItems", True)
                return Array(tuple(map(self._node, value)), self._node(rest))
            case "items":
                prefix = schema.get("prefixItems") if self._draft is DRAFT202012 else None
                skipped = len(prefix) if isinstance(prefix, list) else 0
                return Array((ANYTHING,) * skipped, self._node(value))
            case "prefixItems":
                return Array(tuple(map(self._node, _checked(keyword, value, list))))
            case "minItems":
                return Array(min_items=_count(keyword, value))
            case "maxItems":
                return Array(max_items=_count(keyword, value))
            case "uniqueItems":
                return Array(is_unique=_checked(keyword, value, bool))
        return None

    def _object(self, keyword: str, schema: Json) -> Object | None:
        value = schema[keyword]
        match keyword:
            case "properties":
                listed = _checked(keyword, value, dict).items()
                properties = {key: self._node(each) for key, each in listed}
                return Object(properties, lists_properties=bool(properties))
            case "patternProperties":
                by_pattern = self._by_pattern(_checked(keyword, value, dict))
                return Object(unlisted=(Unlisted(by_pattern, ANYTHING),), invites_others=True)
            case "additionalProperties":
                exempt: dict[str, Node] = dict.fromkeys(_keys(schema, "properties"), ANYTHING)
                patterns = _keys(schema, "patternProperties")
                by_pattern = tuple((_checked_pattern(each), ANYTHING) for each in patterns)
                unlisted = Unlisted(by_pattern, self._node(value))
                return Object(exempt, unlisted=(unlisted,), invites_others=True)
            case "propertyNames":
                return Object(names=self._node(value))
            case "required":
                return _requiring(keyword, value)
            case "minProperties":
                known = {*_keys(schema, "properties"), *_keys(schema, "required")}
                if _count(keyword, value) > max(1, len(known)):
                    reason = "above 1, or the number of listed ones, since another key may repeat"
                    raise unenforceable(keyword, reason)
                return Object(min_properties=int(value), invites_others=True)
            case "maxProperties":
                return Object(max_properties=_count(keyword, value))
            case "discriminator" if isinstance(value, dict):  # OpenAPI's, and Pydantic's
                return Object(tags=(str(value.get("propertyName")),))
        return None

    def _by_pattern(self, schemas: Json) -> tuple[tuple[str, Node], ...]:
        return tuple((_checked_pattern(key), self._node(each)) for key, each in schemas.items())


def _number(keyword: str, schema: Json) -> Number | None:
    value = schema[keyword]
    match keyword:
        case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool):  # in draft 4
            return None
        case "minimum" | "exclusiveMinimum":
            is_exclusive = keyword != "minimum" or schema.get("exclusiveMinimum") is True
            return Number(low=Low(_checked(keyword, value, int, float), is_exclusive))
        case "maximum" | "exclusiveMaximum":
            is_exclusive = keyword != "maximum" or schema.get("exclusiveMaximum") is True
            return Number(high=High(_checked(keyword, value, int, float), not is_exclusive))
        case "multipleOf":
            if _checked(keyword, value, int, float) <= 0:
                raise _malformed(keyword, "above 0", value)
            return Number(multiple_of=Fraction(repr(value)))
    return None


def _string(keyword: str, value: Any) -> String | None:
    match keyword:
        case "minLength":
            return String(min_length=_count(keyword, value))
        case "maxLength":
            return String(max_length=_count(keyword, value))
        case "pattern":
            return String(patterns=(Pattern(_checked_pattern(value), value),))
        case "format":
            return String(patterns=(FORMATS[value],))
    return None


def _constants(values: list[Any]) -> Shapes:
    """All the strings make one shape, so that a long `enum` is one term."""
    texts = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    others = (_constant(value) for value in values if not isinstance(value, str))
    return Shapes((*([String(texts)] if texts else []), *others))


def _constant(value: Any) -> Shape:
    if isinstance(value, list):
        items = tuple(_constants([each]) for each in value)
        return Array(items, NOTHING, len(items), len(items))
    if isinstance(value, dict):
        properties: dict[str, Node] = {key: _constants([each]) for key, each in value.items()}
        return Object(properties, dict.fromkeys(value), (Unlisted((), NOTHING),))
    if value is None or isinstance(value, bool):
        return Constant(json.dumps(value))
    return Number(
        Low(_checked("const or enum", value, int, float)),
        High(value),
        is_integer=isinstance(value, int),
    )


def _requiring(keyword: str, keys: Any) -> Object:
    return Object(required={_checked(keyword, k, str): None for k in _checked(keyword, keys, list)})


def _keys(schema: Json, keyword: str) -> list[str]:
    found = schema.get(keyword)
    return list(map(str, found)) if isinstance(found, dict | list) else []


def _checked_pattern(pattern: Any) -> str:
    try:
        terms.is_empty(pattern_term(_checked("pattern", pattern, str), False))
    except RecursionError:
        raise unenforceable("pattern", "with groups nested so deeply") from None
    return str(pattern)


def _count(keyword: str, value: Any) -> int:
    if _checked(keyword, value, int, float) < 0 or value % 1:
        raise _malformed(keyword, "a whole number", value)
    return int(value)


def _checked(keyword: str, value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        names = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
        raise _malformed(keyword, names.get(kinds[0], "a number"), value)
    if isinstance(value, float) and math.isinf(value):
        raise SchemaError(f"the keyword {keyword} has a number that is too large for a float64")
    return value


def _malformed(keyword: str, expected: str, value: Any) -> SchemaError:
    return SchemaError(f"the keyword {keyword} needs {expected}, and has {_brief(value)}")


def _brief(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:80]
