"""OpenAI's own client, and the events of a raw stream."""

import openai


def connect(server, kind=openai.OpenAI):
    return kind(base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0)


def events(text):
    return [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]


def as_shown(entry):
    """A logprob's token in /v1/completions, where part of a character is shown as its bytes."""
    if entry.bytes and entry.bytes != entry.token.encode():
        return "bytes:\\x" + entry.bytes.hex(" ").replace(" ", "\\x")
    return entry.token
