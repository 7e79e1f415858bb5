"""Makes Triton's interpreter behave more as a GPU does. Run as a module, it is such a worker."""

import sys
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from octavo import cli
from octavo_kernels.triton.backend import TritonBackend

_dot = interpreter.InterpreterBuilder.create_dot
_WAIT_FOR_THE_DEVICE = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}


def ordered_dot(builder, a, b, sums, *options):
    """The interpreter multiplies with BLAS, which may round a row by its place in the tile."""
    if a.dtype.is_fp8():  # which numpy holds as bytes
        return _dot(builder, a, b, sums, *options)
    product = np.einsum("ik,kj->ij", a.data, b.data, dtype=sums.data.dtype)
    return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operator, _types, arguments=(), settings=None):
        assert operator.overloadpacket.__name__ not in _WAIT_FOR_THE_DEVICE, operator
        result = operator(*arguments, **settings or {})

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


if __name__ == "__main__":
    emulate(setattr)
    del sys.argv[1:4]  # it is a prefix to `python -m octavo`
    cli.main()
