"""An agent with a tool and a typed answer: pip install openai-agents."""

import os

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel


class Report(BaseModel):
    city: str
    degrees: int
    sky: str


@agents.function_tool
def get_weather(city: str) -> str:
    """The weather in a city now."""
    print(f"get_weather({city!r})")
    return f"It is foggy and 17 degrees in {city}."


agents.set_tracing_disabled(True)  # otherwise the SDK sends traces to OpenAI
url = os.environ.get("OCTAVO_URL", "http://127.0.0.1:8000/v1")
client = AsyncOpenAI(base_url=url, api_key="unused")
for api in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
    agent = agents.Agent(
        "Forecaster",
        model=api("HuggingFaceTB/SmolLM2-1.7B-Instruct", client),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=100),
        tools=[get_weather],
        output_type=Report,
    )
    print(repr(agents.Runner.run_sync(agent, "What is the weather in Lima?").final_output))
