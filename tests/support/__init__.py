"""What the tests share."""

import os

import pytest

# The tests fill every core, so a library's idle threads must not spin. Both are read on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import torch

HAS_GPU = torch.cuda.is_available()

pytest.register_assert_rewrite("tests.support.servers", "tests.support.simulation")
os.environ["OCTAVO_DEVICE"] = "cpu"  # on a GPU machine too, but for the tests of triton
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
