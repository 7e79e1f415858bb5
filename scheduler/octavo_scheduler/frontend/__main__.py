"""The scheduler starts a front end with this module, and its end of the channel as the argument."""

import asyncio
import os
import socket
import sys

from octavo_common.processes import follow_parent

follow_parent()
# transformers imports torch wherever it finds it, which costs seconds and 200 MB.
sys.modules["torch"] = None  # type: ignore[assignment]
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from octavo_scheduler.frontend.main import run  # noqa: E402

asyncio.run(run(socket.socket(fileno=int(sys.argv[1]))))
