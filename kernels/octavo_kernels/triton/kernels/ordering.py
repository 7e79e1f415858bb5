"""Synchronisation: with the previous kernel, and among one kernel's programs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter has no assembly
_PREFETCH_BYTES = tl.constexpr(64)  # the bytes that one prefetch instruction is assumed to fetch


@triton.constexpr_function
def starts_early() -> bool:
    """Whether a kernel may start while the previous kernel still runs, as from sm_90 on."""
    return bool(IS_COMPILED and cuda_capability_geq(9))


@triton.jit
def await_previous_kernel() -> None:
    """Lets the next kernel start to launch, and waits for the writes of all earlier kernels.

    This is programmatic dependent launch. A kernel that is launched with `launch_pdl` must call
    this function before it reads or writes any memory.
    """
    if starts_early():
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(rows: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> None:
    """Starts to load the first `length` values of each row, up to TILE, into the L2 cache.

    A prefetch changes no value that any kernel reads, so a prefetch may come before the wait.
    """
    step: tl.constexpr = 8 * _PREFETCH_BYTES // rows.dtype.element_ty.primitive_bitwidth
    pointers = rows + tl.minimum(tl.arange(0, max(TILE // step, 1)) * step, length - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def await_tensor_cores() -> None:
    """Waits until sm_90's tensor cores have read all the operands that they take from registers.

    Triton leaves a loop's last product running, and the next iteration would overwrite its
    operands.
    """
    if IS_COMPILED:  # noqa: SIM102
        if cuda_capability_geq(9) and not cuda_capability_geq(10):
            code: tl.constexpr = "wgmma.wait_group.sync.aligned 0;"
            tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@triton.jit
def arrives_last(counter: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Whether all the other programs that share the counter have already stored their parts.

    The last program then joins the parts, which saves a launch. That program must read the parts
    from the L2 cache (`.cg`). The counter starts at 0, and is left at 0.
    """
    tl.debug_barrier()  # one thread announces the stores of all the program's threads
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == num_programs - 1
    tl.store(counter, 0, is_last)
    return is_last
