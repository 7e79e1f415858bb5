"""Logs why TLS handshakes fail on the gRPC port, which gRPC tells only to standard error."""

import os
import re
import sys
import threading

from octavo_common import logs

_GRPC_LINE = re.compile(r"[IWE]\d{4} ")
_FAILURE = re.compile(r"Handshake failed with error .*OPENSSL_internal:(\w+)")
_PLAIN_TEXT = ("WRONG_VERSION_NUMBER", "HTTP_REQUEST")


def start() -> None:
    """Call it before gRPC is imported. It leaves a user's own GRPC_VERBOSITY alone."""
    if os.environ.get("GRPC_VERBOSITY", "NONE") != "NONE":
        return
    os.environ["GRPC_VERBOSITY"] = "INFO"
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(writer)
    threading.Thread(target=_read, args=(reader,), daemon=True).start()


def _read(descriptor: int) -> None:
    throttle = logs.Throttle(seconds=600)  # such a caller tries again and again
    for line in os.fdopen(descriptor, errors="replace"):
        if failure := _FAILURE.search(line):
            is_plain = failure[1] in _PLAIN_TEXT
            reason = "the gRPC port has TLS, and the caller sent plain text"
            throttle.warning("a TLS handshake failed", reason if is_plain else failure[1])
        elif not _GRPC_LINE.match(line):
            sys.stderr.write(line)
