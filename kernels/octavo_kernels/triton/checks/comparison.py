"""Runs a kernel, and judges its result."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo_kernels.interface.backend import Backend, KernelMismatchError
from octavo_kernels.reference.backend import ReferenceBackend

# The error allowed in one value, as a share of its column's size. The root mean square of all the
# errors may be an eighth of that. On real weights, rounding errors reach about a quarter of either
# limit.
_TOLERANCES = {
    torch.float32: 2**-7,  # since the environment can make the reference multiply in TF32
    torch.float16: 2**-7,
    torch.bfloat16: 2**-4,
    torch.int8: 2**-4,
    torch.float8_e4m3fn: 2**-2,  # FP8 tensor cores keep about 14 bits at each step of a long sum
}


class Comparison:
    """A back end, beside the reference one in float32 on the same device."""

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self.backend = backend
        self.dtype = dtype
        self.reference = ReferenceBackend(backend.device, torch.float32, backend.kv_dtype)

    def random(self, *shape: int, seed: int = 0) -> Tensor:
        """Normally distributed values, in the activations' type. They depend only on the seed."""
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(self.backend.device, self.dtype)

    def ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.backend.device)

    def close(
        self,
        kernel: str,
        case: str,
        run: Callable[[], Tensor],
        expected: Tensor,
        rounded_to: torch.dtype | None = None,
        rows: Tensor | slice = slice(None),
    ) -> Tensor:
        """Returns the kernel's result, which must equal `expected` except for rounding.

        `rounded_to` is a type that the kernel uses besides the activations' type. `rows` says which
        of the expected rows the kernel computes. All the expected rows set each column's size,
        since a single value may be near 0 by chance.
        """
        tolerance = max(_TOLERANCES[each] for each in (self.dtype, rounded_to or self.dtype))
        # A value that would overflow the model's own type is not the kernel's fault, so ignore it.
        counts = expected.abs() < torch.finfo(self.dtype).max / 2
        sizes = torch.where(counts, expected, 0).abs()
        scale = sizes.amax(dim=0) + _root_mean_square(sizes) + torch.finfo(self.dtype).tiny
        expected, counts = expected[rows], counts[rows]

        def objection(actual: Tensor) -> str | None:
            errors = torch.where(counts, (actual - expected).abs() / scale, 0)
            if errors.max() <= tolerance and _root_mean_square(errors) <= tolerance / 8:
                return None
            return f"differs from the reference back end by up to {errors.max():.2%}"

        return self._judge(kernel, case, run, objection)

    def equal(self, kernel: str, case: str, run: Callable[[], Tensor], expected: Tensor) -> None:
        def objection(actual: Tensor) -> str | None:
            count = int((actual != expected).sum())
            return f"differs from the reference back end in {count} values" if count else None

        self._judge(kernel, case, run, objection)

    def invariant(self, kernel: str, case: str, alone: Tensor, in_batch: Tensor) -> None:
        """In deterministic mode, a row must have the same bits alone as in a batch."""
        if self.backend.is_batch_invariant and not has_same_bits(alone, in_batch):
            raise KernelMismatchError(kernel, "gives a row other bits in a batch than alone", case)

    def _judge(
        self,
        kernel: str,
        case: str,
        run: Callable[[], Tensor],
        objection: Callable[[Tensor], str | None],
    ) -> Tensor:
        if fault := objection(result := run()):
            raise KernelMismatchError(kernel, fault, case)
        replay = self.backend.capture(run)
        if replay is not run and (fault := objection(replay())):
            raise KernelMismatchError(kernel, fault, f"{case}, from a graph")
        return result


def has_same_bits(first: Tensor, second: Tensor) -> bool:
    """NaNs count as equal, since a card does not keep their payloads."""
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
