"""OpenAI's response formats, which both the HTTP API and a batch's lines may hold."""

from typing import Any


def described(schema: Any, description: Any) -> Any:
    """The format's schema, with the format's description before the schema's own."""
    if not (description and isinstance(schema, dict)):
        return schema
    own = schema.get("description")
    is_new = own and own != description
    return schema | {"description": f"{description} {own}" if is_new else description}
