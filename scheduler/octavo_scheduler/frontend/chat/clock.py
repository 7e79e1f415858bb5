"""Makes a template print a given time, not the present, so that a prompt can be reproduced.

transformers gives a template its own `strftime_now`, and passes it only JSON data. So each call
with a literal format becomes a look-up in a variable. Any other call still reads the real clock.
"""

import re
from collections.abc import Mapping
from datetime import datetime

_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_VARIABLE = "octavo_times"


class Clock:
    """A template's sources with `strftime_now` calls replaced, and the variable that they read."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._formats: list[str] = []
        self.sources = {name: _CALL.sub(self._look_up, text) for name, text in sources.items()}

    def variables(self, now: datetime) -> dict[str, list[str]]:
        return {_VARIABLE: [now.strftime(each) for each in self._formats]}

    def _look_up(self, call: re.Match[str]) -> str:
        self._formats.append(call[2])
        return f"{_VARIABLE}[{len(self._formats) - 1}]"
