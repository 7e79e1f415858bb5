"""Words such as `/no_think`, which a template takes from a message and obeys.

A template finds a switch by searching the text, and so would also cut `/think` out of a URL.
"""

import re

from octavo_scheduler.frontend.text.escaping import BREAK

_REMOVED = re.compile(r"""\.replace\(\s*["'](/\w+)["']""")


class Switches:
    """One template's switches."""

    def __init__(self, source: str) -> None:
        words = "|".join(sorted(set(_REMOVED.findall(source)))) or "(?!)"
        self._alone = re.compile(rf"(?<![\w/<])(?:{words})(?![\w/-])")
        self._any = re.compile(f"(?P<alone>{self._alone.pattern})|{words}")

    def escaped(self, text: str) -> str:
        """Escapes each switch that is part of a longer word, so that the template ignores it."""
        return self._any.sub(lambda m: m["alone"] or f"/{BREAK}{m[0][1:]}", text)

    def found_in(self, text: str) -> str:
        return "".join(f" {each}" for each in dict.fromkeys(self._alone.findall(text)))
