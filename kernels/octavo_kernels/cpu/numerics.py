"""Chooses the cpu back end's instruction set, arithmetic and data types."""

from dataclasses import dataclass

import torch

from octavo_kernels.cpu import _native
from octavo_kernels.interface.backend import BackendUnavailableError

_BFLOAT16_SETS = ("amx", "avx512_bf16")  # in float32, each is the same as avx512_vnni
# These add only integer instructions, whose sums are exact. So each has another set's bits.
_SAME_BITS = {"avx512_vnni": "avx512", "avx_vnni": "avx2", "arm_dotprod": "portable"}


@dataclass(frozen=True)
class Numerics:
    """The settings that decide a result's bits."""

    instruction_set: str
    compute_dtype: torch.dtype  # of the factors in a matrix product; sums are always float32
    dtype: torch.dtype | None  # of the weights; if None, each keeps the checkpoint's
    kv_dtype: torch.dtype  # attention computes in bfloat16 if this is bfloat16, and else in float32

    def __str__(self) -> str:
        """Settings that give the same bits get the same string, and so the same fingerprint."""
        weights = self.dtype or "as stored"
        text = f"compute {self.compute_dtype}, weights {weights}, cache {self.kv_dtype}"
        name = _SAME_BITS.get(self.instruction_set, self.instruction_set)
        return f"{name}, {text.replace('torch.', '')}"


def choose(
    stored_dtype: torch.dtype,
    *,
    instruction_set: str | None = None,
    compute_dtype: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    kv_dtype: torch.dtype | None = None,
) -> Numerics:
    """Fills in what is unset. Raises BackendUnavailableError for an impossible combination."""
    runnable = _native.instruction_sets()
    instruction_set = instruction_set or runnable[0]
    if instruction_set not in runnable:
        raise BackendUnavailableError(
            f"it can use {', '.join(runnable)} on this machine, but not {instruction_set}"
        )
    if compute_dtype is None:
        suits = (dtype or stored_dtype) == torch.bfloat16 and kv_dtype != torch.float32
        is_fast = _native.has_fast_bfloat16(instruction_set)
        compute_dtype = torch.bfloat16 if suits and is_fast else torch.float32

    if compute_dtype == torch.bfloat16:
        if dtype not in (None, torch.bfloat16):
            raise BackendUnavailableError(
                "--compute-dtype bfloat16 needs bfloat16 weights: leave --dtype unset"
            )
        return Numerics(instruction_set, compute_dtype, torch.bfloat16, kv_dtype or torch.bfloat16)
    if kv_dtype == torch.bfloat16:
        raise BackendUnavailableError(
            "it computes in float32 here, and so its KV cache is int8, float16 or float32: "
            "a bfloat16 cache needs --compute-dtype bfloat16"
        )
    if instruction_set in _BFLOAT16_SETS:
        instruction_set = next(name for name in runnable if name not in _BFLOAT16_SETS)
    return Numerics(instruction_set, compute_dtype, dtype, kv_dtype or torch.float16)
