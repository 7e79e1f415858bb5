"""Describes the host, and launches one kernel, so that a fault of the host's is reported once."""

import platform
import sys

import numpy
import torch
import transformers
import triton
import triton.language as tl


@triton.jit
def store_one(target):
    tl.store(target, 1)


versions = [f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers, numpy)]
print(f"Python {platform.python_version()}", *versions, sep=", ")
if torch.cuda.is_available():
    print(torch.cuda.get_device_properties(0))
elif "--rehearse" not in sys.argv:
    sys.exit("torch finds no GPU. --rehearse runs it all on the CPU, in Triton's interpreter.")
try:
    store_one[(1,)](torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu"))
except Exception as error:
    needs = "It needs gcc, Python's headers, and a TRITON_CACHE_DIR that it can write to."
    sys.exit(f"Triton cannot launch a kernel: {error}\n{needs}")
