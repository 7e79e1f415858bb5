"""An agent that calls a tool and uses its result: pip install 'pydantic-ai-slim[openai]'."""

import os

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider


def get_weather(city: str) -> str:
    """The weather in a city now."""
    print(f"get_weather({city!r})")
    return f"It is foggy and 17 degrees in {city}."


url = os.environ.get("OCTAVO_URL", "http://127.0.0.1:8000/v1")
for api in (OpenAIChatModel, OpenAIResponsesModel):
    model = api("HuggingFaceTB/SmolLM2-1.7B-Instruct", provider=OpenAIProvider(url, "unused"))
    agent = Agent(model, tools=[get_weather], model_settings={"temperature": 0, "max_tokens": 100})
    print(agent.run_sync("What is the weather in Lima?").output)
