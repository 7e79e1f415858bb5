"""Turns our answers into the objects and chunks of OpenAI's two completion routes."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.http.openai import logprobs
from octavo_scheduler.frontend.http.openai.logprobs import TextOffsets
from octavo_scheduler.frontend.http.openai.readings import Model, readings_of
from octavo_scheduler.frontend.http.openai.requests import CompletionCall
from octavo_scheduler.frontend.http.reply.json_pieces import JsonList
from octavo_scheduler.frontend.http.reply.writer import Event, Totals, Writer
from octavo_scheduler.frontend.output.joining import joined_calls
from octavo_scheduler.json_values import Json

# The fields of our `Usage` that go among the details of the output's tokens.
OUTPUT_DETAILS = ("reasoning_tokens", "draft_tokens", "accepted_draft_tokens")
_PROMPT_FIELDS = ("prompt_logprobs", "prompt_token_ids")
_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_new_lists: Callable[[], dict[str, JsonList]] = partial(defaultdict, JsonList)


@dataclass(slots=True)
class _Content:
    """What a choice has gained since it was last taken, or what a prompt adds to its choices."""

    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[pb.ToolCall] = field(default_factory=list)
    logprobs: dict[str, JsonList] = field(default_factory=_new_lists)
    extras: dict[str, JsonList] = field(default_factory=_new_lists)  # vLLM's fields
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class _ChoicesWriter(Writer[CompletionCall]):
    """Collects messages into OpenAI's choices, which are numbered across a call's prompts.

    A stream takes each choice as soon as it has grown, and a whole reply takes them at the end.
    """

    def __init__(
        self, call: CompletionCall, answers: Sequence[Totals], model: Model, head: Json
    ) -> None:
        super().__init__(call, answers)
        self._readings = readings_of(answers, model)
        self._vocabulary = self._readings[0].vocabulary
        # As in vLLM, hidden reasoning cannot be read from the logprobs or the ids either.
        self._shows_tokens = not self._readings[0].hides_reasoning
        self._shows_ids = self._shows_tokens and call.requests[0].return_token_ids
        self._head = head | {"created": int(time.time())}
        self._contents: dict[int, _Content] = defaultdict(_Content)
        self._prompts: dict[int, _Content] = defaultdict(_Content)  # encoded once for all choices

    def add(self, prompt: int, message: pb.StreamGenerateResponse) -> None:
        if message.prompt_token_ids:
            self._prompts[prompt].extras["prompt_token_ids"].extend(message.prompt_token_ids[:])
        if (top := self._call.prompt_logprobs) is not None:
            entries = [
                logprobs.prompt_entry(entry, top, self._vocabulary.spelling)
                for entry in message.prompt_logprobs
            ]
            self._prompts[prompt].extras["prompt_logprobs"].extend(entries)
        for choice in message.choices[:]:  # protobuf's own iteration ends by raising IndexError
            index = prompt * self._call.n + choice.index
            self._add_choice(prompt, index, choice)
            content = self._contents[index]
            content.texts.append(choice.text)
            content.finish_reason = _REASONS.get(choice.finish_reason)
            if choice.matched_stop:
                content.stop_reason = self._stop_reason(choice)
            if self._shows_ids:
                content.extras["token_ids"].extend(choice.token_ids[:])

    def whole(self) -> Json:
        return self._envelope(self._take_choices(), self._fingerprint) | {"usage": self._usage()}

    def events(self, prompt: int, message: pb.StreamGenerateResponse) -> Iterator[Event]:
        self.add(prompt, message)
        options = self._call.stream_options
        usage = self._usage() if options.continuous_usage_stats else None
        for choice in self._opening_choices() + self._take_choices():
            chunk = self._envelope([choice], message.fingerprint)
            yield Event(chunk | {"usage": usage} if options.include_usage else chunk)

    def last_events(self) -> Iterator[Event]:
        if self._call.stream_options.include_usage:
            yield Event(self._envelope([], self._fingerprint) | {"usage": self._usage()})
        yield Event("[DONE]")

    def error_events(self, error: RequestError) -> Iterator[Event]:
        yield Event(http_errors.body(error))

    def _envelope(self, choices: list[Json], fingerprint: str) -> Json:
        """A reply or a chunk, around its choices."""
        return {**self._head, "system_fingerprint": fingerprint, "choices": choices}

    def _opening_choices(self) -> list[Json]:
        """The choices of any chunks that are owed before a stream's first token."""
        return []

    def _take_choices(self) -> list[Json]:
        """Each choice that has grown, with what it has gained."""
        choices = [
            {"index": index, "finish_reason": content.finish_reason}
            | ({"stop_reason": content.stop_reason} if content.finish_reason else {})
            | self._nulls("token_ids")
            | self._fields(content)
            | content.extras
            for index, content in sorted(self._contents.items())
        ]
        self._contents.clear()
        return choices

    def _nulls(self, *names: str) -> Json:
        """vLLM's fields, for a whole reply: the openai package has no attribute for a missing one.

        A stream leaves them out, as vLLM's does, since its readers test whether they are there.
        """
        return {} if self._call.stream else dict.fromkeys(names)

    def _logprobs_of(self, choice: pb.Choice) -> tuple[list[pb.TokenLogprob], int]:
        """The choice's entries, and how many alternatives to show beside each."""
        if requested := self._call.requests[0].logprob_token_ids:
            return list(logprobs.with_own_token_first(choice.logprobs)), 1 + len(requested)
        return list(choice.logprobs), self._call.logprobs or 0

    def _stop_reason(self, choice: pb.Choice) -> str | int | None:
        """vLLM's field: the request's own stop string or stop token that ended the choice."""
        stopping = self._call.requests[0].stopping
        if choice.matched_stop in stopping.stop:
            return choice.matched_stop
        return next(
            (each for each in choice.token_ids[-1:] if each in stopping.stop_token_ids), None
        )

    def _usage(self) -> Json:
        counts = [answer.usage for answer in self._answers]
        prompt = sum(each.prompt_tokens for each in counts)
        completion = sum(each.completion_tokens for each in counts)
        details = {name: sum(getattr(each, name) for each in counts) for name in OUTPUT_DETAILS}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in counts)},
            "completion_tokens_details": details,
        }

    @abstractmethod
    def _add_choice(self, prompt: int, index: int, choice: pb.Choice) -> None:
        """Adds all but the choice's own text, ids and finish reason to its content."""

    @abstractmethod
    def _fields(self, content: _Content) -> Json:
        """A choice's text and logprobs, as this route names them."""


