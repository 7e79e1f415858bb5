"""A Lark grammar that is being written."""

import re
from collections import defaultdict

from octavo_scheduler.grammar.schemas.terms import Term

_RULE = re.compile(r"\br\d+\b")


class Rules:
    """Names rules and terminals, and leaves out the rules that no text can finish.

    llguidance would let an answer begin such a rule, and fail it later.
    """

    def __init__(self) -> None:
        self.alternatives: dict[str, list[str]] = {}
        self._parametric: set[str] = set()
        self._terminals: dict[Term, str] = {}

    def add(self, *alternatives: str, is_parametric: bool = False) -> str:
        """A new rule's name. More alternatives may be added later."""
        name = f"r{len(self.alternatives)}"
        self.alternatives[name] = list(alternatives)
        if is_parametric:
            self._parametric.add(name)
        return name

    def terminal(self, term: Term) -> str:
        return self._terminals.setdefault(term, f"T{len(self._terminals)}")

    def parts_of(self, name: str) -> list[str]:
        return _RULE.findall(" ".join(self.alternatives[name]))

    def productive(self) -> dict[str, list[str]]:
        """The rules that some text finishes, each with those of its alternatives."""
        missing: dict[tuple[str, str], set[str]] = {}
        waiting = defaultdict(list)
        for name, alternatives in self.alternatives.items():
            for text in dict.fromkeys(alternatives):
                missing[name, text] = set(_RULE.findall(text))
                for part in missing[name, text]:
                    waiting[part].append((name, text))
        found: dict[str, list[str]] = {}
        ready = [key for key, parts in missing.items() if not parts]
        while ready:
            name, text = ready.pop()
            found.setdefault(name, []).append(text)
            for key in waiting.pop(name, []):
                missing[key].remove(name)
                if not missing[key]:
                    ready.append(key)
        return found

    def text(self, start: str, rules: dict[str, list[str]]) -> str:
        lines = [f"start: {start}"]
        for name, alternatives in rules.items():
            parameter = "::_" if name in self._parametric else ""
            lines.append(f"{name}{parameter}: {' | '.join(alternatives)}")
        return "\n".join([*lines, *(f"{name}: {term}" for term, name in self._terminals.items())])
