"""Follows references in a caller's JSON Schema, which is yet to be checked."""

from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable

from octavo_scheduler.json_values import Json


def target(reference: str, root: Json) -> Any:
    """The subschema that a `$ref` leads to by its path, or None."""
    if reference.partition("/")[0] != "#":
        return None
    resolver = Registry().resolver_with_root(Specification.OPAQUE.create_resource(root))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # the last two: a path through a scalar
        return None
