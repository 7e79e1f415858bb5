"""Lets the model call a function, and gives it the result, until it answers in words."""

import json
import os

import octavo

MAX_TURNS = 4


def get_weather(city: str) -> str:
    return f"It is foggy and 17 degrees in {city}."


FUNCTIONS = {"get_weather": get_weather}
TOOLS = [
    {
        "name": "get_weather",
        "description": "The weather in a city now.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
        "strict": True,
    }
]

messages = [{"role": "user", "content": "What is the weather in Lima?"}]
with octavo.Client(os.environ.get("OCTAVO_ADDRESS", "127.0.0.1:50051"), timeout=60) as client:
    for turn in range(MAX_TURNS):
        tool_choice = "auto" if turn else "required"  # a small model seldom calls unless it must
        reply = client.chat(
            messages, tools=TOOLS, tool_choice=tool_choice, temperature=0, max_tokens=100
        )
        if reply.choices[0].finish_reason != "tool_calls":
            print(reply.text)
            break
        messages.append(reply.choices[0].message)
        for call in reply.tool_calls:
            print(f"{call.name}({call.arguments})")
            result = FUNCTIONS[call.name](**json.loads(call.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
