"""Writes the Lark rules for a schema's values."""

import json
import math
from collections.abc import Hashable, Iterator

from octavo_scheduler.grammar.schemas import notations, numbers, strings, terms
from octavo_scheduler.grammar.schemas.errors import SchemaError, unenforceable
from octavo_scheduler.grammar.schemas.intersection import value_of
from octavo_scheduler.grammar.schemas.notations import Notation
from octavo_scheduler.grammar.schemas.patterns import pattern_term
from octavo_scheduler.grammar.schemas.reader import Reader
from octavo_scheduler.grammar.schemas.rules import MAX_MEMBERS, Member, Rules
from octavo_scheduler.grammar.schemas.shapes import (
    ANYTHING,
    NOTHING,
    Array,
    Constant,
    Node,
    Number,
    Object,
    Shape,
    String,
)
from octavo_scheduler.grammar.schemas.solver import MAX_ALTERNATIVES, Solver, listed_values
from octavo_scheduler.grammar.schemas.terms import Term
from octavo_scheduler.json_values import Json

MAX_OPTIONAL_PROPERTIES = 1000  # of one object; each is an alternative at every comma


def to_lark(
    schema: Json,
    reference: str = "#",
    is_lenient: bool = False,
    is_one_line: bool = False,
    notation: tuple[str, Json] | None = None,
) -> str:
    """The grammar of the schema, or of the subschema that the `reference` leads to.

    If `is_lenient`, a keyword that cannot be enforced is dropped, and raises no SchemaError. Keys
    then come in any order: in a fixed one, an optional key is lost once a later one is written.
    `notation` replaces JSON. It has a name from `notations.FOR_CALLS`, and that class's fields.
    """
    own = notations.ONE_LINE if is_one_line else notations.SPACED
    if notation:
        own = notations.FOR_CALLS[notation[0]](**notation[1])
    root = Reader(schema, is_lenient).read(reference)
    return _Writer(is_lenient, own).grammar(root) + own.terminals()