class ChatWriter(_ChoicesWriter):
    """The format of /v1/chat/completions."""

    def __init__(self, call: CompletionCall, answers: Sequence[Totals], model: Model) -> None:
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        head = {"id": f"chatcmpl-{answers[0].id}", "object": kind, "model": answers[0].model_name}
        super().__init__(call, answers, model, head)
        self._unopened = range(call.n)

    def _envelope(self, choices: list[Json], fingerprint: str) -> Json:
        envelope = super()._envelope(choices, fingerprint) | self._nulls(*_PROMPT_FIELDS)
        return envelope | self._prompts.pop(0).extras if self._prompts else envelope

    def _opening_choices(self) -> list[Json]:
        # Roles get chunks of their own, or OpenAI's client counts the first logprobs twice.
        unopened, self._unopened = self._unopened, range(0)
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "finish_reason": None, "delta": delta, "logprobs": None}
            for index in unopened
        ]

    def _take_choices(self) -> list[Json]:
        """A finish reason never shares a chunk with a call.

        OpenAI's client would not report that a call is done, if the call began in that chunk.
        """
        choices = super()._take_choices()
        for choice in choices[:]:
            if choice["finish_reason"] and "tool_calls" in choice.get("delta", ()):
                ending = {name: choice.pop(name) for name in ("finish_reason", "stop_reason")}
                choice["finish_reason"] = None
                choices.append({"index": choice["index"], "delta": {}, "logprobs": None} | ending)
        return choices

    def _add_choice(self, prompt: int, index: int, choice: pb.Choice) -> None:
        content = self._contents[index]
        content.reasoning += choice.reasoning
        content.calls += choice.tool_calls[:]
        if self._call.logprobs is not None and self._shows_tokens:
            content.logprobs["content"].extend(logprobs.chat_entries(*self._logprobs_of(choice)))

    def _fields(self, content: _Content) -> Json:
        said = {"content": "".join(content.texts)} | self._nulls("reasoning_content", "reasoning")
        if content.reasoning:  # clients read one name or the other
            said |= {"reasoning_content": content.reasoning, "reasoning": content.reasoning}
        if content.calls:
            said["content"] = said["content"] or None
            said["tool_calls"] = list(map(self._tool_call, joined_calls(content.calls)))
        entries = content.logprobs or None
        if self._call.stream:
            return {"delta": said, "logprobs": entries}
        return {"message": said | {"role": "assistant"}, "logprobs": entries}

    def _tool_call(self, call: pb.ToolCall) -> Json:
        place = {"index": call.index} if self._call.stream else {}
        if not call.name:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}


