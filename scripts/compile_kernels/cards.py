"""Stands in for a card that is not there: each launch compiles its kernel, and runs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from octavo_kernels.triton import card
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.checks.suite import CheckSuite

CARDS = {
    80: Card("A100", 80, 108, 163 << 10),
    89: Card("L40S", 89, 142, 99 << 10),
    90: Card("H100", 90, 132, 227 << 10),
    100: Card("B200", 100, 148, 227 << 10),
}


@contextmanager
def compiling_for(arch: int) -> Iterator[dict[str, CompiledKernel]]:
    """Yields a dict of compiled kernels by hash. It fills as back ends made in here launch them."""
    kernels = {}
    launch = triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,  # Triton keeps a target for each device
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )

    def compile_only(function, *arguments, **settings):
        kernel = launch(function, *arguments, **settings | {"warmup": True})
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(card, "open_card", return_value=CARDS[arch]),
        mock.patch.multiple(CheckSuite, add_linear=mock.DEFAULT, add_experts=mock.DEFAULT),
    ):
        yield kernels


def backend_for(
    dtype: torch.dtype, kv_dtype: torch.dtype | None = None, *, deterministic: bool = False
) -> TritonBackend:
    """For use within `compiling_for`."""
    return TritonBackend(torch.device("cpu"), dtype, kv_dtype or dtype, deterministic)
