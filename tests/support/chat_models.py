"""Tiny models whose templates write tools, calls and reasoning as the real families' do."""

import json

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support import checkpoints
from tests.support.servers import request

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"enum": [1, 2, 30]}},
        "required": ["city"],
    },
}
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["one", "green five"]}, "maxItems": 3},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "tags", "age"],
}
NOW = {"name": "now", "description": "The time"}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, NOW)]


def template(calls, opening=""):
    """`calls` writes `m.tool_calls`, or is None for a template that knows no tools."""
    tools = "{% if tools %}<|turn|>tools {{ tools | tojson }}</s>{% endif %}"
    reasoning = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    return "".join(
        [
            tools if calls else "",
            "{% for m in messages %}<|turn|>{{ m.role }} {{ m.name }}{{ m.tool_call_id }}\n",
            reasoning if opening else "",
            "{{ m.content }}",
            f"{{% if m.tool_calls %}}{calls}{{% endif %}}" if calls else "",
            "</s>{% endfor %}",
            f"{{% if add_generation_prompt %}}<|turn|>assistant\n{opening}{{% endif %}}",
        ]
    )


def _each(text, separator=""):
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for c in m.tool_calls %}}{text}{between}{{% endfor %}}"


_NAME = "{{ c.function.name }}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_OBJECT = f'{{"name": "{_NAME}", "arguments": {_ARGUMENTS}'
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_HERMES = _each(f"<tool_call>\n{_OBJECT}}}\n</tool_call>")
_THINKING = (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif open %}<think>\n{% endif %}"
)
_PARAMETERS = (
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
)
_XML = _each(f"<tool_call>\n<function={_NAME}>\n{_PARAMETERS}</function>\n</tool_call>")
# These two show tools, and write no past call.
_GRANITE = (
    "{% if tools %}Answer only with <|tool_call|> and a list of {{ tools | tojson }}{% endif %}"
    "{{ 'Use <think></think> and <response></response>' if thinking }}" + template(None)
)
_PHI = "{{ '<|tool|>' + messages[0].tools + '<|/tool|>' if messages[0].tools }}" + template(None)
_GEMMA = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{ '
    "{{- '' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{# <|channel>thought <channel|> #}"
) + template(_each(f"<|tool_call>call:{_NAME}{{{{ value(c.function.arguments) }}}}<tool_call|>"))
_HARMONY = "{# <|end|> #}" + template(
    _each(f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_ARGUMENTS}<|call|>")
)
_KEYWORDS = (
    "{% for key, value in c.function.arguments | items %}{{ key }}={{ value | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}"
)
_OLMO = template("<function_calls>" + _each(f"{_NAME}({_KEYWORDS})", "\n") + "</function_calls>")
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

# By family: the template, the markers that are tokens, and whether those are special.
FAMILIES = {
    "qwen": (template(_HERMES, _THINKING), _TAGS, False),
    "special": (template(_HERMES, _THINKING), _TAGS, True),
    "hermes": (template(_HERMES, _THINKING), [], False),
    "llama": (
        template(_each(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}')),
        ["<|python_tag|>"],
        True,
    ),
    "mistral": (
        template("[TOOL_CALLS] [" + _each(_NINE + _OBJECT + ', "id": "{{ c.id }}"}', ", ") + "]"),
        ["[TOOL_CALLS]"],
        True,
    ),
    "mistral_small": (
        template(_each(f"{_NINE}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}")),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
        True,
    ),
    "xml": (template(_XML, _THINKING), _TAGS, False),
    "xml_as_text": (template(_XML, _THINKING), [], False),
    "granite": (_GRANITE, ["<|tool_call|>"], True),
    "phi": (_PHI, ["<|tool_call|>", "<|/tool_call|>"], False),
    "gemma": (_GEMMA, ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], True),
    "gemma_as_text": (_GEMMA, [], False),
    "harmony": (
        _HARMONY,
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"],
        True,
    ),
    "olmo": (_OLMO, ["<function_calls>", "</function_calls>"], False),
    "plain": (template(None), [], False),
}


def write(folder, family):
    """The tokenizer also has [PAD], which lies past the embeddings."""
    source, markers, are_special = FAMILIES[family]
    checkpoints.write_llama(folder, family="qwen3", vocab_size=301 + len(markers))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in markers], are_special)
    tokenizer.add_tokens(["[PAD]"])
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    assert len(tokenizer) == 302 + len(markers)
    return folder


def grpc_chat(content="Weather?", tools=(WEATHER, NOW), **fields):
    listed = [
        tool | ({"parameters": json.dumps(tool["parameters"])} if "parameters" in tool else {})
        for tool in tools
    ]
    return {"messages": [{"role": "user", "content": content}], "tools": listed, **fields}


def constrained_requests(count, **settings):
    """Seeded requests for any model that chats: schemas, a regex, and enforced calls."""
    strict = [WEATHER | {"strict": True}]
    kinds = [
        {"chat": grpc_chat(tools=[]), "constraint": {"json_schema": json.dumps(RECORD)}},
        {"chat": grpc_chat(tool_choice={"mode": "MODE_REQUIRED"}), "n": 2},
        {"chat": grpc_chat(tools=[]), "constraint": {"regex": "([a-z]{3} = [0-9]; ){30}"}},
        {"chat": grpc_chat(tools=strict, tool_choice={"function": "get_weather"})},
    ]
    common = {"temperature": 1, "ignore_eos": False, "repetition_penalty": 1.1} | settings
    return [
        request(None, seed=i, logprobs=i % 3 > 0, **kinds[i % len(kinds)] | common)
        for i in range(count)
    ]
