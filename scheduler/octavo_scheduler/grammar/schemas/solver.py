"""Reduces a node to a list of shapes, with no `allOf`, `oneOf`, `not` or `if` left among them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from octavo_scheduler.grammar.schemas import strings
from octavo_scheduler.grammar.schemas.difference import subtract
from octavo_scheduler.grammar.schemas.errors import SchemaError, unenforceable
from octavo_scheduler.grammar.schemas.intersection import intersect, value_of
from octavo_scheduler.grammar.schemas.shapes import (
    EVERY_SHAPE,
    NOTHING,
    AllOf,
    AnyOf,
    Array,
    Constant,
    If,
    Keywords,
    Node,
    Not,
    Number,
    Object,
    OneOf,
    Shape,
    Shapes,
    String,
    Unlisted,
    all_of,
)

MAX_ALTERNATIVES = 256  # that combining subschemas may add, for one value
_MAX_DEPTH = 4  # how deep to examine members, in order to rule out an alternative


class _OtherBranches(NamedTuple):
    """All the branches of a `oneOf` except one."""

    node: OneOf
    position: int


@dataclass(frozen=True, eq=False)
class _Case:
    """A shape, with the conditions and exclusions that are still to be applied to it.

    `shape` alone is a superset of the fitting values, so subtracting it is safe.
    """

    shape: Shape
    conditions: tuple[If, ...] = ()
    exclusions: tuple[Node | _OtherBranches, ...] = ()


_EVERY_CASE = [_Case(shape) for shape in EVERY_SHAPE]


class Solver:
    """Gives each node's shapes. If lenient, it drops a keyword where it would otherwise raise."""

    def __init__(self, is_lenient: bool) -> None:
        self._is_lenient = is_lenient
        self._cases: dict[Node, list[_Case] | None] = {}  # None while they are being found
        self._solved: dict[_Case, list[Shape]] = {}
        self._depth = 0
        self.hint = ""  # for an error: why values may have been lost
        self._indexes: dict[tuple[OneOf, str | None], dict[Hashable, list[int]]] = {}

    def shapes(self, node: Node) -> list[Shape]:
        """Shapes whose values all fit the node. Some fitting values may be missing."""
        return [shape for case in self._cases_of(node) for shape in self._solve(case)]

    # Conjunctions and disjunctions.

    def _cases_of(self, node: Node) -> list[_Case]:
        if node not in self._cases:
            self._cases[node] = None
            try:
                self._cases[node] = self._expand(node)
            except SchemaError:
                del self._cases[node]
                raise
        if (cases := self._cases[node]) is None:
            raise unenforceable("$ref", "where a schema is defined as itself")
        return cases

    def _expand(self, node: Node) -> list[_Case]:
        match node:
            case Shapes(shapes):
                return list(map(_Case, shapes))
            case AnyOf(branches):
                return [case for branch in branches for case in self._cases_of(branch)]
            case OneOf(branches):
                return [
                    replace(case, exclusions=(*case.exclusions, _OtherBranches(node, position)))
                    for position, branch in enumerate(branches)
                    for case in self._cases_of(branch)
                ]
            case Not(excluded):
                return [_Case(shape, exclusions=(excluded,)) for shape in EVERY_SHAPE]
            case If():
                return [_Case(shape, conditions=(node,)) for shape in EVERY_SHAPE]
            case AllOf(parts):
                cases = _EVERY_CASE
                for part in parts:
                    cases = _product(cases, self._cases_of(part), "allOf")
                return cases
            case Keywords(nodes):
                cases = _EVERY_CASE
                for keyword, part in nodes.items():
                    try:
                        product = _product(cases, self._cases_of(part), keyword)
                        cases = product if product or not self._is_lenient else cases
                    except SchemaError:
                        if not self._is_lenient:
                            raise
                return cases

    # Conditions and exclusions.

    def _solve(self, case: _Case) -> list[Shape]:
        if case not in self._solved:
            try:
                self._solved[case] = self._settle(case)
            except SchemaError:
                if not self._is_lenient:
                    raise
                self._solved[case] = [_without_patterns(_closed(case.shape))]
        return self._solved[case]

    def _settle(self, first: _Case) -> list[Shape]:
        """Conditions go first, since they may list properties, and an object is then closed."""
        settled: list[Shape] = []
        pending = [first]
        keyword = first.conditions[0].keyword if first.conditions else "oneOf or not"
        while pending:
            case = pending.pop()
            if case.conditions:
                pending += (c for c in self._apply_condition(case) if self._may_exist(c.shape))
            elif case.exclusions:
                pending += self._apply_exclusion(replace(case, shape=_closed(case.shape)))
            elif not isinstance(case.shape, String):
                settled.append(_closed(case.shape))
            elif shape := strings.narrowed(case.shape):
                settled.append(shape)
            if len(settled) + len(pending) > MAX_ALTERNATIVES:
                raise _too_many(keyword)
        return settled

    def _apply_condition(self, case: _Case) -> list[_Case]:
        condition = case.conditions[0]
        rest = replace(case, conditions=case.conditions[1:])
        if isinstance(condition.test, Keywords) and condition.test.is_partial:
            return [rest]
        tests = [_only_a_test(each) for each in self._cases_of(condition.test)]
        passing = [each for each in _product([rest], tests, "if") if self._may_exist(each.shape)]
        if not passing:
            return _product([rest], self._cases_of(condition.otherwise), "else")
        failing = self._without(rest, condition.test)
        return [
            *_product(failing, self._cases_of(condition.otherwise), "else"),
            *_product(passing, self._cases_of(condition.then), "then"),
        ]

    def _apply_exclusion(self, case: _Case) -> list[_Case]:
        first, rest = case.exclusions[0], case.exclusions[1:]
        if isinstance(first, _OtherBranches):
            return [replace(case, exclusions=(*self._rivals(case.shape, first), *rest))]
        case = replace(case, exclusions=rest)
        is_partial = isinstance(first, Keywords) and first.is_partial
        return [case] if is_partial else self._without(case, first)

    def _without(self, case: _Case, node: Node) -> list[_Case]:
        pieces = [case]
        for other in self._cases_of(node):
            pieces = [smaller for piece in pieces for smaller in self._without_case(piece, other)]
            if len(pieces) > MAX_ALTERNATIVES:
                raise _too_many("oneOf or not")
        return pieces

    def _without_case(self, case: _Case, other: _Case) -> Iterator[_Case]:
        shared = intersect(case.shape, other.shape)
        if not (shared and self._may_exist(shared)):
            yield case
            return
        self.hint = (
            ", since not, oneOf and if leave only those values that a grammar can tell apart"
        )
        for shape in subtract(case.shape, other.shape, self._differs):
            yield replace(case, shape=shape)
        for exclusion in other.exclusions:  # what the other case excludes is not excluded here
            if not isinstance(exclusion, _OtherBranches):
                tests = [_only_a_test(each) for each in self._cases_of(exclusion)]
                yield from _product([case], tests, "not")

    def _may_exist(self, shape: Shape, depth: int = _MAX_DEPTH) -> bool:
        """False only if a member that the shape needs can have no value."""
        needed: Iterable[Node] = ()
        if isinstance(shape, Object):
            needed = (value_of(shape, key) for key in shape.required)
        elif isinstance(shape, Array):
            needed = (*shape.prefix, shape.items)[: shape.min_items]
        return not depth or all(
            any(self._may_exist(case.shape, depth - 1) for case in self._cases_of(node))
            for node in needed
        )

    def _differs(self, node: Node, other: Node) -> bool:
        if all_of(node, other) == node:
            return False
        if self._depth == _MAX_DEPTH:
            return True
        self._depth += 1
        try:
            return bool(self.shapes(all_of(node, Not(other))))
        finally:
            self._depth -= 1

    # A `oneOf` of many constants, or of tagged objects, would cost the square of its size.

    def _rivals(self, shape: Shape, others: _OtherBranches) -> list[Node]:
        """The other branches, except those that a constant or a tag separates from the shape."""
        branches = others.node.branches
        positions: Iterable[int] = range(len(branches))
        for key in shape.required if isinstance(shape, Object) else [None]:
            if (values := self._values(shape, key)) is not None:
                index = self._index(others.node, key)
                positions = sorted({i for value in [*values, ...] for i in index.get(value, [])})
                break
        return [branches[position] for position in positions if position != others.position]

    def _index(self, node: OneOf, key: str | None) -> dict[Hashable, list[int]]:
        """Maps each value to the branches that list it. `...` maps to those with no list."""
        if (node, key) not in self._indexes:
            index = self._indexes[node, key] = defaultdict(list)
            for position, branch in enumerate(node.branches):
                for case in self._cases_of(branch):
                    values = self._values(case.shape, key)
                    for value in [...] if values is None else values:
                        index[value].append(position)
        return self._indexes[node, key]

    def _values(self, shape: Shape, key: str | None) -> list[Hashable] | None:
        """All the values of the shape, or of its member, if there is a list of them."""
        if key is None:
            return listed_values([shape])
        if not isinstance(shape, Object):
            return []
        return listed_values(case.shape for case in self._cases_of(value_of(shape, key)))


