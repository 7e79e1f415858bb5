"""Reasoning and tool calls, in every format, however the answer is cut into tokens and messages."""

import asyncio
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.output.parser import OutputParser
from octavo_scheduler.frontend.output.text import parser_of
from octavo_scheduler.outputs import FinishReason
from tests.support import real_templates
from tests.support.chat_models import FAMILIES, grpc_chat
from tests.support.checkpoints import EOS
from tests.support.frontend import FedAnswer
from tests.support.servers import joined

OSLO = '{"city": "Oslo"}'
TRICKY = '{"city": "a </tool_call> [TOOL_CALLS] \\"}] \\\\", "é": [{"x": "你🙂"}, 1.5, null]}'
WEATHER, NOW = ("get_weather", OSLO), ("now", "{}")


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name, arguments, key="parameters"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def listed(*calls):
    return f"[{', '.join(bare(*call, 'arguments') for call in calls)}]"


def xml(name, **arguments):
    inner = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


# What the model says; then its text and its calls. None for the text means all that it says.
HERMES = [
    (tagged(*WEATHER), "", [WEATHER]),
    (f"{tagged(*WEATHER)}\n{tagged(*NOW)}\n", "", [WEATHER, NOW]),
    (f"Let me see.\n\n{tagged(*NOW)}\nDone <b>", "Let me see.\nDone <b>", [NOW]),
    (tagged("get_weather", TRICKY), "", [("get_weather", TRICKY)]),
    ('<tool_call>{"name":"now"}</tool_call>', "", [NOW]),
    (tagged("now", "null"), "", [NOW]),
    (tagged("get_weather", json.dumps(OSLO)), "", [WEATHER]),
    (f'<tool_call>{{"arguments": {OSLO}, "name": "get_weather"}}</tool_call>', "", [WEATHER]),
    (tagged(*WEATHER).replace("}}", "}") + tagged(*NOW), "", [WEATHER, NOW]),
    (tagged(*WEATHER).removesuffix("</tool_call>"), "", [WEATHER]),
    (tagged(*WEATHER).replace("}}", "}}}"), "", [WEATHER]),
    (f"<tool_call>{bare(*WEATHER)}\n{bare(*NOW)}</tool_call>", "", [WEATHER, NOW]),
    ('<tool_call>{"name": "get_weather", "city": "Oslo"}</tool_call>', None, []),
    (tagged("made_up", "{}"), "", [("made_up", "{}")]),
    ("Use <tool_call> tags, then </tool_call>. ", None, []),
    ('<tool_call>{"name": 5}</tool_call>', None, []),
    (" a <tool_ b \n", None, []),
]
IN_XML = xml("get_weather", city="Oslo")
UNMARKED = IN_XML.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
QUOTED = f"Like so:\n- ````xml\n{UNMARKED}\n  ````"
TWO_DAYS = ("get_weather", '{"city": "Oslo", "days": 2}')
XML = [
    (IN_XML, "", [WEATHER]),
    (f"Let me see.\n\n{IN_XML}\n{xml('now')}\nDone", "Let me see.\nDone", [WEATHER, NOW]),
    (xml("get_weather", city="Oslo", days=2), "", [TWO_DAYS]),
    (xml("get_weather", city="Oslo", days=2).replace("\n", ""), "", [TWO_DAYS]),
    (xml("get_weather", city="Oslo", days=2).replace("</parameter>\n", ""), "", [TWO_DAYS]),
    ("Hm. " + IN_XML.removeprefix("<tool_call>\n"), "Hm.", [WEATHER]),
    (IN_XML.removesuffix("\n</function>\n</tool_call>"), "", [WEATHER]),
    (IN_XML.replace("</function>\n", ""), "", [WEATHER]),
    (xml("made_up", a="[1]", b="c d", e=2), "", [("made_up", '{"a": [1], "b": "c d", "e": 2}')]),
    ("Use <function=now> to call it.", None, []),
    (QUOTED, None, []),
    (f"{QUOTED}\n{UNMARKED}", QUOTED, [WEATHER]),
    (f"~~~\n{UNMARKED}\n{UNMARKED}\n~~~", None, []),
    ("Write `<function=now></function>` for it.", None, []),
    (f"1. ```sh\n   ls\n   ```\n{UNMARKED}\nDone", "1. ```sh\n   ls\n   ```\nDone", [WEATHER]),
    (f"{UNMARKED}\n{UNMARKED}\n</tool_call>", "", [WEATHER, WEATHER]),
    (f"```\n{IN_XML}", "```", [WEATHER]),
    ("Write <function=other> or <tool_call> tags, <function=now", None, []),
]
Q = '<|"|>'
IN_GEMMA = f"<|tool_call>call:get_weather{{city:{Q}Oslo{Q}}}<tool_call|>"
NESTED = ("now", r'{"a b": [{"c": "\\n\"}, 1"}, -1.5e3, null, true], "d": {}}')
GEMMA = [
    (f"So.{IN_GEMMA}<|tool_call>call:now{{}}<tool_call|>", "So.", [WEATHER, NOW]),
    (f"<|channel>thought\nHm\n<channel|>{IN_GEMMA}", "", [WEATHER]),
    (rf'<|tool_call>call:now{{a b:[{{c:{Q}\n"}}, 1{Q}}},-1.5e3,None,true],d:{{}}}}', "", [NESTED]),
    (IN_GEMMA.replace(Q, '"').replace("city:", f" {Q}city{Q}: "), "", [WEATHER]),
    (IN_GEMMA.replace(Q, "").replace("}", ""), "", [WEATHER]),
    (
        f"<|tool_call>call:now{{xml:lang:{Q}en{Q},10:30:5,f(x):[1],url:http://a}}",
        "",
        [("now", '{"xml:lang": "en", "10:30": 5, "f(x)": [1], "url": "http://a"}')],
    ),
    ("Write <|tool_call> and {then} <tool_call|>.", None, []),
]
FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
TO_WEATHER = f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{OSLO}"
CASES = {
    "gemma": GEMMA,
    "gemma_as_text": GEMMA,
    "harmony": [
        (f"<|channel|>analysis<|message|>Hm{NEXT}{FINAL} So.\n", " So.\n", []),
        (f"<|channel|>analysis<|message|>Hm{NEXT}{TO_WEATHER}", "", [WEATHER]),
        (f"<|channel|>commentary<|message|>First:{NEXT}{TO_WEATHER}<|call|>", "First:", [WEATHER]),
        (f" to=functions.get_weather<|channel|>commentary json<|message|>{OSLO}", "", [WEATHER]),
        ("<|channel|>analysis to=now code<|message|>", "", [NOW]),
        (f"<|channel|>analysis to=python<|message|>1 + 1{NEXT}{FINAL}2", "2", []),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", "{}", []),
        (f"{FINAL}One{NEXT}{FINAL}Two<|end|>", "One\nTwo", []),
        ("to=do: no header", None, []),
    ],
    "olmo": [
        ('<function_calls>get_weather(city="Oslo")\nnow()</function_calls>', "", [WEATHER, NOW]),
        ("Hm. <function_calls>\nget_weather(city = 'Oslo',)\n", "Hm.", [WEATHER]),
        (
            r"""<function_calls>now(a b=({'c': '\\n"}, 1'}, -1.5e3, None, True,), d={})""",
            "",
            [NESTED],
        ),
        (
            r"""<function_calls>now(a='\'\x41\d\U0001F642', b="""
            + '""")\n"\'""")</function_calls>',
            "",
            [("now", r"""{"a": "'A\\d\ud83d\ude42", "b": ")\n\"'"}""")],
        ),
        (
            r"""<function_calls>now(a=.5, b=[5., +1, 1_000], c=r"\d=1,\"", d={1: 2})""",
            "",
            [("now", r"""{"a": 0.5, "b": [5.0, 1, 1000], "c": "\\d=1,\\\"", "d": {"1": 2}}""")],
        ),
        ("Use <function_calls> tags, then </function_calls>.", None, []),
    ],
    "xml": XML,
    "xml_as_text": XML,
    "granite": [
        (f"<|tool_call|>{listed(WEATHER, NOW)}", "", [WEATHER, NOW]),
        (f"<think>Hm</think><response><|tool_call|>{listed(NOW)}</response>", "", [NOW]),
        (
            "<think>Hm</think>\n<response>Close </response> so.</response>\n",
            "Close </response> so.",
            [],
        ),
        ("<response>a</response>", None, []),
    ],
    "phi": [(f"<|tool_call|>{listed(WEATHER, NOW)}<|/tool_call|>", "", [WEATHER, NOW])],
    "qwen": HERMES,
    "special": HERMES,
    "hermes": HERMES,
    "plain": [
        (f"<tool_call>{listed(WEATHER, NOW)}</tool_call>", "", [WEATHER, NOW]),
        (f"So: <tool_call>{listed(('now', TRICKY))}</tool_call> ok", "So: ok", [("now", TRICKY)]),
        (f"<tool_call>{listed(NOW, WEATHER)[:-2]}]}}</tool_call>", "", [NOW, WEATHER]),
        ("<tool_call>[]</tool_call>", None, []),
        *HERMES[:2],
    ],
    "llama": [
        (bare(*WEATHER), "", [WEATHER]),
        (f" {bare('get_weather', TRICKY)}; {bare(*NOW)}\n", "", [("get_weather", TRICKY), NOW]),
        ('{"type": "function", ' + bare(*NOW)[1:] + " Wait.", " Wait.", [NOW]),
        (f"Let me check.<|python_tag|>{bare(*WEATHER)}", "Let me check.", [WEATHER]),
        (f"<|python_tag|>{bare(*WEATHER)}; {bare(*NOW)}", "", [WEATHER, NOW]),
        (bare("Ada", "{}"), None, []),
        ('{"name": "now"}', None, []),
        (f'{{"example": {bare(*NOW)}}}', None, []),
        (f"Write {bare(*NOW)}", None, []),
    ],
    "mistral": [
        (f"[TOOL_CALLS] {listed(WEATHER, NOW)}", "", [WEATHER, NOW]),
        (f"Hm.[TOOL_CALLS]{listed(('now', TRICKY))} Ok", "Hm. Ok", [("now", TRICKY)]),
        ('[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a23456789"}]', "", [NOW]),
        ("[1, 2]", None, []),
    ],
    "mistral_small": [
        (f"[TOOL_CALLS]get_weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}", "", [WEATHER, NOW]),
        (f"Hm.[TOOL_CALLS]now[CALL_ID]a23456789[ARGS]{TRICKY} Ok", "Hm. Ok", [("now", TRICKY)]),
    ],
}


