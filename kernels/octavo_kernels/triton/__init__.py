"""The GPU back end."""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default changes between releases