def listed_values(shapes: Iterable[Shape]) -> list[Hashable] | None:
    """The strings, the numbers and the `Constant`s, if the shapes have no other values."""
    values: list[Hashable] = []
    for shape in shapes:
        match shape:
            case Constant():
                values.append(shape)
            case Number(only_value=value) if value is not None:
                values.append(value)
            case String(values=tuple(texts)):
                values += texts
            case _:
                return None
    return list(dict.fromkeys(values))


def _closed(shape: Shape) -> Shape:
    """Narrows an object's shape to what the schema's author probably means.

    A union's tag is required even if it has a default, since a reader needs the tag to choose a
    branch. An object that lists its properties gets no others, since a model would invent some.
    """
    if not (isinstance(shape, Object) and (shape.tags or shape.lists_properties)):
        return shape
    required = shape.required | {tag: None for tag in shape.tags if tag in shape.properties}
    unlisted = shape.unlisted
    if shape.lists_properties and not shape.invites_others:
        unlisted = (Unlisted((), NOTHING),)
    properties = shape.properties | {key: value_of(shape, key) for key in required}
    return replace(
        shape,
        properties=properties,
        required=required,
        unlisted=unlisted,
        tags=(),
        lists_properties=False,
    )


def _without_patterns(shape: Shape) -> Shape:
    return replace(shape, patterns=(), excluded=()) if isinstance(shape, String) else shape


def _only_a_test(case: _Case) -> _Case:
    """Marks a condition's `properties` as a test, so that they do not close the object."""
    if isinstance(case.shape, Object):
        return replace(case, shape=replace(case.shape, lists_properties=False))
    return case


def _product(left: list[_Case], right: list[_Case], keyword: str) -> list[_Case]:
    if left is _EVERY_CASE:
        return right
    cases = []
    for a in left:
        for b in right:
            if shape := intersect(a.shape, b.shape):
                conditions = a.conditions + b.conditions
                cases.append(_Case(shape, conditions, a.exclusions + b.exclusions))
        if len(cases) > len(left) + len(right) + MAX_ALTERNATIVES:
            raise _too_many(keyword)
    return cases


def _too_many(keyword: str) -> SchemaError:
    return unenforceable(keyword, f"where it makes over {MAX_ALTERNATIVES} alternatives")
