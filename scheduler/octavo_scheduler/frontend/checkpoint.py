"""A stream's checkpoint: what a server needs to resume, besides the request and the tokens.

A checkpoint is not signed: the tokens that come with it are limited and billed as a prompt's are.
A checkpoint may reach a later release, so add a field only with a default.
"""

from array import array
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, NaiveDatetime

_Label = Annotated[str, Field(max_length=1024, pattern=r"^[\w+-]*$")]


class Checkpoint(BaseModel, frozen=True):
    """Callers get it as JSON, and must treat it as opaque."""

    id: _Label  # of the call that began the answer
    arrived: FiniteFloat  # when that call came, in Unix time
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)]  # as it was fitted
    prompt: _Label  # a digest of its ids
    settings: _Label  # a digest of the settings that depend on the server's defaults
    max_model_len: Annotated[int, Field(ge=1)]
    local_time: NaiveDatetime  # at which the template was rendered
    weights: _Label
    fingerprint: _Label


class Delivered(NamedTuple):
    """What a broken stream had delivered."""

    checkpoint: Checkpoint
    tokens: list["array[int]"]  # for each choice
