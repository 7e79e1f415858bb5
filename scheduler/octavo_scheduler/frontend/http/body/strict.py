"""Parses a request's JSON strictly, and names all that it does not support in one error."""

import re
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from octavo_common import slips
from octavo_scheduler.errors import Reason, RequestError

Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Ids = Annotated[list[Annotated[Int, Field(strict=True)]], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]

_MAX_FAULTS = 20
_MAX_UNKNOWN_KEYS = 256  # in one body, since the search for a slip is slow
_SLIP = "slip"  # the type of a fault
_TEXT_PARTS = (
    "must be a string, or a list of parts that are text: images and audio are not supported"
)
_UNION_MEMBER = re.compile(r"str|.*\[.*|[A-Z].*")  # as pydantic names one in a fault's place
_UNION_ERRORS = {
    "prompt": "must be a string, a list of token ids, or a list of either",
    "stop": "must be a string or a list of strings",
    "content": _TEXT_PARTS,
    "output": _TEXT_PARTS,
    "tool_choice": 'must be "auto", "none", "required", a function, or allowed_tools',
    "guided_json": "must be a JSON Schema, as an object or as text",
    "json": "must be a JSON Schema, as an object or as text",
}


class Strict(BaseModel):
    """An object that refuses unknown fields, since ignoring one could change the answer."""

    model_config = ConfigDict(extra="forbid")
    ignored: ClassVar[set[str]] = set()  # fields that cannot change an answer
    settled: ClassVar[dict[str, list[Any]]] = {}  # fields that change nothing at these values

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, data: Any, info: ValidationInfo) -> Any:
        """Drops fields that ask for nothing, such as any null, or [] in an unknown field."""
        if not isinstance(data, dict):
            return data
        known = _keys_of(cls)
        kept = {name: data[name] for name in known if data.get(name) is not None}
        most = len(kept) + _MAX_FAULTS  # pydantic builds an error for each unknown key
        for name, value in data.items():
            is_idle = name in cls.ignored or value in (None, [], *cls.settled.get(name, ()))
            if not (is_idle or name in kept) and cls._refuses(name, info):
                kept[name] = value
                if len(kept) == most:
                    break
        return kept

    @classmethod
    def _refuses(cls, unknown_key: str, info: ValidationInfo) -> bool:
        return True


class Lenient(Strict):
    """An object such as a message, in which applications keep keys of their own."""

    unsupported: ClassVar[set[str]] = set()  # keys whose values the model would have to see

    @classmethod
    def _refuses(cls, unknown_key: str, info: ValidationInfo) -> bool:
        seen: set[str] = set() if info.context is None else info.context
        seen.add(unknown_key)
        if len(seen) > _MAX_UNKNOWN_KEYS:
            raise ValueError(f"passes the limit of {_MAX_UNKNOWN_KEYS} different unknown keys")
        if meant := slips.meant(unknown_key, _keys_of(cls)):
            context = {"key": unknown_key, "meant": meant}
            raise PydanticCustomError(_SLIP, "is not supported; did you mean {meant}?", context)
        return unknown_key in cls.unsupported


@cache
def _keys_of(kind: type[BaseModel]) -> tuple[str, ...]:
    return tuple(field.alias or name for name, field in kind.model_fields.items())


S = TypeVar("S", bound=Strict)


def parse(kind: type[S], data: bytes) -> S:
    """Parses a body, or raises an error that names its faults, the most telling first."""
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"), context=set())
    except ValidationError as error:
        found = error.errors(include_url=False, include_input=False)
    # An unsupported field comes first, since it explains the faults beside it.
    found.sort(key=lambda each: (each["type"] != "extra_forbidden", len(each["loc"])))
    faults: dict[str, RequestError] = {}
    for each in map(_error_of, found[: 5 * _MAX_FAULTS]):
        faults.setdefault(each.field, each)
    first, *others = list(faults.values())[:_MAX_FAULTS]
    raise RequestError(first.reason, "; ".join([first.message, *map(str, others)]), first.field)


def _error_of(fault: Any) -> RequestError:
    path = [str(part)[:100] for part in fault["loc"]]
    for depth, name in enumerate(path, 1):
        if name in _UNION_ERRORS and _UNION_MEMBER.fullmatch("".join(path[depth : depth + 1])):
            return RequestError(Reason.INVALID_FIELD, _UNION_ERRORS[name], ".".join(path[:depth]))
    if fault["type"] == "extra_forbidden":
        return RequestError(Reason.UNKNOWN_FIELD, "is not supported", ".".join(path))
    if fault["type"] == _SLIP:
        return RequestError(
            Reason.UNKNOWN_FIELD, fault["msg"], ".".join([*path, fault["ctx"]["key"]])
        )
    message = fault["msg"].removeprefix("Value error, ")[:300]
    return RequestError(
        Reason.INVALID_FIELD, message if path else f"the body: {message}", ".".join(path)
    )
