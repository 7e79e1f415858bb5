"""OpenAI's HTTP API, as a translation to and from our own messages."""