def tokens_of(frontend, said, rng=None):
    """With `rng`, ordinary text is cut into single bytes here and there."""
    tokenizer = frontend.model.tokenizer
    vocabulary = tokenizer.vocabulary
    by_bytes = {vocabulary.bytes_of(token): token for token in range(3, 259)}
    tokens = []
    for token in tokenizer.encode(said, add_special_tokens=False):
        is_cut = rng and token not in vocabulary.added_ids.values() and rng.random() < 0.5
        tokens += [by_bytes[bytes([b])] for b in vocabulary.bytes_of(token)] if is_cut else [token]
    return tokens


def answer_to(frontend, request, tokens, finish=FinishReason.STOP, rng=None):
    """The joined choice and the usage. With `rng`, the reader takes messages as tokens come."""

    async def read():
        answer = FedAnswer(request, frontend.model)
        stream, messages = answer.messages(eager=True), []
        said = [*tokens, EOS] if finish is FinishReason.STOP else tokens
        for count, token in enumerate(said, 1):
            answer.feed([token], finish if count == len(said) else None)
            if rng and rng.random() < 0.5 and not answer.is_complete:
                messages.append(await anext(stream))
        messages += [message async for message in stream]
        return joined(messages), messages[-1].usage

    return asyncio.run(read())


def parts(choice):
    return choice.text, [(call.name, call.arguments) for call in choice.tool_calls]


