"""Builds the one grammar that enforces a request's constraint and its tool calls."""

import json
import re

from llguidance import regex_to_lark

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.calls.lark import MAX_LENGTH, Lark
from octavo_scheduler.frontend.chat.conversation import Conversation
from octavo_scheduler.frontend.chat.formats import MARKERS, Syntax
from octavo_scheduler.frontend.validation import checks
from octavo_scheduler.grammar.messages import LARK_OR_GBNF, PREFILL, SCHEMA
from octavo_scheduler.grammar.schemas.terms import literal
from octavo_scheduler.json_values import Json
from octavo_scheduler.params import Grammar

MAX_GRAMMAR_LENGTH = 256 << 10


def grammar_of(
    message: pb.GenerateRequest,
    chat: Conversation | None,
    syntax: Syntax | None,
    end_id: int | None,
) -> Grammar | None:
    """None if nothing is to be enforced. Only the grammar's process can tell if it compiles."""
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
    whole: Json = {"grammars": [answer]}
    if chat and answer and SCHEMA in answer and (begun := _begun_json(chat)):
        whole[PREFILL] = begun
    elif chat and syntax:
        whole = _around(answer, chat, syntax)
    text = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    checks.at_most(field, text, MAX_LENGTH, "characters as a grammar")
    return Grammar(text, field, end_id)


def _begun_json(chat: Conversation) -> str:
    """The start of an object or a list, if the answer continues one, perhaps in a code fence."""
    is_continued = chat.continue_final_message and not chat.must_call
    text = re.sub(r"\A\s*(```\w*\s+)?", "", chat.messages[-1]["content"] if is_continued else "")
    return text if re.match(r"\{|\[(?![A-Z]+\])", text) else ""  # excludes markers such as [THINK]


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
    style = {"is_one_line": constraint.disable_any_whitespace}
    match kind:
        case "json_schema":
            return {
                SCHEMA: {"schema": checks.json_value(field, constraint.json_schema, dict), **style}
            }
        case "json_object" if constraint.json_object:
            return {SCHEMA: {"schema": {"type": "object"}, **style}}
        case "regex":
            if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
                raise invalid(field, "ends in a lone backslash")  # llguidance would drop it
            pattern = regex_to_lark(constraint.regex, "d")
            return {"lark_grammar": f"start: /{pattern}/" if pattern else 'start: ""'}
        case "choice":
            if not constraint.choice.values:
                raise invalid(field, "is empty")
            checks.at_most(field, constraint.choice.values, MAX_GRAMMAR_LENGTH // 4, "values")
            alternatives = " | ".join(map(literal, constraint.choice.values))
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {alternatives}"}
        case "grammar":
            return {LARK_OR_GBNF: constraint.grammar}
    raise invalid("constraint", "set one of json_schema, json_object, regex, choice and grammar")


def _around(answer: Json | None, chat: Conversation, syntax: Syntax) -> Json:
    """Puts reasoning before an answer's grammar, and tool calls beside it."""
    lark = Lark(syntax.marker_ids, MARKERS)
    calls, texts = [], []
    if form := syntax.calls:
        after_text = not (answer or chat.must_call)
        calls.append(form.grammar(lark, chat.callable_tools, chat.may_call_several, after_text))
        texts += [form.free_text] * after_text
    if answer and not chat.must_call:
        texts.append(lark.part(answer))
    reasoning = syntax.reasoning
    if reasoning and syntax.starts_in_text:  # a call is then a further message
        end = (
            lark.text_up_to(reasoning.end) if texts and not answer else lark.exactly(reasoning.end)
        )
        calls = [f"{end} {lark.exactly(reasoning.gap)} {each}" for each in calls]
        reasoning = None
    text_start = lark.exactly(reasoning.text_start) if reasoning else ""
    start = rest = lark.rule(" | ".join([*calls, *(f"{text_start} {each}" for each in texts)]))
    if reasoning:
        closing = f"({lark.exactly(reasoning.answer_end)})?" if reasoning.answer_end else ""
        gap = lark.exactly(reasoning.gap + reasoning.answer_start)
        start = f"{lark.text_up_to(reasoning.end)} {gap} {rest} {closing}"
        if not syntax.starts_in_reasoning:
            start = f"{lark.exactly(reasoning.start)} {start} | {rest}"
    return lark.grammars(start)
