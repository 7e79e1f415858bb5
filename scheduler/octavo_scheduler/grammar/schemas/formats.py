"""The values of `format` that are enforced, as patterns. Any other is an annotation.

Each has only the values that both its RFC and Python read: no year 0, and no leap second.
"""

from typing import NamedTuple


class Pattern(NamedTuple):
    """What a string must match, and what it must not match if the keyword is negated."""

    narrow: str
    wide: str


_HEX = "[0-9a-fA-F]"

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"  # from 04 to 96
_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"


def _units(*letters: str) -> str:
    """One or more of those amounts, in order."""
    amounts = [rf"\d{{1,6}}{letter}" for letter in letters]
    options = (a + "".join(f"(?:{b})?" for b in amounts[i + 1 :]) for i, a in enumerate(amounts))
    return f"(?:{'|'.join(options)})"


_HOURS = "T" + _units("H", "M", r"(?:\.\d{1,9})?S")
_DURATION = f"P(?:{_units(*'YMD')}(?:{_HOURS})?|{_HOURS}|{_units('W')})"

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"


def _hextets(most: int) -> str:
    """Up to `most` colon-separated fields of an IPv6 address."""
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_hextets(count)}::{_hextets(7 - count)}" for count in range(8))
_IPV6 = f"(?:(?:{_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|{_SHORTENED}|::(?:ffff:)?{_IPV4})"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_DOMAIN = r"(?:[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*\.)+[a-zA-Z](?:-*[a-zA-Z0-9])+"


def _uri_text(delimiters: str) -> str:
    return rf"(?:[\w.~!$&'()*+,;={delimiters}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"(?:{_uri_text(':')}*@)?(?:\[{_IPV6}\]|{_uri_text('')}*)(?::\d{{0,5}})?"
_PATH = f"(?://{_AUTHORITY}(?:/{_uri_text(':@/')}*)?|/?(?:{_uri_text(':@')}{_uri_text(':@/')}*)?)"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(?:\?{_uri_text(':@/?')}*)?(?:#{_uri_text(':@/?')}*)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": (_DATE, r"\d{4}-\d\d-\d\d"),
    "time": (_TIME, r"\d\d:\d\d:.*"),
    "date-time": (f"{_DATE}T{_TIME}", r"\d{4}-\d\d-\d\d[Tt ].*"),
    "duration": (_DURATION, r"[+-]?P[\dT].*"),
    "email": (rf"{_WORD}(?:\.{_WORD})*@{_DOMAIN}", "(?s:.*@.*)"),
    "hostname": (rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*", r"[\w.-]+"),
    "ipv4": (_IPV4, r"\d+(?:\.\d+){3}"),
    "ipv6": (_IPV6, f"{_HEX}*:{_HEX}*:.*"),
    "uri": (_URI, "[a-zA-Z][a-zA-Z0-9+.-]*:.*"),
    "uuid": (_uuid(), _uuid()),
    # Pydantic's, which checks the version.
    **{f"uuid{version}": (_uuid(version, "[89abAB]"), _uuid()) for version in "1345678"},
}
FORMATS = {name: Pattern(f"^{narrow}$", f"^{wide}$") for name, (narrow, wide) in _FORMATS.items()}
