"""Who may call what: API keys, and the certificate for TLS."""

import enum
import hashlib
import hmac
import os
import ssl
from collections.abc import Iterable

from octavo_common.errors import FatalError
from octavo_common.options import environment_name
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError


class Scope(enum.Enum):
    API = "--api-key"
    ADMIN = "--admin-key"
    EITHER = "--api-key or --admin-key"


class Keys:
    def __init__(self, config: SchedulerConfig) -> None:
        api, admin = _digests(config.api_key, Scope.API), _digests(config.admin_key, Scope.ADMIN)
        if set(api) & set(admin):
            raise FatalError("an --admin-key must differ from every --api-key")
        # None is an open scope. API keys alone lock the admin scope, since callers must not use it.
        self._accepted = {
            Scope.API: api or None,
            Scope.ADMIN: admin if api or admin else None,
            Scope.EITHER: api + admin if api else None,
        }

    def check(self, scope: Scope, authorization: str) -> None:
        if (accepted := self._accepted[scope]) is None:
            return
        scheme, _, key = authorization.partition(" ")
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, each) for each in accepted]  # all, for even timing
        if scheme.lower() != "bearer" or not any(matches):
            message = f"send a key from the server's {scope.value} as `authorization: Bearer KEY`"
            raise RequestError(Reason.BAD_KEY, message)


def check_certificate(config: SchedulerConfig) -> None:
    """Here, because gRPC would report a bad one only as a port that it cannot bind."""
    if bool(config.ssl_certfile) != bool(config.ssl_keyfile):
        raise FatalError("give both --ssl-certfile and --ssl-keyfile, or neither")
    if config.ssl_certfile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        except OSError as error:
            raise FatalError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {error}"
            ) from error


def _digests(values: Iterable[str] | None, scope: Scope) -> list[bytes]:
    keys = [key.strip() for value in values or () for key in value.split(",")]
    # An empty variable would count as unset, and so leave the door open.
    variable = environment_name(f"{scope.name}_key")
    if (values or variable in os.environ) and not any(keys):
        raise FatalError(f"{scope.value} ({variable}) is empty")
    return [_digest(key) for key in keys if key]


def _digest(key: str) -> bytes:
    """Digests have one length, so a comparison does not reveal a key's."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