@pytest.mark.parametrize(
    ("family", "said", "text", "calls"), [(f, *case) for f in CASES for case in CASES[f]]
)
def test_the_deltas_join_to_the_whole_answer(frontend, family, said, text, calls):
    served = frontend(family)
    request = served.validate(chat=grpc_chat())
    whole, _ = answer_to(served, request, tokens_of(served, said))
    assert parts(whole) == (said if text is None else text, calls)
    reason = pb.FINISH_REASON_TOOL_CALLS if calls else pb.FINISH_REASON_STOP
    assert whole.finish_reason == reason
    assert len({call.id for call in whole.tool_calls}) == len(calls)
    for rng in map(random.Random, range(3)):
        streamed, _ = answer_to(served, request, tokens_of(served, said, rng), rng=rng)
        assert (streamed.text, streamed.tool_calls) == (whole.text, whole.tool_calls)


FRAGMENTS = [*'{}[],:;" \n\\x', "<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_"]
FRAGMENTS += ["[TOOL_CALLS]", "[ARGS]", "now", '"now"', '"name"', '"arguments"', '{"name": "now", ']
FRAGMENTS += ['"arguments": {', '"parameters": {', tagged(*NOW), bare(*NOW)]
FRAGMENTS += ["<function=now>", "<parameter=a>", "</parameter>", "</function>", "</response>"]
FRAGMENTS += ["<|python_tag|>", "<|tool_call|>", "</think><response>", IN_XML]

