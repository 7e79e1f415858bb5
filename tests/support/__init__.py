"""What the tests share."""

import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support.servers", "tests.support.simulation")
os.environ["OCTAVO_DEVICE"] = "cpu"  # on a GPU machine too, but for the tests of triton
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
