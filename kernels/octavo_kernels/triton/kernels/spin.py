"""Watches the card's clock, which keeps running while the card serves another process."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

_LONGEST_TICK = tl.constexpr(50_000)  # nanoseconds; the clock of any card is finer


@triton.jit
def lost_share(output: tl.tensor, nanos: int) -> None:
    """Spins for `nanos`, and writes the share of that time for which the program was stopped."""
    began = globaltimer()
    last = began
    lost = began * 0
    while last - began < nanos:
        now = globaltimer()
        lost += tl.where(now - last > _LONGEST_TICK, now - last, 0)
        last = now
    tl.store(output, lost.to(tl.float32) / (last - began).to(tl.float32))
