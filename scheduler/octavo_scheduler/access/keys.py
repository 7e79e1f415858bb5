"""The keys that are in force, and the check of a call against them."""

import enum
import hashlib
from dataclasses import dataclass, field

from octavo_common import user_secret
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.teams import ANYONE, Team

_NEEDS_OWN_SECRET = (
    "the server has no --admin-key, so only its own user may do this: "
    "run the command as that user on the server's host, or give the server an --admin-key"
)


class Scope(enum.Enum):
    """What a call does, which decides the key that it needs."""

    API = enum.auto()
    STATUS = enum.auto()  # the admin service's reads, and /metrics
    CHANGE = enum.auto()  # the admin service's changes
    ANY = enum.auto()  # reflection, for which any key of the server's will do


@dataclass(frozen=True)
class Keys:
    """The server's keys, by their digests. The scheduler sends its front ends each new set."""

    teams: dict[bytes, Team] | None = None  # None if the API needs no key
    admin: frozenset[bytes] = frozenset()
    own_secret: str = field(default="", repr=False)  # the user's; it applies if `admin` is empty
    file_error: str = ""  # why the current keys file was refused, if it was

    def check(self, scope: Scope, route: str, authorization: str, api_key: str = "") -> Team:
        """The caller's team. Raises unless `authorization` or `x-api-key` has a key for `scope`."""
        scheme, _, bearer = authorization.partition(" ")
        sent = [key.strip() for key in (bearer * (scheme.lower() == "bearer"), api_key) if key]
        if scope in (Scope.API, Scope.ANY):
            if self.teams is None:
                return ANYONE
            for key in sent:
                if team := self.teams.get(digest(key)):
                    return team
        if scope is Scope.STATUS and self.teams is None and not self.admin:
            return ANYONE
        if scope is not Scope.API and any(self._is_admin(key, route) for key in sent):
            return ANYONE
        raise RequestError(Reason.BAD_KEY, self._refusal(scope, has_sent=bool(sent)))

    def _is_admin(self, key: str, route: str) -> bool:
        if self.admin or not (secret := self.own_secret):
            return digest(key) in self.admin
        return digest(key) == digest(secret) or user_secret.is_proof(key, secret, route)

    def _refusal(self, scope: Scope, *, has_sent: bool) -> str:
        is_admin = scope in (Scope.STATUS, Scope.CHANGE)
        if is_admin and not self.admin:
            return _NEEDS_OWN_SECRET
        source = "--admin-key" if is_admin else "--api-key or --keys-file"
        if has_sent:
            return f"the key is not one of the server's {source}"
        return f"send a key from the server's {source} as `authorization: Bearer KEY`"


def digest(key: str) -> bytes:
    """Keys are compared by their digests, so that timing reveals nothing about a key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
