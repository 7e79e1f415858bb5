"""The properties of a card that kernel launches depend on."""

import ctypes
from typing import NamedTuple

import torch
import triton

from octavo_kernels.interface.backend import BackendUnavailableError

REGISTERS_PER_SM = 64 << 10
MAX_REGISTERS = 255  # of a thread
RESERVED_SHARED_BYTES = 1 << 10  # CUDA's own, for each program


class Card(NamedTuple):
    """A kind of GPU, or Triton's interpreter."""

    name: str
    arch: int  # 90 for sm_90
    num_sms: int
    shared_bytes: int  # the most that one program may have
    driver: int = 0  # the CUDA version of its driver, such as 13000

    @property
    def is_interpreter(self) -> bool:
        return self == INTERPRETER

    @property
    def has_float8(self) -> bool:
        return self.arch >= 89

    @property
    def multiplies_from_shared_memory(self) -> bool:
        """Whether the tensor cores can read operands from shared memory, as well as registers."""
        return self.arch // 10 in (9, 10)

    @property
    def early_launch(self) -> dict[str, bool]:
        """The launch option for a kernel that calls `await_previous_kernel`."""
        return {"launch_pdl": self.arch >= 90}


INTERPRETER = Card("interpreter", 90, 3, 227 << 10)  # few SMs, but enough that contexts are split


def open_card(device: torch.device) -> Card:
    """Checks that the kernels can run on the device, and selects the device."""
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    if device.type != "cuda":
        raise BackendUnavailableError(
            "it needs a CUDA device, or TRITON_INTERPRET=1 to run slowly without one"
        )
    card = torch.cuda.get_device_properties(device)
    if card.major < 8:
        raise BackendUnavailableError(f"{card.name} is older than sm_80: use --backend reference")
    torch.cuda.set_device(device.index or 0)  # Triton launches on the current device
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    arch = 10 * card.major + card.minor
    return Card(card.name, arch, card.multi_processor_count, shared_bytes, driver.value)
