"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.calls.tool import Tool
from octavo_scheduler.grammar.messages import BARE_TEXT, SCHEMA, TOOL, TOOLS
from octavo_scheduler.grammar.schemas.rules import Member, any_order
from octavo_scheduler.grammar.schemas.terms import literal
from octavo_scheduler.json_values import Json

MAX_LENGTH = 1 << 20  # of all the rules and the parts

# llguidance's lexer never backtracks. So a call's JSON is split into the same lexemes as an
# answer's JSON. Otherwise an answer could not start with the same characters as a call.
_JSON_LEXEMES = r'"[^"]*"|[:,] |[{}]'


class Lark:
    """Collects rules, and the other grammars that they refer to. Methods return expressions."""

    ANY_TEXT = "/(?s:.*)/"

    def __init__(self, marker_ids: Mapping[str, int], markers: Sequence[str]) -> None:
        """`marker_ids` maps each marker that is a single token to its id."""
        self.marker_ids = marker_ids
        self._lexeme = re.compile(f"({'|'.join([*map(re.escape, markers), _JSON_LEXEMES])})")
        self._names: dict[str, str] = {}  # by a rule's or a part's text, so that none repeats
        self._rules: list[str] = []
        self._parts: list[Json] = []
        self._tools: Json = {}
        self._length = 0

    def grammars(self, start: str) -> Json:
        """The whole grammar, in the form that the grammar's process takes."""
        first = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return {"grammars": [first, *self._parts], TOOLS: self._tools}

    def rule(self, body: str, options: str = "") -> str:
        if (definition := f"{options}: {body}") not in self._names:
            self._rules.append(self._new_name("rule", definition) + definition)
        return self._names[definition]

    def terminal(self, body: str) -> str:
        """One lexeme, which the parser takes whole."""
        if (definition := f" : {body}") not in self._names:
            self._rules.append(self._new_name("TERMINAL", definition) + definition)
        return self._names[definition]

    def part(self, part: Json) -> str:
        """Another grammar, such as a JSON Schema's."""
        if (text := json.dumps(part)) not in self._names:
            self._parts.append(part | {"name": self._new_name("part", text)})
        return f"@{self._names[text]}"

    def json_of(self, tool: Tool, reference: str = "#") -> str:
        """JSON that fits the tool's subschema at `reference`. An empty reference allows any JSON.

        A tool that is not strict follows as much of the schema as can be enforced.
        """
        if not reference:
            return self.part({SCHEMA: {"schema": {}}})
        return self._part_of(tool, {SCHEMA: {"reference": reference}})

    def arguments_of(self, tool: Tool, notation: str, **fields: object) -> str:
        """The tool's arguments, in one of `notations.FOR_CALLS`, which has those `fields`."""
        return self._part_of(tool, {SCHEMA: {"notation": (notation, fields)}})

    def bare_text_of(self, tool: Tool, reference: str, frame: str) -> str:
        """The grammar `frame`, in which STRING is the bare text of any string of the subschema."""
        return self._part_of(tool, {BARE_TEXT: {"reference": reference, "frame": frame}})

    def exactly(self, text: str, name: str = "") -> str:
        """That text, with `name` filled in, and each marker as its token if it has one."""
        ids = self.marker_ids
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else literal(piece.replace("%s", name))
            for piece in filter(None, self._lexeme.split(text))
        )

    def text_up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """Any `text`, up to and including the first `marker`."""
        if marker in self.marker_ids:
            return f"{text} {self.exactly(marker)}"
        return self.rule(f"{text} {literal(marker)}", "[lazy]")

    def in_order(self, members: Sequence[Member]) -> str:
        return " ".join(f"({each})" + "?" * (not is_required) for each, is_required in members)

    def in_any_order(self, members: Sequence[Member], other: str) -> str:
        """At least one member, and each at most once. `other` may come any number of times."""
        if (key := repr((members, other))) not in self._names:
            name = self._new_name("members", key)
            for rule, ways in any_order(name, f"after_{name}", members, other=other).items():
                self._rules.append(f"{rule}::_ : {' | '.join(ways)}")
        return f"{self._names[key]}::0x0"

    def _part_of(self, tool: Tool, part: Json) -> str:
        if tool.name not in self._tools:
            self._tools[tool.name] = {"schema": tool.schema, "is_lenient": not tool.strict}
        return self.part(part | {TOOL: tool.name})

    def _new_name(self, kind: str, text: str) -> str:
        self._length += len(text)
        if self._length > MAX_LENGTH:
            raise invalid(
                "chat.tools", f"make a grammar of over {MAX_LENGTH} characters, the limit"
            )
        self._names[text] = f"{kind}_{len(self._names)}"
        return self._names[text]
