"""JSON as Python holds it."""

import json
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]


def finite_value(text: str, is_cut_off: bool = False) -> Any:
    """Parses a value that can be written again. Raises ValueError, as for 1e999."""
    value = from_json(text, allow_inf_nan=False, allow_partial=is_cut_off)
    json.dumps(value, allow_nan=False)
    return value