class CompletionWriter(_ChoicesWriter):
    """The format of /v1/completions. With `echo`, each choice starts with its prompt."""

    def __init__(self, call: CompletionCall, answers: Sequence[Totals], model: Model) -> None:
        head = {
            "id": f"cmpl-{answers[0].id}",
            "object": "text_completion",
            "model": answers[0].model_name,
        }
        super().__init__(call, answers, model, head)
        # By prompt: the offsets of a text's tokens that are not yet written, or those of ids.
        self._text_offsets = [iter(reading.offsets) for reading in self._readings]
        self._id_offsets: dict[int, TextOffsets] = defaultdict(
            lambda: TextOffsets(0, self._vocabulary.spelled_bytes_of)
        )
        self._offsets: dict[int, TextOffsets] = {}  # by choice, once it has begun

    def add(self, prompt: int, message: pb.StreamGenerateResponse) -> None:
        if self._call.echo and self._call.logprobs is not None and message.prompt_logprobs:
            entries = list(message.prompt_logprobs)
            if self._readings[prompt].offsets:
                offsets = list(islice(self._text_offsets[prompt], len(entries)))
            else:
                offsets = list(self._id_offsets[prompt].of(entries))
            lists = self._prompts[prompt].logprobs
            logprobs.add_completion_entries(lists, entries, offsets, self._call.logprobs)
        super().add(prompt, message)

    def _add_choice(self, prompt: int, index: int, choice: pb.Choice) -> None:
        content = self._contents[index]
        if index not in self._offsets:
            start = self._prompts[prompt]
            start.texts = start.texts or [self._echo_text(prompt)]
            content.texts += start.texts
            content.extras |= start.extras
            for name, items in start.logprobs.items():
                content.logprobs[name].encoded += items.encoded
            shows_special = self._readings[prompt].keeps_special_tokens
            vocabulary = self._vocabulary
            bytes_of = vocabulary.spelled_bytes_of if shows_special else vocabulary.bytes_of
            self._offsets[index] = TextOffsets(len(start.texts[0]), bytes_of)
        if self._call.logprobs is not None:
            entries, top = self._logprobs_of(choice)
            offsets = self._offsets[index].of(entries)
            logprobs.add_completion_entries(content.logprobs, entries, offsets, top)

    def _fields(self, content: _Content) -> Json:
        entries = None if self._call.logprobs is None else content.logprobs
        return {"text": "".join(content.texts), "logprobs": entries} | self._nulls(*_PROMPT_FIELDS)

    def _echo_text(self, prompt: int) -> str:
        if not self._call.echo:
            return ""
        reading = self._readings[prompt]
        as_sent = "" if reading.is_truncated else self._call.requests[prompt].prompt
        return as_sent or self._vocabulary.text_of(reading.ids)
