"""The messages between the scheduler and one grammar's process. A pipe carries them.

<- the process's id, as `PID`, from the fork server
the grammar's text ->   <- Result   then, again and again:   Advance ->   <- Advanced
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A grammar's process is killed if it passes one of these.
MAX_COMPILE_SECONDS = 2  # of processor time, so that the server's load does not count
MAX_MASK_SECONDS = 1
MAX_MEMORY_BYTES = 1 << 30

# A grammar's text is llguidance's JSON, whose parts may have these keys of our own.
LARK_OR_GBNF = "lark_or_gbnf"  # a caller's grammar; converting it to Lark can take seconds
SCHEMA = "schema"  # the arguments of `schemas.writer.to_lark`, for a caller's JSON Schema
BARE_TEXT = "bare_text"  # the arguments of `schemas.bare_text.bare_to_lark`
PREFILL = "prefill"  # top level: the start of the text, which is already in the prompt
TOOL = "tool"  # the name of the tool whose arguments the part is for
TOOLS = "tools"  # top level: by tool, further arguments that all of the tool's parts share

MISFIT = "the tokens to resume from do not fit it"

PID = struct.Struct("<i")

ChoiceKey = tuple[str, int]  # (request id, choice)
Run = Sequence[int]  # a sampled token, or all that a broken stream had delivered


class TokenizerSpec(NamedTuple):
    """All that llguidance needs to know of the tokenizer."""

    json: str  # as in tokenizer.json
    vocab_size: int
    control_ids: frozenset[int]  # tokens that spell no text: a grammar allows one only by its id
    end_id: int | None


class Continuation(NamedTuple):
    """What a grammar allows next: any forced tokens, and then a mask."""

    forced: tuple[int, ...]
    mask: bytes  # a bit for each token, as in worker.proto; without the end token
    can_end: bool  # whether the text is a whole match after the forced tokens


Result = Continuation | str  # a string says why the grammar has failed


@dataclass
class Advance:
    """Sends some choices' sampled tokens. An unknown choice starts at the grammar's start."""

    tokens: dict[ChoiceKey, list[Run]] = field(default_factory=dict)
    released: list[ChoiceKey] = field(default_factory=list)


@dataclass
class Advanced:
    """What may follow each of those choices' last token."""

    results: dict[ChoiceKey, Result]
    seconds: float  # of processor time
