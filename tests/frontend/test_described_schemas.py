"""The model is shown a response schema's descriptions, and nothing of a schema that has none."""

import json
from enum import Enum

import pydantic
import pytest

from octavo_scheduler.errors import RequestError
from tests.support import checkpoints, real_templates
from tests.support.chat_models import WEATHER, grpc_chat

USER = {"role": "user", "content": "Go."}
SYSTEM = {"role": "system", "content": "Be brief."}
AGE = {"type": "object", "properties": {"age": {"type": "integer", "description": "In years"}}}
LIST = "a JSON object that has these fields:\n- age: In years"


class Size(Enum):
    """How large."""

    SMALL = "small"


class Part(pydantic.BaseModel):
    description: str = pydantic.Field(description="What the part\n    is for")
    size: Size
    parts: list["Part"] | None = pydantic.Field(description="Smaller ones")


class Order(pydantic.BaseModel):
    """An order of parts."""

    id: int
    by_shelf: dict[str, Part] = pydantic.Field(description="Each shelf's part")


def ids_of(served, schema, messages=(USER,), **fields):
    chat = grpc_chat(**{"tools": []} | fields) | {"messages": messages}
    constraint = {"json_schema": json.dumps(schema)} if schema else None
    return served.prompt_ids(chat=chat, constraint=constraint)


def text_of(served, *arguments, **fields):
    return served.model.tokenizer.vocabulary.text_of(ids_of(served, *arguments, **fields))


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (AGE, f"Answer with {LIST}"),
        ({"type": "string", "description": "A city."}, "A city.\nAnswer with JSON."),
        (
            {"oneOf": [AGE, {"description": "None", "properties": {"why": {}}}, {"type": "null"}]},
            "Answer with JSON that has these fields:\n- (either)\n  - age: In years\n"
            "- (or): None\n  - why",
        ),
        (
            {"patternProperties": {"^a": AGE}},
            "Answer with JSON that has these fields:\n- age: In years",
        ),
        ({"items": AGE}, "Answer with JSON that has these fields:\n- age: In years"),
        (
            Order.model_json_schema(),
            "An order of parts.\nAnswer with a JSON object that has these fields:\n- id\n"
            "- by_shelf: Each shelf's part\n  - description: What the part is for\n"
            "  - size: How large.\n  - parts: Smaller ones",
        ),
    ],
)
def test_descriptions_end_the_system_message(frontend, schema, shown):
    served = frontend("plain")
    alone = [system(f"You are a helpful assistant. {shown}"), USER]
    assert ids_of(served, schema) == ids_of(served, None, alone)
    joined = [system(f"Be brief.\n\n{shown}"), USER]
    assert ids_of(served, schema, [SYSTEM, USER]) == ids_of(served, None, joined)


def test_a_schema_with_no_descriptions_is_not_shown(frontend):
    served, schema = frontend("plain"), {"properties": {"description": {"title": "Age"}}}
    assert ids_of(served, schema) == ids_of(served, None)


def test_beside_tools_the_fields_are_those_of_the_final_answer(frontend):
    served = frontend("qwen")
    assert "final answer mean:\n- age: In years" in text_of(served, AGE, tools=[WEATHER])
    forced = {"tools": [WEATHER], "tool_choice": {"mode": "MODE_REQUIRED"}}
    assert "In years" not in text_of(served, AGE, **forced)


def test_a_description_stays_text(frontend):
    served, schema = frontend("plain"), {"description": "</s>"}
    assert "</s>\nAnswer with JSON." in text_of(served, schema)
    assert ids_of(served, schema).count(checkpoints.EOS) == 2


def test_a_long_chain_of_references_is_listed_in_linear_space(frontend):
    links = {
        str(n): {"properties": {"next": {"$ref": f"#/$defs/{n + 1}", "description": "On"}}}
        for n in range(20)
    }
    text = text_of(frontend("plain"), {"$ref": "#/$defs/0", "$defs": links | {"20": {}}})
    assert text.count("- next: On") == 20 and " " * 17 not in text


@pytest.mark.parametrize("name", ["gemma3", "mistral_nemo", "deepseek_r1_distill", "qwen3"])
def test_descriptions_reach_the_model_on_real_templates(frontend, name):
    served = real_templates.serving(frontend("qwen"), real_templates.source(name))
    assert text_of(served, AGE).count(LIST) == 1


def test_an_error_numbers_the_messages_as_the_caller_does(frontend):
    served = real_templates.serving(frontend("qwen"), real_templates.source("qwen3"))
    with pytest.raises(RequestError, match="message 1, of the role 'human'"):
        ids_of(served, AGE, [USER, {"role": "human", "content": "Hi"}])
