"""A request's tool."""

import re
from typing import NamedTuple

from octavo_scheduler.grammar.schemas.keywords import restricting
from octavo_scheduler.json_values import Json

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    definition: Json  # as a template takes it
    parameters: Json | None
    strict: bool

    @property
    def schema(self) -> Json:
        """The schema of the arguments. A tool with no parameters takes no arguments."""
        schema: Json = (self.parameters or {}) | {"type": "object"}
        lists_none = not self.parameters or schema.get("properties") == {}
        if lists_none and restricting(schema).keys() <= {"type", "properties"}:
            schema["additionalProperties"] = False
        return schema
