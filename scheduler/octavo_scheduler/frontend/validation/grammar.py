"""Builds the one grammar that enforces a request's constraint and its tool calls."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError, invalid
from octavo_scheduler.frontend.chat.conversation import Conversation, Json, Tool
from octavo_scheduler.frontend.chat.formats import MARKERS, Syntax
from octavo_scheduler.frontend.validation import checks, schemas
from octavo_scheduler.grammar.messages import LARK_OR_GBNF, TOOL
from octavo_scheduler.params import Grammar

MAX_GRAMMAR_LENGTH = 256 << 10

_OF_NO_PARAMETERS = {"type", "properties", "title", "description"}  # all that such a schema has
# llguidance's lexer never backs up. So a call's JSON is cut where an answer's JSON would be, or
# no answer could begin as a call does.
_LEXEME = re.compile(f'({"|".join(map(re.escape, MARKERS))}|"[^"]*"|[:,] |[{{}}])')


def grammar_of(
    message: pb.GenerateRequest,
    chat: Conversation | None,
    syntax: Syntax | None,
    end_id: int | None,
) -> Grammar | None:
    """None if nothing is to be enforced. Only its process can tell whether it compiles."""
    answer = _answer(message.constraint) if message.HasField("constraint") else None
    if not (answer or (chat and syntax and _enforces_calls(chat, syntax))):
        return None
    is_for_calls = not answer or (chat and chat.must_call)
    field = "chat.tools" if is_for_calls else f"constraint.{message.constraint.WhichOneof('kind')}"
    if message.HasField("beam"):
        raise invalid(field, "cannot be enforced in a beam search")
    if message.sampling.allowed_token_ids:
        raise invalid(field, "cannot be enforced together with allowed_token_ids")
    if end_id is None:
        raise invalid(field, "cannot be enforced, since the model has no end token")
    parts = _Composer(chat, syntax).parts(answer) if chat and syntax else [answer]
    text = json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))
    checks.at_most(field, text, MAX_GRAMMAR_LENGTH, "characters as a grammar")
    return Grammar(text, field, end_id)


def _enforces_calls(chat: Conversation, syntax: Syntax) -> bool:
    if not chat.callable_tools:
        return False
    has_strict = any(tool.strict for tool in chat.callable_tools)
    return has_strict or chat.must_call or not chat.may_call_several or syntax.is_format_foreign


def _answer(constraint: pb.Constraint) -> Json:
    """The constraint, as one of the parts of a grammar of llguidance's."""
    kind = constraint.WhichOneof("kind")
    field = f"constraint.{kind}"
    if isinstance(text := getattr(constraint, kind or "choice"), str):
        checks.at_most(field, text, MAX_GRAMMAR_LENGTH, "characters")
    match kind:
        case "json_schema":
            return schemas.grammar_part(
                field, checks.json_value(field, constraint.json_schema, dict)
            )
        case "json_object" if constraint.json_object:
            return schemas.grammar_part(field, {"type": "object"})
        case "regex":
            if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
                raise invalid(field, "ends in a lone backslash")  # which llguidance would drop
            pattern = regex_to_lark(constraint.regex, "d")
            return {"lark_grammar": f"start: /{pattern}/" if pattern else 'start: ""'}
        case "choice":
            if not constraint.choice.values:
                raise invalid(field, "is empty")
            checks.at_most(field, constraint.choice.values, MAX_GRAMMAR_LENGTH // 4, "values")
            alternatives = " | ".join(map(_literal, constraint.choice.values))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {alternatives}"}
        case "grammar":
            return {LARK_OR_GBNF: constraint.grammar}
    raise invalid("constraint", "set one of json_schema, json_object, regex, choice and grammar")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class _Composer:
    """Puts reasoning before an answer's grammar, and tool calls beside it."""

    def __init__(self, chat: Conversation, syntax: Syntax) -> None:
        self._chat = chat
        self._syntax = syntax
        self._rules: list[str] = []
        self._parts: list[Json] = []

    def parts(self, answer: Json | None) -> list[Any]:
        alternatives = []
        if self._chat.callable_tools:
            alternatives.append(self._calls(may_follow_text=not (answer or self._chat.must_call)))
        if not self._chat.must_call:
            alternatives.append(self._part(answer) if answer else self._free_text())
        start = f"start: {self._reasoning()} ({' | '.join(alternatives)})"
        return [{"lark_grammar": "\n".join([start, *self._rules])}, *self._parts]

    def _reasoning(self) -> str:
        if not (reasoning := self._syntax.reasoning):
            return ""
        rest = f"{self._text_up_to(reasoning.end)} {self._exactly(reasoning.gap)}"
        if self._syntax.starts_in_reasoning:
            return rest
        return f"({self._exactly(reasoning.start)} {rest})?"

    def _calls(self, may_follow_text: bool) -> str:
        calls = self._syntax.calls
        assert calls
        each = [
            f"{self._exactly(calls.head, tool.name)} {self._part(self._arguments(tool))}"
            for tool in self._chat.callable_tools
        ]
        self._rules.append(f"call: ({' | '.join(each)}) {self._exactly(calls.tail)}")
        has_text = may_follow_text and calls.start
        start = self._text_up_to(calls.start) if has_text else self._exactly(calls.start)
        more = ""
        if calls.separator and self._chat.may_call_several:
            more = f"({self._exactly(calls.separator)} call)*"
        return f"{start} {self._exactly(calls.opening)} call {more} {self._exactly(calls.closing)}"

    def _arguments(self, tool: Tool) -> Json:
        """A tool that is not strict follows as much of its schema as can be enforced."""
        schema: Json = {"type": "object"} | (tool.parameters or {})
        lists_none = not tool.parameters or tool.parameters.get("properties") == {}
        if lists_none and schema.keys() <= _OF_NO_PARAMETERS:
            schema["additionalProperties"] = False
        try:
            part = schemas.grammar_part("chat.tools", schema, lenient=not tool.strict)
        except RequestError as error:
            raise invalid(error.field, f"{tool.name}: {error.message}") from None
        return part | {TOOL: tool.name}

    def _free_text(self) -> str:
        """Any text that the parser would not take for a call."""
        assert self._syntax.calls
        return "/(?s:.*)/" if self._syntax.calls.start else r"/\s*([^\s{](?s:.*))?/"

    def _text_up_to(self, marker: str) -> str:
        if marker in self._syntax.marker_ids:
            return f"/(?s:.*)/ {self._exactly(marker)}"
        name = f"text_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: /(?s:.*)/ {_literal(marker)}")
        return name

    def _exactly(self, text: str, name: str = "") -> str:
        """That text, with `name` filled in, and each marker as its token if it has one."""
        ids = self._syntax.marker_ids
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else _literal(piece.replace("%s", name))
            for piece in filter(None, _LEXEME.split(text))
        )

    def _part(self, part: Json) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append(part | {"name": name})
        return f"@{name}"
