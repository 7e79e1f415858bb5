"""Makes a caller's JSON Schema a part of a grammar."""

from typing import Any

from octavo_scheduler.errors import invalid
from octavo_scheduler.grammar.messages import IS_LENIENT, SCHEMA

Json = dict[str, Any]


def grammar_part(field: str, schema: object, *, lenient: bool = False) -> Json:
    """If `lenient`, each keyword that cannot be enforced is dropped, and not refused.

    The grammar's own process compiles the part, once, and under limits on time and memory.
    """
    if not isinstance(schema, dict):
        if not (lenient or isinstance(schema, bool)):
            raise invalid(field, "a schema must be an object")
        schema = {"allOf": [schema]}
    return {SCHEMA: schema, IS_LENIENT: lenient}