FRAGMENTS += [*"()='", Q, "<|tool_call>call:now{", "<tool_call|>", "<function_calls>now(", "to=now"]
FRAGMENTS += ["<|channel|>analysis", "<|message|>", NEXT, FINAL, "<|channel>thought", "<channel|>"]


@pytest.mark.parametrize(
    "family",
    ["gemma", "harmony", "olmo", "hermes", "llama", "mistral_small", "xml_as_text", "granite"],
)
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=14), is_cut_off=st.booleans())
def test_any_text_parses_the_same_wherever_it_is_split(frontend, family, fragments, is_cut_off):
    syntax, text = frontend(family).validate(chat=grpc_chat()).text.syntax, "".join(fragments)

    def parse(*pieces):
        parser = parser_of(syntax, {})
        found = [each for piece in pieces[:-1] for each in parser.add(piece)]
        found += parser.add(pieces[-1], last=True, is_cut_off=is_cut_off)
        return [(kind, char) for kind, piece in found for char in piece]

    whole = parse(text)
    assert parse(*text, "") == whole
    assert all(parse(text[:i], text[i:]) == whole for i in range(len(text)))


def test_arguments_are_streamed_as_they_come(frontend):
    parser = OutputParser(frontend("hermes").validate(chat=grpc_chat()).text.syntax, {})
    pieces = parser.add('<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os')
    assert [text for _, text in pieces] == ["get_weather", '{"city": "Os']


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_cut_off_anywhere_ends_with_length_and_leaks_no_markup(frontend, family):
    served = frontend(family)
    request = served.validate(chat=grpc_chat(tool_choice={"mode": "MODE_REQUIRED"}))
    tokens = tokens_of(served, request.text.syntax.calls.write([("get_weather", json.loads(OSLO))]))
    for count in range(1, len(tokens) + 1):
        choice, _ = answer_to(served, request, tokens[:count], FinishReason.LENGTH)
        assert (choice.finish_reason, choice.text) == (pb.FINISH_REASON_LENGTH, "")
        assert all(OSLO.startswith(call.arguments) for call in choice.tool_calls)
    assert parts(choice) == ("", [WEATHER])


