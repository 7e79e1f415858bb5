"""Octavo, an LLM serving engine. This package is what a user touches: commands and launcher."""

import os

os.environ.setdefault(
    "GRPC_VERBOSITY", "NONE"
)  # its C core prints raw lines for errors that we report
