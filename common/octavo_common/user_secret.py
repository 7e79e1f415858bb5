"""The user's own secret: one private file, which all of a user's Octavo processes find.

It stands in for a link secret or an admin key that is not set, so a server needs no set-up and is
still closed to the host's other users.
"""

import hmac
import os
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from octavo_common.errors import FatalError

SHORTEST = 16
_PROOF_SECONDS = 60


def state_folder() -> Path:
    """Octavo's part of the user's state folder, as the XDG Base Directory Specification has it."""
    stated = Path(os.environ.get("XDG_STATE_HOME", ""))
    try:
        home = Path.home()
    except RuntimeError:  # the user has no home folder, so nothing can be written
        home = Path(os.devnull)
    return (stated if stated.is_absolute() else home / ".local/state") / "octavo"


def path() -> Path:
    return state_folder() / "secret"


def create(file: Path) -> None:
    """Writes a random secret, unless the file exists. If several callers race, only one writes."""
    if file.exists():
        return
    with tempfile.NamedTemporaryFile("w", dir=file.parent, prefix=f".{file.name}.") as draft:
        draft.write(secrets.token_urlsafe(32))
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, file)


def get() -> str:
    """Returns the secret, and creates it if needed. Raises FatalError if it is unusable."""
    file = path()
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        create(file)
        mode, secret = file.stat().st_mode, file.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not text")
        raise FatalError(f"cannot keep a secret in {file} (XDG_STATE_HOME): {cause}") from error
    if mode & 0o077 or len(secret) < SHORTEST:
        raise FatalError(f"{file} is short, or open to other users: delete it to get a new secret")
    return secret


def proof(secret: str, method: str, made: int | None = None) -> str:
    """A key for one gRPC method and one minute, so a wrong server learns nothing lasting."""
    made = int(time.time()) if made is None else made
    return f"{made}.{hmac.new(secret.encode(), f'{method} {made}'.encode(), 'sha256').hexdigest()}"


def is_proof(key: str, secret: str, method: str) -> bool:
    made = key.partition(".")[0]
    is_fresh = made.isdecimal() and len(made) < 20 and abs(int(made) - time.time()) < _PROOF_SECONDS
    offered = key.encode(errors="replace")
    return is_fresh and hmac.compare_digest(offered, proof(secret, method, int(made)).encode())
