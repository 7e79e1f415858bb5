"""LangChain's structured output and tools: pip install langchain-openai."""

import os

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Person(BaseModel):
    """Someone that the text mentions."""

    name: str
    age: int


@tool
def get_weather(city: str) -> str:
    """The weather in a city now."""
    return f"It is foggy and 17 degrees in {city}."


model = ChatOpenAI(
    base_url=os.environ.get("OCTAVO_URL", "http://127.0.0.1:8000/v1"),
    api_key="unused",
    model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    temperature=0,
    max_tokens=100,
)
for method in ("json_schema", "function_calling"):
    print(repr(model.with_structured_output(Person, method=method).invoke("Ada is 36 years old.")))

with_tools = model.bind_tools([get_weather])
messages = [HumanMessage("What is the weather in Lima?")]
messages.append(asked := with_tools.invoke(messages))
print(asked.tool_calls)
messages += [get_weather.invoke(call) for call in asked.tool_calls]
print(with_tools.invoke(messages).content)