class _Writer:
    def __init__(self, is_lenient: bool, notation: Notation) -> None:
        self._is_lenient = is_lenient
        self._notation = notation  # of the value whose rule is being written
        self._solver = Solver(is_lenient)
        self._rules = Rules()
        self._values: dict[tuple[Node, Notation], str] = {}  # the name of each value's rule
        self._containers: dict[tuple[Shape, Notation], str] = {}
        self._unwritten: list[tuple[Node, Notation]] = []

    def grammar(self, root: Node) -> str:
        start = self._value(root, self._notation)
        while start not in (rules := self._finish()):
            if not self._is_lenient:
                raise SchemaError(f"no value that satisfies it can be written{self._solver.hint}")
            self._free_impossible_value(start, rules)
        return self._rules.text(start, rules)

    def _finish(self) -> dict[str, list[str]]:
        while self._unwritten:
            node, self._notation = key = self._unwritten.pop()
            try:
                alternatives = self._alternatives(node)
            except SchemaError as error:
                self._refuse(error)
                alternatives = [self._value(ANYTHING, self._notation)]
            self._rules.alternatives[self._values[key]] = alternatives
        return self._rules.productive()

    def _free_impossible_value(self, name: str, productive: dict[str, list[str]]) -> None:
        """Allows any value in place of the innermost one that keeps the rule from finishing."""
        path = {name: None}
        while stuck := [
            part for part in self._rules.parts_of(name) if not (part in productive or part in path)
        ]:
            name = stuck[0]
            path[name] = None
        values = {name: notation for (_, notation), name in self._values.items()}
        innermost = next(each for each in reversed(path) if each in values)
        self._rules.alternatives[innermost] = [self._value(ANYTHING, values[innermost])]

    def _refuse(self, error: SchemaError) -> None:
        if not self._is_lenient:
            raise error

    def _value(self, node: Node, notation: Notation | None = None) -> str:
        """The name of a value's rule. By default, the value is within the one being written."""
        if (key := (node, notation or self._notation.inner)) not in self._values:
            self._values[key] = self._rules.add()
            self._unwritten.append(key)
        return self._values[key]

    def _alternatives(self, node: Node) -> list[str]:
        alternatives, scalars, texts = [], [], []
        for shape in self._solver.shapes(node):
            if self._notation.is_arguments and not isinstance(shape, Object):
                continue
            if isinstance(shape, Array | Object):
                if (key := (shape, self._notation)) not in self._containers:
                    ways = self._array(shape) if isinstance(shape, Array) else self._object(shape)
                    self._containers[key] = self._rules.add(*ways)
                alternatives.append(self._containers[key])
            elif isinstance(shape, String):
                texts.append(shape)
            elif isinstance(shape, Number) and not numbers.has_term(shape):
                alternatives += self._multiples(shape)
            elif (term := _scalar_term(shape)) != terms.NO_TEXT:
                scalars.append(term)
        alternatives += self._notation.strings(self._rules, texts)
        return alternatives + ([self._rules.terminal(terms.union(*scalars))] if scalars else [])

    def _listed_value(self, value: Hashable) -> str:
        """An expression for one of `listed_values`."""
        if isinstance(value, str):
            return self._notation.string(self._rules, value)
        text = value.text if isinstance(value, Constant) else json.dumps(value)
        return self._rules.terminal(terms.literal(text))

    def _multiples(self, shape: Number) -> list[str]:
        rule = numbers.multiples_rule(shape)
        if not rule:
            self._refuse(unenforceable("multipleOf", "for a number with those digits"))
            plain = Number(shape.low, shape.high, is_integer=shape.is_integer)
            return [self._rules.terminal(numbers.number_term(plain))]
        return [] if shape.is_not_integer else [rule]

    # Arrays.

    def _array(self, shape: Array) -> Iterator[str]:
        if not shape.min_items:
            yield "OPEN_ARRAY CLOSE_ARRAY"
        if shape.is_unique and shape.max_items > 1:
            values = None if shape.prefix else listed_values(self._solver.shapes(shape.items))
            if values is not None and len(values) <= MAX_MEMBERS:
                each = list(map(self._listed_value, values))
                distinct = self._distinct(each, shape.min_items, shape.max_items)
                yield f"OPEN_ARRAY {distinct} CLOSE_ARRAY"
                return
            reason = f"except for items from an enum of up to {MAX_MEMBERS} plain values"
            self._refuse(unenforceable("uniqueItems", reason))
        count = int(min(len(shape.prefix), shape.max_items))
        items = self._rules.add()  # one or more items, from some position on
        if count < shape.max_items:
            least, most = shape.min_items - count, shape.max_items - count
            items = self._rules.add(_repeated(self._value(shape.items), least, most))
        for index in reversed(range(count)):
            item = self._value(shape.prefix[index])
            may_end = index + 1 >= shape.min_items
            items = self._rules.add(f"{item} COMMA {items}", *[item] * may_end)
        yield f"OPEN_ARRAY {items} CLOSE_ARRAY"

    def _distinct(self, items: list[str], least: int, most: float) -> str:
        """One or more of the items, in any order."""
        if not max(1, least) <= min(len(items), most):
            return self._rules.add()
        counts = least, int(min(len(items), most))
        return self._rules.in_any_order(list(map(Member, items)), counts=counts)

    # Objects.

    def _object(self, shape: Object) -> Iterator[str]:
        names = [each for each in self._solver.shapes(shape.names) if isinstance(each, String)]
        keys = tuple(shape.properties | shape.required)
        legal = {key for each in names for key in strings.members(each, keys)}
        if not legal >= shape.required.keys():
            return
        if not (shape.required or shape.min_properties):
            yield self._notation.around_object % ""
        enum = None if keys or shape.patterns else listed_values(names)
        if enum and len(enum) <= MAX_MEMBERS:
            members = [self._listed_member(shape, str(key)) for key in enum]
            distinct = self._distinct(members, shape.min_properties, shape.max_properties)
            yield self._notation.around_object % distinct
            return
        listed = [key for key in keys if key in legal]
        if (count := len(listed) - len(shape.required)) > MAX_OPTIONAL_PROPERTIES:
            limit = f"the limit is {MAX_OPTIONAL_PROPERTIES}"
            self._refuse(SchemaError(f"an object has {count} optional properties, and {limit}"))
            keys = tuple(listed := [key for key in listed if key in shape.required])
            other = self._rules.add(*self._other_members(Object(), keys, names))
        else:
            other = self._rules.add(*self._other_members(shape, keys, names))
        is_counted = shape.min_properties > 1 or shape.max_properties < math.inf
        is_ordered = not (self._is_lenient and 0 < len(listed) <= MAX_MEMBERS) or is_counted
        write = self._in_order if is_ordered else self._in_any_order
        yield self._notation.around_object % write(shape, listed, other)

    def _in_any_order(self, shape: Object, listed: list[str], other: str) -> str:
        members = [Member(self._listed_member(shape, k), k in shape.required) for k in listed]
        return self._rules.in_any_order(members, other if self._rules.alternatives[other] else "")

    def _in_order(self, shape: Object, listed: list[str], other: str) -> str:
        """An expression for one member or more: the listed ones in their order, and then others.

        From the last listed key back, `rest[count]` has the members from that key on, after `count`
        earlier ones. Counts are told apart only as far as a bound needs.
        """
        least, most = shape.min_properties, shape.max_properties
        if most >= len(listed) and not self._rules.alternatives[other]:
            most = math.inf
        top = min(len(listed), least if most == math.inf else int(most))
        rest = [
            # Other keys may repeat, so all of them together count as one.
            self._rules.add(*[_repeated(other, 1, most - count)] * (least <= count + 1 <= most))
            for count in range(top + 1)
        ]
        may_be_last = True
        for key in reversed(listed):
            member = self._listed_member(shape, key)
            from_key = []
            for count in range(top + 1):
                ways = [] if key in shape.required else [rest[count]]
                if count < most:
                    ways.append(f"{member} COMMA {rest[min(count + 1, top)]}")
                    ways += [member] * (may_be_last and count + 1 >= least)
                # One rule for a run of required members: a long chain overflows llguidance's stack.
                is_in_run = len(ways) == 1 and not top
                from_key.append(ways[0] if is_in_run else self._rules.add(*ways))
            rest = from_key
            may_be_last &= key not in shape.required
        return rest[0]

    def _listed_member(self, shape: Object, key: str) -> str:
        return self._member(self._notation.listed_key(self._rules, key), value_of(shape, key))

    def _member(self, key: str, value: Node) -> str:
        return f"{key} {self._notation.colon} {self._value(value)}"

    def _other_members(
        self, shape: Object, listed: tuple[str, ...], names: list[String]
    ) -> Iterator[str]:
        """A member for each set of patterns that one key can match."""
        if not shape.patterns and shape.unlisted_value(set()) is NOTHING:
            return
        legal = terms.union(*map(strings.content_term, names))
        unlisted = terms.difference(legal, strings.content_term(String(listed), is_wide=True))
        key_sets: list[tuple[Term, set[str]]] = [(unlisted, set())]
        for pattern in shape.patterns:
            inside, outside = pattern_term(pattern, False), pattern_term(pattern, True)
            key_sets = [
                key_set
                for keys, matched in key_sets
                for key_set in (
                    (terms.intersection(keys, inside), matched | {pattern}),
                    (terms.difference(keys, outside), matched),
                )
                if not terms.is_empty(key_set[0])
            ]
            if len(key_sets) > MAX_ALTERNATIVES:
                raise unenforceable("patternProperties", "with so many patterns that overlap")
        for keys, matched in key_sets:
            if not terms.is_empty(keys):
                for key in self._notation.other_keys(self._rules, keys):
                    yield self._member(key, shape.unlisted_value(matched))


def _repeated(item: str, least: int, most: float) -> str:
    """The item at least once, with commas."""
    if most == 1:
        return item
    return f"{item} (COMMA {item}){terms.quantifier(max(0, least - 1), most - 1)}"


def _scalar_term(shape: Constant | Number) -> Term:
    if isinstance(shape, Constant):
        return terms.literal(shape.text)
    term = numbers.number_term(shape)
    return terms.NO_TEXT if shape.is_not_integer and terms.is_empty(term) else term
