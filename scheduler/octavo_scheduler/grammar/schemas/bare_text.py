"""The grammar of a string that is written with no quotes and no escapes, as XML calls have it."""

from dataclasses import replace

from octavo_scheduler.grammar.schemas import strings, terms
from octavo_scheduler.grammar.schemas.errors import SchemaError
from octavo_scheduler.grammar.schemas.patterns import any_text
from octavo_scheduler.grammar.schemas.reader import Reader
from octavo_scheduler.grammar.schemas.shapes import String
from octavo_scheduler.grammar.schemas.solver import Solver
from octavo_scheduler.json_values import Json


def bare_to_lark(frame: str, schema: Json, reference: str, is_lenient: bool) -> str:
    """Completes the grammar `frame` by defining STRING as any string that fits the subschema.

    Exclusions are ignored, so a strict caller must not pass a subschema that has any.
    """
    shapes = Solver(is_lenient).shapes(Reader(schema, is_lenient).read(reference))
    own = [replace(shape, excluded=()) for shape in shapes if isinstance(shape, String)]
    if not (own or is_lenient):
        raise SchemaError("no value that satisfies it can be written")
    each = [strings.content_term(shape, is_bare=True) for shape in own] or [any_text(True)]
    return f"{frame}\nSTRING: {terms.union(*each)}"
