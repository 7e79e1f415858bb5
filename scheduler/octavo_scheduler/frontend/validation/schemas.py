"""What the front end does with a caller's JSON Schema, which it leaves to be checked later."""

from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable

from octavo_scheduler.errors import invalid
from octavo_scheduler.grammar.messages import SCHEMA

Json = dict[str, Any]


def grammar_part(
    field: str, schema: object, *, lenient: bool = False, one_line: bool = False
) -> Json:
    """If `lenient`, each keyword that cannot be enforced is dropped, and not refused.

    The grammar's own process compiles the part, once, and under limits on time and memory.
    """
    if not isinstance(schema, dict):
        if not (lenient or isinstance(schema, bool)):
            raise invalid(field, "a schema must be an object")
        schema = {"allOf": [schema]}
    return {SCHEMA: {"schema": schema, "is_lenient": lenient, "is_one_line": one_line}}


def target(reference: str, root: Json) -> Any:
    """The subschema that a `$ref` leads to by its path, or None."""
    if reference.partition("/")[0] != "#":
        return None
    resolver = Registry().resolver_with_root(Specification.OPAQUE.create_resource(root))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # the last two: a path through a plain value
        return None
