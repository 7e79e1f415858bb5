"""A Lark grammar that is being written."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from octavo_scheduler.grammar.schemas.terms import Term

MAX_MEMBERS = 64  # that may come in any order, since a rule's parameter has a bit for each

_RULE = re.compile(r"\br\d+\b")


class Member(NamedTuple):
    """An expression for an item, or for a key and its value."""

    expression: str
    is_required: bool = False


def any_order(
    one: str,
    rest: str,
    members: Sequence[Member],
    separator: str = "",
    other: str = "",
    counts: tuple[int, int] = (1, MAX_MEMBERS),
) -> dict[str, list[str]]:
    """The alternatives of two rules, in which `one::0x0` matches one or more distinct members.

    `other` may repeat and is not counted, so `counts` cannot be used with `other` or with required
    members. The parameter has a bit for each member that has come. Required ones have the low bits.
    """
    firsts, laters = [f"{other} {rest}::_"] * bool(other), ['""']
    if num_required := sum(member.is_required for member in members):
        laters[0] += f" %if is_ones([0:{num_required}])"
    elif counts[0] > 1:
        laters[0] += f" %if bit_count_gt(_, {counts[0] - 1})"
    # Each member has its own separator, so that none is written unless a member can follow.
    laters += [f"{separator} {each}" for each in firsts]
    for bit, (expression, _) in enumerate(sorted(members, key=lambda each: not each.is_required)):
        firsts.append(f"{expression} {rest}::set_bit({bit})")
        is_allowed = f"and(bit_clear({bit}), bit_count_le(_, {counts[1] - 1}))"
        laters.append(f"{separator} {firsts[-1]} %if {is_allowed}")
    return {one: firsts, rest: laters}


class Rules:
    """Names rules and terminals, and leaves out the rules that no text can finish.

    Otherwise llguidance would let an answer enter such a rule, and fail the answer later.
    """

    def __init__(self) -> None:
        self.alternatives: dict[str, list[str]] = {}
        self._parametric: set[str] = set()
        self._needs: dict[str, list[str]] = {}  # rules without which a parametric one cannot finish
        self._terminals: dict[Term, str] = {}

    def add(self, *alternatives: str) -> str:
        """Adds a rule, and returns its name. More alternatives may be added later."""
        name = f"r{len(self.alternatives)}"
        self.alternatives[name] = list(alternatives)
        return name

    def in_any_order(
        self, members: Sequence[Member], other: str = "", counts: tuple[int, int] = (1, MAX_MEMBERS)
    ) -> str:
        """An expression for one or more members, with commas. Every required member must appear."""
        one, rest = self.add(), self.add()
        self._parametric |= {one, rest}
        self.alternatives |= any_order(one, rest, members, "COMMA", other, counts)
        self._needs[one] = _RULE.findall(" ".join(text for text, needed in members if needed))
        return f"{one}::0x0"

    def terminal(self, term: Term) -> str:
        return self._terminals.setdefault(term, f"T{len(self._terminals)}")

    def parts_of(self, name: str) -> list[str]:
        return self._needs.get(name) or _RULE.findall(" ".join(self.alternatives[name]))

    def productive(self) -> dict[str, list[str]]:
        """The rules that some text can finish, each with only its alternatives that can finish."""
        missing: dict[tuple[str, str], set[str]] = {}
        waiting = defaultdict(list)
        for name, alternatives in self.alternatives.items():
            for text in dict.fromkeys(alternatives):
                missing[name, text] = {*_RULE.findall(text), *self._needs.get(name, ())}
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
