"""Logprobs, in each of the forms that the routes give them."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from copy import copy

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.frontend.http.reply.json_pieces import JsonList
from octavo_scheduler.json_values import Json


def chat_entries(entries: Iterable[pb.TokenLogprob], top: int) -> list[Json]:
    """The entries in the form of /v1/chat/completions and /v1/responses."""

    def one(entry: pb.TokenLogprob) -> Json:
        return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}

    return [one(entry) | {"top_logprobs": list(map(one, entry.top[:top]))} for entry in entries]


def with_own_token_first(entries: Iterable[pb.TokenLogprob]) -> Iterator[pb.TokenLogprob]:
    """vLLM's alternatives for `logprob_token_ids`: the chosen token, and then the requested."""
    for entry in entries:
        own = pb.TokenLogprob(
            token_id=entry.token_id, token=entry.token, bytes=entry.bytes, logprob=entry.logprob
        )
        others = [each for each in entry.top if each.token_id != entry.token_id]
        own.top.extend([copy(own), *others])
        yield own


def prompt_entry(entry: pb.TokenLogprob, top: int, spelling: Callable[[int], str]) -> Json | None:
    """vLLM's form for a prompt's token, by id. Its rank is known only if it is among the best."""
    if not entry.HasField("logprob"):
        return None
    ranks = {each.token_id: rank for rank, each in enumerate(entry.top, 1)}
    return {
        str(each.token_id): {
            "logprob": each.logprob,
            "rank": ranks.get(each.token_id),
            "decoded_token": spelling(each.token_id),
        }
        for each in (entry, *entry.top[:top])
    }


class TextOffsets:
    """Gives each token's offset in the text, in characters. A token may hold part of one."""

    def __init__(self, start: int, bytes_of: Callable[[int], bytes]) -> None:
        self._offset = start
        self._bytes_of = bytes_of
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, entries: Iterable[pb.TokenLogprob]) -> Iterator[int]:
        for entry in entries:
            held = self._decoder.getstate()[0]
            data = self._bytes_of(entry.token_id)
            if held and data and not 0x80 <= data[0] < 0xC0:  # the held character is never finished
                self._offset += len(self._decoder.decode(b"", True))
            yield self._offset
            self._offset += len(self._decoder.decode(data))


def add_completion_entries(
    lists: dict[str, JsonList], entries: list[pb.TokenLogprob], offsets: Iterable[int], top: int
) -> None:
    """Extends the four lists of /v1/completions."""
    lists["tokens"].extend(list(map(_key, entries)))
    lists["token_logprobs"].extend([e.logprob if e.HasField("logprob") else None for e in entries])
    lists["top_logprobs"].extend([_alternatives(entry, top) for entry in entries])
    lists["text_offset"].extend(list(offsets))


def _key(entry: pb.TokenLogprob) -> str:
    """The token's spelling. As at OpenAI, a token with part of a character shows its bytes."""
    if "\ufffd" in entry.token and entry.token.encode() != entry.bytes:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.bytes)
    return entry.token


def _alternatives(entry: pb.TokenLogprob, top: int) -> dict[str, float] | None:
    """The likeliest tokens and the chosen one. A clash of spellings falls back on an id."""
    if not entry.HasField("logprob"):
        return None
    owners = {_key(entry): entry.token_id}
    found = {}
    for each in (*entry.top[:top], entry):
        is_owner = owners.setdefault(key := _key(each), each.token_id) == each.token_id
        found[key if is_owner else f"token_id:{each.token_id}"] = each.logprob
    return found
