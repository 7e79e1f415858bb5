"""A front end's entry point. Its one argument from the scheduler is `Setup`."""

import os
import sys

import uvloop

from octavo_common import children
from octavo_common.processes import follow_parent

follow_parent()
# transformers imports torch wherever it finds it, which costs seconds and 200 MB.
sys.modules["torch"] = None  # type: ignore[assignment]
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

from octavo_scheduler.frontend.main import run  # noqa: E402

pipe, (setup,) = children.connect()
uvloop.run(run(pipe.socket, setup))
