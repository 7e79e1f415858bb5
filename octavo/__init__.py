"""Octavo, an LLM serving engine. This package holds the Python clients and the commands."""

from octavo.client import AsyncClient, Client
from octavo.errors import Error
from octavo.llm import LLM
from octavo.replies import Choice, Logprob, ModelInfo, Reply, Timings, Usage
from octavo.requests import Message, Options

__all__ = [
    "LLM",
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
    "Usage",
]
