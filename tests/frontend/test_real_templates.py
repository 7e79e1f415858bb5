"""Nothing that a caller sent vanishes, on the templates that real models come with."""

import json
import random
import re
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import count
from typing import Literal

import pydantic
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.chat.conversation import conversation_of
from tests.support import real_templates
from tests.support.chat_models import TOOLS, WEATHER, grpc_chat

# One of each kind. `make test-slow` has the rest.
KINDS = "deepseek_r1_distill gemma3 llama3_1 mistral_7b_v0_3 mistral_nemo phi4_mini qwen3"
KINDS = [*KINDS.split(), "qwen3_5_think", "qwen3_coder", "smollm2", "smollm3", "smolvlm"]
KINDS += ["gemma4", "gemma4_v10", "gptoss", "olmo3_instruct"]
EVERY = [
    pytest.param(name, marks=[] if name in KINDS else [pytest.mark.slow])
    for name in real_templates.NAMES
]


@pytest.fixture(scope="module")
def prompt_on(frontend):
    served = cache(
        lambda name: real_templates.serving(frontend("qwen"), real_templates.source(name))
    )

    def prompt(name, messages, tools=(), **fields):
        ids = served(name).prompt_ids(
            chat=grpc_chat(tools=tools, **fields) | {"messages": messages}
        )
        return served(name).model.tokenizer.vocabulary.text_of(ids)

    prompt.served = served
    return prompt


@pytest.mark.parametrize("name", ["gptoss", "llama3_2", "smollm3"])
def test_a_template_prints_the_day_that_it_is_given(prompt_on, name):
    template = prompt_on.served(name).model.chat_templates.own
    chat = conversation_of(pb.Chat(**grpc_chat(tools=[])), pb.Constraint())
    today, then = template.render(chat), template.render(replace(chat, now=datetime(1999, 1, 2)))
    assert str(chat.now.year) in today and str(chat.now.year) not in then and "1999" in then


def random_messages(rng):
    """Any order of roles. Each text is a word of its own, such as w7w."""
    words, messages = (f"w{number}w" for number in count()), []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "calls"])
        if role != "calls":
            text = rng.choice(["%s", "%s", " %s\n", "%s </think> %s", '"%s" é', ""])
            messages.append({"role": role, "content": re.sub("%s", lambda _: next(words), text)})
            continue
        calls = [
            {"id": f"call_{rng.random()}", "name": "get_weather"}
            | {"arguments": rng.choice(['{"city": "%s"}'] * 5 + ['{"city": %s']) % next(words)}
            for _ in range(rng.choice([1, 1, 2, 3]))
        ]
        said = next(words) * rng.randint(0, 1)
        reasoning = rng.choice(["", "Hm."])
        messages.append({"role": "assistant", "content": said, "tool_calls": calls})
        messages[-1]["reasoning"] = reasoning
        answered = rng.sample(calls, len(calls) - (rng.random() < 0.1))
        messages += [
            {"role": "tool", "content": next(words), "tool_call_id": call["id"]}
            for call in answered
        ]
    return messages


@pytest.mark.parametrize("name", EVERY)
def test_every_text_of_any_conversation_is_in_the_prompt_in_order(prompt_on, name):
    for seed in range(60 if name in KINDS else 12):
        rng = random.Random(f"{name} {seed}")
        messages, tools = random_messages(rng), [WEATHER] * rng.randint(0, 1)
        prompt = prompt_on(name, messages, tools)  # with these roles, none need be refused
        assert set(re.findall(r"w\d+w", prompt)) == set(re.findall(r"w\d+w", str(messages))), seed
        assert (WEATHER["description"] in prompt) == bool(tools), seed
        said = "".join(
            each["content"] for each in messages if each["role"] in ("user", "assistant")
        )
        places = [prompt.rindex(word) for word in re.findall(r"w\d+w", said)]
        assert places == sorted(places), seed


def chat(*roles):
    return [{"role": role, "content": f"w{index}w"} for index, role in enumerate(roles)]


def by_transformers(name, messages, **variables):
    options = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"} | variables
    source = real_templates.source(name)
    return render_jinja_template([messages], chat_template=source, **options)[0][0]


@pytest.mark.parametrize("name", sorted(set(KINDS) - {"smolvlm"}))
def test_a_conversation_that_the_template_takes_is_left_alone(prompt_on, name):
    messages = chat("system", "user", "assistant", "user")
    assert prompt_on(name, messages) == by_transformers(name, messages)


def with_calls(*ids, text="", as_mapping=False):
    arguments = {"city": "Oslo"}
    function = {"function": {"name": "get_weather", "arguments": arguments}, "type": "function"}
    flat = {"name": "get_weather", "arguments": json.dumps(arguments)}
    calls = [{"id": each} | (function if as_mapping else flat) for each in ids]
    results = [{"role": "tool", "content": f"Rain {each}", "tool_call_id": each} for each in ids]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
