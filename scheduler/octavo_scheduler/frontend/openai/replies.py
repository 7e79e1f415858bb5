"""Turns our answers into OpenAI's objects and chunks."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.openai.json_pieces import JsonList
from octavo_scheduler.frontend.openai.requests import Call
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.text.vocabulary import Vocabulary

Json = dict[str, Any]

_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


@dataclass
class _Content:
    """What a choice has gained since it was last taken."""

    texts: list[str] = field(default_factory=list)
    logprobs: dict[str, JsonList] = field(default_factory=lambda: defaultdict(JsonList))
    finish_reason: str | None = None


class Writer(ABC):
    """Collects one call's messages into OpenAI's choices, which are numbered across its prompts.

    A stream takes each choice as soon as it has grown, and a whole reply takes them at the end.
    """

    def __init__(self, reply_id: str, kind: str, call: Call) -> None:
        self._head = {"id": reply_id, "object": kind, "created": int(time.time())}
        self._call = call
        self._contents: dict[int, _Content] = defaultdict(_Content)

    def envelope(self, message: pb.StreamGenerateResponse, choices: list[Json]) -> Json:
        """A reply or a chunk, around its choices."""
        details = {"model": message.model, "system_fingerprint": message.fingerprint}
        return self._head | details | {"choices": choices}

    def opening_choices(self) -> list[Json]:
        """The choices of the chunks that come before a stream's first token."""
        return []

    def add(self, prompt: int, message: pb.StreamGenerateResponse) -> None:
        """Takes the next message of that prompt's answer."""
        for choice in message.choices:
            index = prompt * self._call.n + choice.index
            self._add_choice(prompt, index, choice)
            self._contents[index].texts.append(choice.text)
            self._contents[index].finish_reason = _REASONS.get(choice.finish_reason)

    def take_choices(self) -> list[Json]:
        """Each choice that has grown, with what it has gained."""
        choices = [
            {"index": index, "finish_reason": content.finish_reason} | self._fields(content)
            for index, content in sorted(self._contents.items())
        ]
        self._contents.clear()
        return choices

    @abstractmethod
    def _add_choice(self, prompt: int, index: int, choice: pb.Choice) -> None:
        """Adds all but the choice's own text and finish reason to its content."""

    @abstractmethod
    def _fields(self, content: _Content) -> Json:
        """A choice's text and logprobs, as this route names them."""


class ChatWriter(Writer):
    """The format of /v1/chat/completions."""

    def __init__(self, request_id: str, call: Call) -> None:
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        super().__init__(f"chatcmpl-{request_id}", kind, call)

    def opening_choices(self) -> list[Json]:
        # Roles get chunks of their own, or OpenAI's client counts the first logprobs twice.
        delta = {"role": "assistant", "content": ""}
        rest = {"finish_reason": None, "delta": delta, "logprobs": None}
        return [{"index": index} | rest for index in range(self._call.n)]

    def _add_choice(self, prompt: int, index: int, choice: pb.Choice) -> None:
        if self._call.logprobs:
            entries = [
                _chat_entry(entry) | {"top_logprobs": [_chat_entry(top) for top in entry.top]}
                for entry in choice.logprobs
            ]
            self._contents[index].logprobs["content"].extend(entries)

    def _fields(self, content: _Content) -> Json:
        text = "".join(content.texts)
        logprobs = content.logprobs if self._call.logprobs else None
        if self._call.stream:
            return {"delta": {"content": text}, "logprobs": logprobs}
        return {"message": {"content": text, "role": "assistant"}, "logprobs": logprobs}


class CompletionWriter(Writer):
    """The format of /v1/completions. With `echo`, each choice starts with its prompt."""

    def __init__(self, request_id: str, call: Call, vocabulary: Vocabulary) -> None:
        super().__init__(f"cmpl-{request_id}", "text_completion", call)
        self._vocabulary = vocabulary
        # By prompt. Its logprobs are encoded once, and all its choices share them.
        self._echoes: dict[int, _Content] = defaultdict(_Content)
        self._echo_offsets: dict[int, _TextOffsets] = defaultdict(lambda: _TextOffsets(0))
        self._offsets: dict[int, _TextOffsets] = {}  # by choice, once it has begun

    def add(self, prompt: int, message: pb.StreamGenerateResponse) -> None:
        if message.prompt_logprobs:
            _add_logprobs(self._echoes[prompt], message.prompt_logprobs, self._echo_offsets[prompt])
        super().add(prompt, message)

    def _add_choice(self, prompt: int, index: int, choice: pb.Choice) -> None:
        content = self._contents[index]
        if index not in self._offsets:
            echo = self._echoes[prompt]
            echo.texts = echo.texts or [self._echo_text(prompt)]
            content.texts += echo.texts
            for name, items in echo.logprobs.items():
                content.logprobs[name].encoded += items.encoded
            self._offsets[index] = _TextOffsets(len(echo.texts[0]))
        if self._call.logprobs:
            _add_logprobs(content, choice.logprobs, self._offsets[index])

    def _fields(self, content: _Content) -> Json:
        logprobs = content.logprobs if self._call.logprobs else None
        return {"text": "".join(content.texts), "logprobs": logprobs}

    def _echo_text(self, prompt: int) -> str:
        if not self._call.echo:
            return ""
        request = self._call.requests[prompt]
        from_ids = b"".join(map(self._vocabulary.bytes_of, request.token_ids.ids))
        return request.prompt or from_ids.decode(errors="replace")


def usage(answers: Iterable[Answer]) -> Json:
    counts = [answer.usage for answer in answers]
    prompt = sum(each.prompt_tokens for each in counts)
    completion = sum(each.completion_tokens for each in counts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in counts)},
    }


class _TextOffsets:
    """Gives each token's offset in the text, in characters. A token may hold part of one."""

    def __init__(self, start: int) -> None:
        self._offset = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def next(self, entry: pb.TokenLogprob) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(entry.bytes))
        return start


def _add_logprobs(
    content: _Content, entries: Iterable[pb.TokenLogprob], offsets: _TextOffsets
) -> None:
    lists = content.logprobs
    lists["tokens"].extend([entry.token for entry in entries])
    lists["token_logprobs"].extend([e.logprob if e.HasField("logprob") else None for e in entries])
    lists["top_logprobs"].extend([_alternatives(entry) for entry in entries])
    lists["text_offset"].extend([offsets.next(entry) for entry in entries])


def _chat_entry(entry: pb.TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}


def _alternatives(entry: pb.TokenLogprob) -> dict[str, float] | None:
    """The likeliest tokens and the chosen one, by spelling. Of two alike, the likelier is kept."""
    if not entry.HasField("logprob"):
        return None
    found: dict[str, float] = {}
    for each in (*entry.top, entry):
        found.setdefault(each.token, each.logprob)
    return found
