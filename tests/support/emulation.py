"""Makes Triton's interpreter behave more as a GPU does. Run as a module, it is such a worker."""

import os
import sys
from contextlib import ExitStack, nullcontext
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from octavo import cli
from octavo_kernels.triton.backend import TritonBackend
from octavo_worker.startup import self_check
from tests.support.quick_interpreter import hasten

_WAIT_FOR_THE_DEVICE = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


def ordered_dot(builder, a, b, sums, *options):
    """Adds 16 inputs at a time, as tensor cores do.

    The interpreter multiplies with BLAS, which rounds by the tile's shape and a row's place in it.
    """
    total = sums.data
    left, right = (_float64(each) for each in (a, b))
    for start in range(0, len(right), 16):
        total = (total + left[:, start : start + 16] @ right[start : start + 16]).astype(
            total.dtype
        )
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _float64(handle):
    if handle.dtype.is_fp8():  # which numpy holds as bytes
        return torch.from_numpy(handle.data.copy()).view(torch.float8_e4m3fn).double().numpy()
    return np.ascontiguousarray(handle.data, np.float64)


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operator, _types, arguments=(), settings=None):
        assert operator.overloadpacket.__name__ not in _WAIT_FOR_THE_DEVICE, operator
        result = operator(*arguments, **settings or {})
        if "empty" in operator.overloadpacket.__name__:  # no kernel fills it, yet it may index
            result.zero_()

        def again():
            fresh = operator(*arguments, **settings or {})
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._calls.append(again)
        return result


def capture(_backend, run):
    """As a CUDA graph does, it replays launches on the same memory, and runs none of the Python."""
    calls = []
    launch = interpreter.InterpretedFunction.run

    def record(kernel, *arguments, **settings):
        calls.append(lambda: launch(kernel, *arguments, **settings))

    with mock.patch.object(interpreter.InterpretedFunction, "run", record), _Recorder(calls):
        result = run()

    def replay():
        for call in calls:
            call()
        return result

    return replay


def emulate(patch):
    """`patch` is `setattr`, or monkeypatch's. With a GPU, nothing is changed."""
    if not torch.cuda.is_available():
        patch(interpreter.InterpreterBuilder, "create_dot", ordered_dot)
        patch(TritonBackend, "capture", capture)


def unchecked():
    """Leaves out a worker's check of itself in the interpreter, where it takes seconds."""
    patches = ExitStack()
    if not torch.cuda.is_available():
        for owner, name in ((TritonBackend, "check"), (self_check, "check_graphs")):
            patches.enter_context(mock.patch.object(owner, name, lambda *_: None))
    return patches


if __name__ == "__main__":
    hasten()
    emulate(setattr)
    del sys.argv[1:4]  # it is a prefix to `python -m octavo`
    with nullcontext() if os.environ.get("CHECKS_ITSELF") else unchecked():
        cli.main()