def test_mistrals_system_prompt_stays_where_it_was_before_the_call(prompt_on, name):
    before = prompt_on(name, chat("system", "user"), [WEATHER])
    after = prompt_on(name, chat("system", "user") + with_calls("a23456789"), [WEATHER])
    assert after.startswith(f"{before}[TOOL_CALLS]") and "[TOOL_RESULTS]" in after


@pytest.mark.parametrize("name", ["gemma3", "mistral_7b_v0_3"])
def test_repeated_roles_are_joined(prompt_on, name):
    joined = [
        {"role": "system", "content": "w0w\n\nw1w"},
        {"role": "user", "content": "w2w\n\nw3w"},
    ]
    assert prompt_on(name, chat("system", "system", "user", "user")) == by_transformers(
        name, joined
    )


def test_llamas_two_calls_come_back_as_two_turns(prompt_on):
    apart = [*chat("user"), *(m for each in "ab" for m in with_calls(each, as_mapping=True))]
    expected = by_transformers("llama3_1", apart, tools=TOOLS[:1])
    assert prompt_on("llama3_1", chat("user") + with_calls("a", "b"), [WEATHER]) == expected


def test_phi_gets_its_tools_in_the_system_message_and_its_calls_in_its_own_format(prompt_on):
    call = '[{"name": "get_weather", "arguments": {"city": "Oslo"}}]'
    assert prompt_on("phi4_mini", chat("system", "user") + with_calls("a"), [WEATHER]) == (
        f"<|system|>w0w<|tool|>{json.dumps([WEATHER])}<|/tool|><|end|><|user|>w1w<|end|>"
        f"<|assistant|><|tool_call|>{call}<|/tool_call|><|end|><|tool|>Rain a<|end|><|assistant|>"
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma3", "mistral_nemo", "smollm3"])
def test_a_role_that_the_template_does_not_know_is_refused(prompt_on, name):
    with pytest.raises(RequestError, match="role 'human'") as caught:
        prompt_on(name, chat("user", "assistant", "human"))
    assert caught.value.field.startswith("chat")


def test_reasoning_that_opens_a_past_answer_may_go_and_a_mention_of_its_end_may_not(prompt_on):
    messages = chat("user", "assistant", "user")
    messages[1]["content"] = "<think>Hm.</think>Close it with </think>, always."
    assert "assistant\nClose it with </think>, always.<" in prompt_on("qwen3", messages)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_2", "llama3_json"),
        ("mistral_nemo", "mistral"),
        ("phi4_mini", "phi4_mini_json"),
        ("qwen2_5", "hermes"),
        ("qwen3_5_nothink", "qwen3_xml"),
        ("qwen3_coder", "qwen3_xml"),
        ("smollm3", "hermes"),
        ("mistral_medium_3_5", "mistral"),
        ("gemma4_v2", "gemma4"),
        ("gemma4_v10", "gemma4"),
        ("gptoss", "openai"),
        ("olmo3_instruct", "olmo3"),
        ("gemma3", "json"),
    ],
)
def test_a_model_gets_the_format_that_it_was_trained_on(prompt_on, name, expected):
    dialect = prompt_on.served(name).model.chat_templates.own.dialect
    assert (dialect.calls.name, dialect.knows_tools) == (expected, expected != "json")


@pytest.mark.parametrize(
    ("name", "effort", "taken"),
    [("mistral_medium_3_5", "low", "high"), ("qwen3_8", "max", "xhigh"), ("gptoss", "none", "low")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(prompt_on, name, effort, taken):
    expected = by_transformers(name, chat("user"), reasoning_effort=taken, enable_thinking=True)
    assert prompt_on(name, chat("user"), reasoning_effort=effort) == expected


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss", "qwen3_5_think"])
def test_the_reasoning_before_a_call_is_shown_to_the_model_after_the_result(prompt_on, name):
    messages = chat("user") + with_calls("a")
    messages[1]["reasoning"] = "Look it up."
    assert "Look it up." in prompt_on(name, messages, [WEATHER])


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss"])
def test_text_beside_a_call_keeps_the_results_and_earlier_reasoning_as_they_are(prompt_on, name):
    messages = chat("user") + with_calls("a") + with_calls("b", text="One more.")
    messages[1]["reasoning"], messages[3]["reasoning"] = "First.", "Second."
    prompt = prompt_on(name, messages, [WEATHER])
    assert "The result of" not in prompt and "<|channel|>final" not in prompt
    words = re.findall(r"First|Rain a|Second|One more|Rain b", prompt)
    assert words == ["First", "Rain a", "Second", "One more", "Rain b"]


@pytest.mark.parametrize("name", EVERY)
def test_no_adaptation_loses_reasoning_that_the_template_shows_beside_a_lone_call(prompt_on, name):
    def shown(*ids, text=""):
        messages = chat("user") + with_calls("a") + with_calls(*ids, text=text)
        messages[1]["reasoning"], messages[3]["reasoning"] = "w1st", "w2nd"
        return re.findall(
            r"w1st|w2nd|The result of .*\sRain a", prompt_on(name, messages, [WEATHER])
        )

    assert shown("b", text="So.") == shown("b", "c") == shown("b", "c", text="So.") == shown("b")


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "gptoss", "qwen3_5_think"])
def test_any_agents_chat_keeps_the_models_syntax_and_the_last_turns_reasoning(prompt_on, name):
    def rounds(rng, ids):
        for _ in range(rng.randint(1, 2)):
            own = [next(ids) for _ in range(rng.randint(1, 2))]
            called, *results = with_calls(*own, text=rng.choice(["", "So."]))
            yield from [called | {"reasoning": f"r{own[0]}r"}, *results]

    for seed in range(40):
        rng, ids = random.Random(seed), map(str, count())
        earlier = [*chat("user"), *rounds(rng, ids), *chat("assistant")] * rng.randint(0, 1)
        earlier += chat("system") * rng.randint(0, 1)
        last = list(rounds(rng, ids))
        prompt = prompt_on(name, [*earlier, *chat("user"), *last], [WEATHER])
        assert "The result of" not in prompt, seed
        assert all(prompt.count(m["reasoning"]) == 1 for m in last if "reasoning" in m), seed


