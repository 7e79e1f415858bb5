"""Unions that are discriminated by a `type` field, so that an error names only one member."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Union

from pydantic import Discriminator, Tag


def by_type(
    members: Mapping[str, Any],
    *,
    default: str = "",
    member_of: Callable[[str], str] = str,
    hint: str = "",
) -> Any:
    """`member_of` maps a type to its member's name. An object with no type gets `default`.

    `hint` ends the error for an unknown type.
    """

    def tag_of(value: Any) -> str | None:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return member_of(str(kind or default))

    tagged = tuple(Annotated[member, Tag(name)] for name, member in members.items())
    named = [name for name in members if not name.startswith("(")]
    message = f"its type is not supported; it must be one of {', '.join(named)}{hint}"
    return Annotated[
        Union[tagged],  # noqa: UP007 (the members are not known until now)
        Discriminator(tag_of, custom_error_type="unknown_type", custom_error_message=message),
    ]
