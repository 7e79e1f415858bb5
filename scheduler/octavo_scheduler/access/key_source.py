"""Makes the server's keys from its options, and again whenever `--keys-file` changes."""

import asyncio
import hmac
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import structlog

from octavo_common import sockets, user_secret, weights
from octavo_common.errors import FatalError
from octavo_scheduler.access import keys_file
from octavo_scheduler.access.keys import Keys, digest
from octavo_scheduler.access.keys_file import ListedKey
from octavo_scheduler.config import SchedulerConfig, keys_in
from octavo_scheduler.teams import Team

log = structlog.get_logger()

_POLL_SECONDS = 0.5


class KeySource:
    """Holds the keys that are in force. Raises FatalError if the initial keys are not valid."""

    def __init__(self, config: SchedulerConfig, link: sockets.LinkConfig) -> None:
        self._file = config.keys_file
        self._admin = frozenset(map(digest, keys_in(config.admin_key)))
        own_secret = cache(_own_secret)  # it may be wanted twice, or not at all
        self._own_secret = "" if self._admin else own_secret()
        self._from_flag: list[ListedKey] = []
        if api_keys := keys_in(config.api_key):
            # Schedulers that share a link secret give a key the same name.
            secret = sockets.stated_secret(link) or own_secret() or secrets.token_hex()
            self._from_flag = [ListedKey(k, _team_of(k, secret), "--api-key") for k in api_keys]
            names = ", ".join(each.team.name for each in self._from_flag)
            log.info("each --api-key is a team", teams=names)
        self._stamp = self._stamp_now()
        self.keys = self._read()

    async def watch(self, take: Callable[[Keys], None]) -> None:
        """Calls `take` with the new keys, once a changed file has stayed the same for one poll."""
        last_seen = self._stamp
        while self._file:
            await asyncio.sleep(_POLL_SECONDS)
            if (stamp := self._stamp_now()) == last_seen != self._stamp:
                self._stamp = stamp
                try:
                    self.keys = await asyncio.to_thread(self._read)
                except FatalError as error:
                    log.error("keys file refused", reason=f"{error}; the last good one stays")
                    self.keys = replace(self.keys, file_error=str(error))
                else:
                    log.info("keys file read again", keys=len(self.keys.teams or ()))
                take(self.keys)
            last_seen = stamp

    def _stamp_now(self) -> weights.Stamp:
        return weights.stamp([self._file] if self._file else [])

    def _read(self) -> Keys:
        from_file = keys_file.read(self._file) if self._file else []
        teams: dict[bytes, Team] = {}
        for key, team, place in self._from_flag + from_file:
            if digest(key) in self._admin:
                raise FatalError(f"{place}: an --admin-key must differ from every API key")
            if teams.setdefault(digest(key), team).name != team.name:
                raise FatalError(f"{place}: another team has this key too")
        return Keys(teams if teams or self._file else None, self._admin, self._own_secret)


def _team_of(key: str, secret: str) -> Team:
    """The team's name holds a keyed hash, so that a log gives no way to test guesses of a key."""
    message = b"team " + key.encode(errors="replace")
    return Team("key-" + hmac.new(secret.encode(), message, "sha256").hexdigest()[:12])


def _own_secret() -> str:
    """Empty if the user has no secret, as in a read-only home. An empty secret admits nobody."""
    try:
        return user_secret.get()
    except FatalError as error:
        log.warning("this user has no secret", reason=str(error))
        return ""
