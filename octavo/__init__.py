"""Octavo, an LLM serving engine. This package holds the Python clients and the commands."""

from importlib.util import find_spec

from octavo.client import AsyncClient, Client
from octavo.errors import Error
from octavo.replies import Choice, Logprob, ModelInfo, Reply, Timings, ToolCall, Usage
from octavo.requests import Message, Options

__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "Error",
    "Logprob",
    "Message",
    "ModelInfo",
    "Options",
    "Reply",
    "Timings",
    "ToolCall",
    "Usage",
]

if find_spec("octavo.llm"):  # the octavo-client distribution has no server to run
    from octavo.llm import LLM

    __all__ += ["LLM"]
