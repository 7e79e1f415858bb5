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
    """Which keys a call accepts. The values are for error messages."""

    API = "--api-key"
    ADMIN = "--admin-key"
    EITHER = "--api-key or --admin-key"


class Keys:
    """The server's API keys and admin keys."""

    def __init__(self, config: SchedulerConfig) -> None:
        api = _digests(config.api_key, Scope.API)
        admin = _digests(config.admin_key, Scope.ADMIN)
        if set(api) & set(admin):
            raise FatalError("an --admin-key must differ from every --api-key")
        # None means that no key is needed. With only API keys set, nobody has the admin scope.
        self._accepted = {
            Scope.API: api or None,
            Scope.ADMIN: admin if api or admin else None,
            Scope.EITHER: api + admin if api else None,
        }

    def check(self, scope: Scope, authorization: str, api_key: str | None = None) -> None:
        """Raises unless the `authorization` header, or `x-api-key`, holds a key of that scope."""
        if (accepted := self._accepted[scope]) is None:
            return
        scheme, _, key = authorization.partition(" ")
        sent = [key if scheme.lower() == "bearer" else None, api_key]
        offered = [_digest(each.strip()) for each in sent if each is not None]
        # All are compared, for even timing.
        if sum(hmac.compare_digest(one, other) for one in offered for other in accepted):
            return
        if not accepted:
            message = "the server has --api-key but no --admin-key, so nobody can reach this"
        elif not offered:
            message = f"send a key from the server's {scope.value} as `authorization: Bearer KEY`"
        else:
            message = f"the key is not one of the server's {scope.value}"
        raise RequestError(Reason.BAD_KEY, message)


def check_certificate(config: SchedulerConfig) -> None:
    """Checks the TLS files. gRPC would report a bad one only as a port that it cannot bind."""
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
    # An empty variable would count as unset, and so leave the server open.
    variable = environment_name(f"{scope.name}_key")
    if (values or variable in os.environ) and not any(keys):
        raise FatalError(f"{scope.value} ({variable}) is empty")
    return [_digest(key) for key in keys if key]


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, so that the time taken does not reveal their length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
