"""OpenAI's own client, and the events of a raw stream."""

import openai


def connect(server, kind=openai.OpenAI):
    return kind(base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0)


def events(text):
    return [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
