"""Turns our answers into OpenAI's objects and chunks."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.openai.bodies import ChatBody, CompletionBody
from octavo_scheduler.frontend.output.answer import Answer

Json = dict[str, Any]
Message = pb.GenerateResponse | pb.StreamGenerateResponse

_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


class Writer(ABC):
    """Serves one HTTP request, whose prompts' choices are numbered end to end."""

    def __init__(self, reply_id: str, kind: str, n: int) -> None:
        self._head = {"id": reply_id, "object": kind}
        self._created, self._n = int(time.time()), n

    def envelope(self, message: Message, choices: Iterable[Json]) -> Json:
        return self._head | {
            "created": self._created,
            "model": message.model,
            "system_fingerprint": message.fingerprint,
            "choices": list(choices),
        }

    def choices(self, prompt: int, message: Message) -> Iterator[Json]:
        for choice in message.choices:
            index = prompt * self._n + choice.index
            ending = {"index": index, "finish_reason": _REASONS.get(choice.finish_reason)}
            yield ending | self._content(prompt, index, choice)

    @abstractmethod
    def _content(self, prompt: int, index: int, choice: pb.Choice) -> Json: ...


class ChatWriter(Writer):
    def __init__(self, key: str, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(f"chatcmpl-{key}", kind, body.n)
        self._body, self._owes_roles = body, body.stream

    def choices(self, prompt: int, message: Message) -> Iterator[Json]:
        # In chunks of their own, or OpenAI's client counts a choice's first logprobs twice.
        for index in range(self._body.n if self._owes_roles else 0):
            delta = {"role": "assistant", "content": ""}
            yield {"index": index, "finish_reason": None, "delta": delta, "logprobs": None}
        self._owes_roles = False
        yield from super().choices(prompt, message)

    def _content(self, prompt: int, index: int, choice: pb.Choice) -> Json:
        said = {"content": choice.text} | ({} if self._body.stream else {"role": "assistant"})
        entries = [
            _chat_entry(entry) | {"top_logprobs": [_chat_entry(top) for top in entry.top]}
            for entry in choice.logprobs
        ]
        return {
            "delta" if self._body.stream else "message": said,
            "logprobs": {"content": entries} if self._body.logprobs else None,
        }


class CompletionWriter(Writer):
    def __init__(self, key: str, body: CompletionBody, echoes: list[str]) -> None:
        super().__init__(f"cmpl-{key}", "text_completion", body.n)
        self._wants_logprobs, self._echoes = body.logprobs is not None, echoes
        self._prompt_entries = defaultdict[int, list[pb.TokenLogprob]](list)
        self._cursors: dict[int, _Cursor] = {}

    def choices(self, prompt: int, message: Message) -> Iterator[Json]:
        self._prompt_entries[prompt] += message.prompt_logprobs
        return super().choices(prompt, message)

    def _content(self, prompt: int, index: int, choice: pb.Choice) -> Json:
        text, entries, offsets = choice.text, [], []
        if index not in self._cursors:
            text, entries = self._echoes[prompt] + text, list(self._prompt_entries[prompt])
            offsets = _Cursor(0).offsets(entries)
            self._cursors[index] = _Cursor(len(self._echoes[prompt]))
        if not self._wants_logprobs:
            return {"text": text, "logprobs": None}
        entries += choice.logprobs
        logprobs = {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [e.logprob if e.HasField("logprob") else None for e in entries],
            "top_logprobs": [_alternatives(entry) for entry in entries],
            "text_offset": offsets + self._cursors[index].offsets(choice.logprobs),
        }
        return {"text": text, "logprobs": logprobs}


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


class _Cursor:
    """Counts characters, of which a token may hold only a part."""

    def __init__(self, offset: int) -> None:
        self._offset, self._decoder = offset, codecs.getincrementaldecoder("utf-8")("replace")

    def offsets(self, entries: Iterable[pb.TokenLogprob]) -> list[int]:
        starts = []
        for entry in entries:
            starts.append(self._offset)
            self._offset += len(self._decoder.decode(entry.bytes))
        return starts


def _chat_entry(entry: pb.TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}


def _alternatives(entry: pb.TokenLogprob) -> dict[str, float] | None:
    """With the token itself. Of tokens that are spelt alike, the likeliest stands."""
    if not entry.HasField("logprob"):
        return None
    found: dict[str, float] = {}
    for each in (*entry.top, entry):
        found.setdefault(each.token, each.logprob)
    return found
