"""`octavo generate`: answers one prompt, or a file of prompts."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

from octavo import requests
from octavo.batch import CONCURRENCY, run_many
from octavo.commands import json_lines
from octavo.commands.target import AnswerConfig, TargetConfig, connect
from octavo.errors import Error
from octavo.replies import Reply
from octavo_common.errors import FatalError
from octavo_common.options import option
from octavo_common.protos.generation_pb2 import GenerateRequest


@dataclass(frozen=True)
class GenerateConfig:
    """The options that only `octavo generate` has."""

    raw: bool = option(False, "Continue the prompt as it is, without the chat template.")
    input: Path | None = option(
        None,
        "A JSON Lines file of requests, or - for stdin. A line looks like "
        '{"prompt": "Hi", "max_tokens": 9}. Each result is printed as a line of JSON, in order.',
    )
    concurrency: int = option(
        CONCURRENCY, "How many lines of --input to run at once.", min=1, max=4096
    )


def generate(
    settings: GenerateConfig,
    answer: AnswerConfig,
    target: TargetConfig,
    prompt: Annotated[str | None, typer.Argument(help="What to ask, or - for stdin.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the reply as JSON.")] = False,
) -> None:
    """Stream one answer, or answer a file of prompts."""
    if (prompt is None) == (settings.input is None):
        raise FatalError("give a PROMPT or --input FILE, but not both")
    if prompt == "-":
        prompt = json_lines.read_text(Path("-"))
    lines = json_lines.parse(json_lines.read_text(settings.input)) if settings.input else []
    options: Any = asdict(answer)
    with connect(target) as client:
        as_chat = not settings.raw and client.model_info().has_chat_template
        if prompt is None:
            work = [_request(value, options, as_chat) for _, value in lines]
            running = run_many(
                client, work, concurrency=settings.concurrency, progress=sys.stderr.isatty()
            )
            with closing(running):
                _print_outcomes(lines, running)
        elif as_json:
            reply = (client.chat if as_chat else client.generate)(prompt, **options)
            print(_json({}, reply))
        else:
            stream = (client.stream_chat if as_chat else client.stream)(prompt, **options)
            print_stream(stream, [])


def print_stream(stream: Iterable[Reply], chunks: list[str]) -> None:
    """Prints a stream's text and appends it to `chunks`, so that it survives an interrupt."""
    try:
        for reply in stream:
            chunks.append(reply.text)
            print(reply.text, end="", flush=True)
    finally:
        if chunks:
            print()
    if reply.usage and reply.choices[0].finish_reason == "length":
        print(f"(cut off at {reply.usage.completion_tokens} tokens)", file=sys.stderr)


def _request(value: Any, defaults: dict[str, Any], as_chat: bool) -> GenerateRequest | Error:
    """Builds the request for one parsed input line, or returns what is wrong with the line."""
    if isinstance(value, ValueError):
        return Error(str(value))
    fields = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        return Error("is neither a JSON object nor a string")
    options = defaults | {k: v for k, v in fields.items() if v is not None and k != "id"}
    prompt = options.pop("prompt", None)
    messages = options.pop("messages", None)
    if (prompt is None) == (messages is None):
        return Error("needs either a prompt or messages")
    try:
        if messages is not None or (as_chat and isinstance(prompt, str)):
            return requests.for_chat(prompt if messages is None else messages, options)
        return requests.for_prompt(prompt, options)
    except Error as error:
        return error


def _print_outcomes(lines: list[tuple[int, Any]], outcomes: Iterator[Reply | Error]) -> None:
    """Prints a line of JSON for each input line. Raises at the end if any line failed."""
    failures = 0
    for (number, value), outcome in zip(lines, outcomes, strict=True):
        label = {"line": number, "id": value.get("id") if isinstance(value, dict) else None}
        with tqdm.external_write_mode():
            print(_json(label, outcome), flush=True)
            if isinstance(outcome, Error):
                failures += 1
                print(f"line {number}: {outcome}", file=sys.stderr)
    if failures:
        raise FatalError(f"{failures} of {len(lines)} lines failed")


def _json(label: dict[str, Any], outcome: Reply | Error) -> str:
    """Formats a reply or an error as JSON. The fields of `label` come first, and win a clash."""
    if isinstance(outcome, Error):
        error = {"message": str(outcome), "code": outcome.code, "reason": outcome.reason}
        return json.dumps(label | {"error": error})
    record = label | {"text": outcome.text} | asdict(outcome) | label
    return json.dumps(record, default=list)  # a token's bytes become numbers
