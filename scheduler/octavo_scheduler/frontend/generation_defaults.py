"""What generation_config.json says of an answer's length, its end, and the tokens to leave out."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from octavo_scheduler.errors import invalid

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Text = Annotated[str, Field(min_length=1)]
_Word = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class GenerationDefaults(BaseModel, frozen=True):
    """The settings beside the sampling defaults, under transformers' names."""

    max_new_tokens: Annotated[_Count, Field(gt=0)] | None = None
    min_new_tokens: _Count = 0
    stop_strings: Annotated[tuple[_Text, ...], BeforeValidator(_listed)] = ()
    suppress_tokens: tuple[NonNegativeInt, ...] = ()
    begin_suppress_tokens: tuple[NonNegativeInt, ...] = ()  # only as an answer's first token
    bad_words_ids: tuple[_Word, ...] = ()

    @classmethod
    def of(cls, generation_config: Mapping[str, Any]) -> Self:
        """Raises a RequestError that names a bad setting."""
        stated = {name: value for name, value in generation_config.items() if value is not None}
        try:
            return cls.model_validate(stated)
        except ValidationError as error:
            fault = error.errors()[0]
            message = f"cannot have {fault['input']!r}: {fault['msg'].lower()}"
            raise invalid(str(fault["loc"][0]), message) from error
