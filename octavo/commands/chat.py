"""`octavo chat`: a conversation on the terminal."""

import importlib
import signal
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from octavo.client import Client
from octavo.commands.generate import print_stream
from octavo.commands.target import AnswerConfig, TargetConfig, connect
from octavo.errors import Error
from octavo.requests import Message
from octavo_common.errors import FatalError

_FENCE = '"""'
_HELP = (
    f"Put several lines between two {_FENCE}. /reset starts over, Ctrl-C stops an answer, "
    "and /exit or Ctrl-D leaves."
)


def chat(
    answer: AnswerConfig,
    target: TargetConfig,
    system: Annotated[
        str | None, typer.Option(envvar="OCTAVO_SYSTEM", help="A system message.")
    ] = None,
) -> None:
    """Talk with a model."""
    with connect(target) as client:
        info = client.model_info()
        if not info.has_chat_template:
            raise FatalError(f"{info.model} has no chat template: use `octavo generate`")
        if sys.stdin.isatty():
            with suppress(ImportError):
                importlib.import_module("readline")  # gives `input` editing and history
            _note(f"Chatting with {info.model}. {_HELP}")
            # cli.py turns SIGTERM into KeyboardInterrupt, which here would only clear the line.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        conversation = Conversation(client, system, asdict(answer))
        while (line := _next_turn()) not in ("/exit", "/quit"):
            if line == "/reset":
                conversation.turns.clear()
                _note("(starting over)")
            elif line.startswith("/") and line[1:].isalpha():
                _note(_HELP)
            elif line:
                conversation.send(line)


class Conversation:
    """A chat's message history. The oldest turns are dropped when the context is full."""

    def __init__(self, client: Client, system: str | None, options: Any) -> None:
        self._client = client
        self._options = options
        self._system_messages = [Message(role="system", content=system)] if system else []
        self.turns: list[Message] = []

    def send(self, text: str) -> None:
        """Sends a user message, and prints the answer.

        The history keeps as much of the answer as was printed. If none was, it is left unchanged.
        """
        turns = [*self.turns, Message(role="user", content=text)]
        chunks: list[str] = []
        try:
            while not self._answer(turns, chunks):
                del turns[:2]
                _note("(forgot the oldest turn, to make room)")
        except KeyboardInterrupt:
            _note("(stopped)")
        except Error as error:
            if not sys.stdin.isatty():
                raise
            _note(f"octavo: {error}")
        if chunks:
            self.turns = [*turns, Message(role="assistant", content="".join(chunks))]

    def _answer(self, turns: list[Message], chunks: list[str]) -> bool:
        """Streams the answer. Returns False if old turns must be dropped to fit the context."""
        messages = self._system_messages + turns
        try:
            with closing(self._client.stream_chat(messages, **self._options)) as stream:
                print_stream(stream, chunks)
        except Error as error:
            if error.reason == "CONTEXT_LENGTH_EXCEEDED" and len(turns) > 1:
                return False
            raise
        return True


def _next_turn() -> str:
    """Reads one line, or several between triple quotes. Returns "/exit" at the end of input."""
    on_terminal = sys.stdin.isatty()
    try:
        text = input("\n> " if on_terminal else "").strip()
        if not text.startswith(_FENCE):
            return text
        while not text[len(_FENCE) :].rstrip().endswith(_FENCE):
            text += "\n" + input("  " if on_terminal else "")
        return text.rstrip()[len(_FENCE) : -len(_FENCE)].strip()
    except (EOFError, KeyboardInterrupt) as end:
        if on_terminal:
            print()
        return "" if on_terminal and isinstance(end, KeyboardInterrupt) else "/exit"
    except UnicodeError as error:
        raise FatalError("the input is not valid UTF-8") from error


def _note(text: str) -> None:
    typer.secho(text, dim=True, err=True)
