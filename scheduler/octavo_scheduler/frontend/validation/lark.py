"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from octavo_scheduler.errors import invalid
from octavo_scheduler.grammar.messages import TOOL

Json = dict[str, Any]

MAX_LENGTH = 1 << 20  # of all the rules and the parts

# llguidance's lexer never backs up. So a call's JSON is cut where an answer's JSON would be, or
# no answer could begin as a call does.
_JSON_LEXEMES = r'"[^"]*"|[:,] |[{}]'


class Member(NamedTuple):
    """One argument of a call: an expression for its name and its value."""

    expression: str
    is_required: bool


class Lark:
    """Collects rules, and the other grammars that they refer to. Methods return expressions."""

    ANY_TEXT = "/(?s:.*)/"
    MOST_IN_ANY_ORDER = 64  # a rule's parameter has a bit for each member

    def __init__(self, marker_ids: Mapping[str, int], markers: Sequence[str]) -> None:
        """`marker_ids` has those of the `markers` that are tokens."""
        self._marker_ids = marker_ids
        self._lexeme = re.compile(f"({'|'.join([*map(re.escape, markers), _JSON_LEXEMES])})")
        self._names: dict[str, str] = {}  # by the text of the rule or the part, so none repeats
        self._rules: list[str] = []
        self._parts: list[Json] = []
        self._length = 0

    def grammars(self, start: str) -> list[Json]:
        """All the parts, as llguidance takes them."""
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._parts]

    def rule(self, body: str, options: str = "") -> str:
        if (definition := f"{options}: {body}") not in self._names:
            self._rules.append(self._new_name("rule", definition) + definition)
        return self._names[definition]

    def terminal(self, body: str) -> str:
        """One lexeme, which the parser takes whole."""
        if (definition := f" : {body}") not in self._names:
            self._rules.append(self._new_name("TERMINAL", definition) + definition)
        return self._names[definition]

    def part(self, part: Json, tool: str = "") -> str:
        """Another grammar, such as a JSON Schema's. A fault in the part will name the `tool`."""
        if (text := json.dumps(part)) not in self._names:
            name = self._new_name("part", text)
            self._parts.append(part | {"name": name} | ({TOOL: tool} if tool else {}))
        return f"@{self._names[text]}"

    def exactly(self, text: str, name: str = "") -> str:
        """That text, with `name` filled in, and each marker as its token if it has one."""
        ids = self._marker_ids
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else literal(piece.replace("%s", name))
            for piece in filter(None, self._lexeme.split(text))
        )

    def text_up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """Any `text`, up to and with the first `marker`."""
        if marker in self._marker_ids:
            return f"{text} {self.exactly(marker)}"
        return self.rule(f"{text} {literal(marker)}", "[lazy]")

    def in_order(self, members: Sequence[Member]) -> str:
        return " ".join(f"({each})" + "?" * (not is_required) for each, is_required in members)

    def in_any_order(self, members: Sequence[Member], separator: str = "", other: str = "") -> str:
        """At least one member, and each at most once. `other` may come any number of times."""
        if (key := repr((members, separator, other))) not in self._names:
            name = self._new_name("members", key)
            # The parameter's bits say which members have come. The required ones are the lowest.
            ordered = sorted(members, key=lambda member: not member.is_required)
            num_required = sum(member.is_required for member in members)
            firsts = [
                f"{expression} after_{name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, (expression, _) in enumerate(ordered)
            ]
            firsts += [f"{other} after_{name}::_"] * bool(other)
            end = '""' + f" %if is_ones([0:{num_required}])" * bool(num_required)
            more = f"{separator} {name}::_" + f" %if not(is_ones([0:{len(members)}]))" * (not other)
            self._rules.append(f"{name}::_ : " + "\n  | ".join(firsts))
            self._rules.append(f"after_{name}::_ : {end}\n  | {more}")
        return f"{self._names[key]}::0x0"

    def _new_name(self, kind: str, text: str) -> str:
        self._length += len(text)
        if self._length > MAX_LENGTH:
            raise invalid(
                "chat.tools", f"make a grammar of over {MAX_LENGTH} characters, the limit"
            )
        self._names[text] = f"{kind}_{len(self._names)}"
        return self._names[text]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