OPEN, CLOSED = {"template_kwargs": {"open": True}}, {"reasoning_effort": "none"}


def continuing(text):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True}


@pytest.mark.parametrize("family", ["qwen", "special", "hermes"])
@pytest.mark.parametrize(
    ("chat", "thought", "rest", "reasoning", "text"),
    [
        ({}, "<think>\nA <tool_call> b.\n</think>", "\n\n C </think>", "A <tool_call> b.", None),
        ({}, "\n<think>Never closed ", "", "Never closed", ""),
        ({}, "", "No <think>a</think>", "", None),
        (OPEN, "Hm\n</think>", "\n\nYes", "Hm", None),
        (CLOSED, "", "<think>a</think>", "", None),
        (continuing("<think>So"), "on</think>", "Yes", "on", None),
        (continuing("<think>a</think>So"), "", "<think>b", "", None),
        ({"messages": [{"role": "user", "content": "<think>"}]}, "", "a</think>b", "", None),
    ],
)
def test_reasoning_starts_as_the_prompt_says(
    frontend, family, chat, thought, rest, reasoning, text
):
    served = frontend(family)
    request = served.validate(chat=grpc_chat() | chat)
    for rng in (None, random.Random(0)):
        thinking = tokens_of(served, thought, rng)
        choice, usage = answer_to(served, request, thinking + tokens_of(served, rest), rng=rng)
        assert (choice.reasoning, choice.text) == (reasoning, rest.removeprefix("\n\n"))
        assert usage.reasoning_tokens == len(thinking) + (text == "")


@pytest.mark.parametrize("family", ["qwen", "hermes", "xml", "xml_as_text"])
@pytest.mark.parametrize(
    ("said", "reasoning", "calls"),
    [
        ("Need it.\n{call}", "Need it.", [WEATHER]),
        ("I use <tool_call> tags. \n{call}\n{call}\n", "I use <tool_call> tags.", [WEATHER] * 2),
        ("Like {call}, perhaps", "Like {call}, perhaps", []),
        ("Like {call}\n</think>", "Like {call}", []),
        ("Only <tool_call>", "Only <tool_call>", []),
        ("Or {unknown}", "Or {unknown}", []),
    ],
)
def test_a_call_that_ends_unclosed_reasoning_is_a_call(frontend, family, said, reasoning, calls):
    served = frontend(family)
    request = served.validate(chat=grpc_chat() | OPEN)
    call = request.text.syntax.calls.write([("get_weather", {"city": "Oslo"})])
    texts = {"call": call, "unknown": call.replace("get_weather", "other")}
    for rng in (None, random.Random(0)):
        choice, _ = answer_to(
            served, request, tokens_of(served, said.format(**texts), rng), rng=rng
        )
        assert (choice.reasoning, parts(choice)) == (reasoning.format(**texts), ("", calls))


def test_reasoning_goes_on_streaming_after_it_mentions_a_call(frontend):
    parser = OutputParser(frontend("hermes").validate(chat=grpc_chat()).text.syntax, {})
    assert [text for _, text in parser.add("<think>A <tool_call> tag")] == ["A <tool_call> tag"]


def test_granites_switch_turns_its_reasoning_on_whatever_the_system_message(frontend):
    served = frontend("granite")
    template = FAMILIES["granite"][0].replace(
        "if thinking", "if thinking and messages[0].role != 'system'"
    )
    served = real_templates.serving(served, template)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    for effort, reasons in (("low", True), ("none", False)):
        request = served.validate(chat={"messages": messages, "reasoning_effort": effort})
        prompt = served.model.tokenizer.vocabulary.text_of(request.core.prompt)
        assert ("<think>" in prompt, "Be brief." in prompt) == (reasons, True)
    said = tokens_of(served, "<think>Hm.</think><response>So.</response>")
    choice, _ = answer_to(served, request, said)
    assert (choice.reasoning, choice.text) == ("Hm.", "So.")