class Trip(pydantic.BaseModel):
    legs: list["Trip"] | None = None
    days: int | str = 1
    notes: dict[str, list] = {}
    mode: Literal["air", 2] = 2


@pytest.mark.parametrize("name", ["gemma4_v2", "gemma4_v10", "gptoss", "olmo3_instruct"])
def test_any_tool_is_shown_by_a_template_that_reads_its_schema(prompt_on, name):
    schemas = [
        Trip.model_json_schema(),
        Trip.model_json_schema()["$defs"]["Trip"],
        {"properties": {"a": {"type": ["string", "null"]}, "b": {"type": "array"}, "c": True}},
        {},
    ]
    tools = [{"name": f"tool{i}", "parameters": each} for i, each in enumerate(schemas)]
    prompt = prompt_on(name, chat("user"), [*tools, {"name": "tool4"}])
    assert re.findall(r"tool\d", prompt) == [f"tool{index}" for index in range(5)]


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss", "qwen3_coder"])
def test_the_fields_of_a_nested_schema_reach_the_model(prompt_on, name):
    class Booking(pydantic.BaseModel):
        trip: Trip | None = None
        price: float | bool

    tool = {"name": "book", "parameters": Booking.model_json_schema()}
    prompt = prompt_on(name, chat("user"), [tool]).lower()
    assert all(word in prompt for word in ("legs", "days", "notes", "boolean"))


def test_a_document_whose_text_the_template_would_not_read_is_refused(frontend):
    source = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + real_templates.source(
        "phi3"
    )
    served = real_templates.serving(frontend("plain"), source)
    served.validate(chat=grpc_chat(documents_json='[{"title": "A", "text": "Long ago."}]'))
    with pytest.raises(RequestError, match="'content' of document 0"):
        served.validate(chat=grpc_chat(documents_json='[{"title": "A", "content": "Long ago."}]'))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "smollm2", "llama3_1"])
def test_results_that_come_out_of_order_are_put_in_that_of_their_calls(prompt_on, name):
    calls, first, second = with_calls("a", "b")
    assert prompt_on(name, [*chat("user"), calls, second, first], [WEATHER]) == prompt_on(
        name, [*chat("user"), calls, first, second], [WEATHER]
    )


def test_a_switch_counts_only_as_a_word_and_costs_no_tool(prompt_on):
    def prompt(system):
        return prompt_on(
            "smollm3", [{"role": "system", "content": system}, *chat("user")], [WEATHER]
        )

    text = "See https://x.org/thinking or a/no_think."
    assert text in prompt(text) and "Reasoning Mode: /think" in prompt(text)
    assert "Reasoning Mode: /no_think" in prompt("Be brief. /no_think")
    overridden = prompt("Be brief. /system_override")
    assert WEATHER["description"] in overridden and "Reasoning Mode" not in overridden


def test_one_callers_schema_cannot_change_anothers_prompt(frontend):
    served = real_templates.serving(frontend("qwen"), real_templates.source("deepseek_r1_distill"))
    asked = grpc_chat() | {"messages": chat("system", "system", "user") + with_calls("a")}
    tracers = json.dumps({"title": " ".join(f"tracer{number}x" for number in (0, 5))})
    served.prompt_ids(chat=asked, constraint={"json_schema": tracers})
    prompt = served.model.tokenizer.vocabulary.text_of(served.prompt_ids(chat=asked))
    assert "w0w" in prompt and WEATHER["description"] in prompt