@pytest.mark.parametrize(
    ("family", "thought", "rest"),
    [
        ("gemma", "<|channel>thought\nHm.\nWell.\n<channel|>", "So."),
        ("gemma_as_text", "<|channel>thought\nHm.\nWell.<channel|>", "So."),
        (
            "harmony",
            f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>analysis<|message|>Well.<|end|>",
            f"<|start|>assistant{FINAL}So.",
        ),
    ],
)
def test_reasoning_on_a_channel_is_split_and_counted(frontend, family, thought, rest):
    served = frontend(family)
    request, thinking = served.validate(chat=grpc_chat(tools=[])), tokens_of(served, thought)
    choice, usage = answer_to(served, request, thinking + tokens_of(served, rest))
    assert (choice.reasoning, choice.text) == ("Hm.\nWell.", "So.")
    assert usage.reasoning_tokens == len(thinking)


def test_mistrals_reasoning_comes_before_its_calls(frontend):
    served = frontend("mistral_small")
    tokens = tokens_of(served, "[THINK]Hm[/THINK][TOOL_CALLS]now[ARGS]{}")
    choice, _ = answer_to(served, served.validate(chat=grpc_chat()), tokens)
    assert (choice.reasoning, parts(choice)) == ("Hm", ("", [NOW]))


@pytest.mark.parametrize("family", ["qwen", "hermes"])
def test_a_stop_string_applies_to_the_text_alone(frontend, family):
    served = frontend(family)
    tokens = tokens_of(served, f"<think>Oslo?</think>O{tagged(*WEATHER)}slo, so Oslo it is")
    choice, _ = answer_to(served, served.validate(chat=grpc_chat(), stop=["Oslo"]), tokens)
    assert (choice.reasoning, parts(choice)) == ("Oslo?", ("Oslo, so ", [WEATHER]))
    assert choice.matched_stop == "Oslo"


def test_constrained_text_may_hold_a_whole_call(frontend):
    served, said = frontend("hermes"), f"[{tagged(*NOW)}]"
    request = served.validate(chat=grpc_chat(), constraint={"regex": "(?s).*"})
    assert parts(answer_to(served, request, tokens_of(served, said))[0]) == (said, [])


def test_nothing_is_parsed_in_a_prompts_answer_or_with_the_parser_off(frontend):
    said = "<think>a</think>b"
    for served, request in (
        (frontend("qwen"), {"prompt": "a"}),
        (frontend("qwen", reasoning_parser="none"), {"chat": grpc_chat(tools=[])}),
    ):
        choice, _ = answer_to(served, served.validate(**request), tokens_of(served, said))
        assert (choice.text, choice.reasoning) == (said, "")


@pytest.mark.parametrize(
    ("settings", "text", "matched"),
    [
        ({"stop": ["<|turn|>"]}, "a", "<|turn|>"),
        ({"stop": ["<|turn|>c"]}, "ab", "<|turn|>c"),
        ({"stop": ["<|turn|>d"]}, "abc", "</s>"),
        ({"stop": ["b"], "include_stop_str_in_output": True}, "ab", "b"),
        ({"skip_special_tokens": False}, "a<|turn|>b<|turn|>c", "</s>"),
        (
            {"skip_special_tokens": False, "include_stop_str_in_output": True},
            "a<|turn|>b<|turn|>c</s>",
            "</s>",
        ),
    ],
)
def test_special_tokens_in_stop_strings_and_in_the_text(frontend, settings, text, matched):
    served = frontend("plain")
    tokens = tokens_of(served, "a<|turn|>b<|turn|>c")
    choice, _ = answer_to(served, served.validate("a", **settings), tokens)
    assert (choice.text, choice.matched_stop) == (text, matched)
