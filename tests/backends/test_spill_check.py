"""`make check-spills` must be able to see a spill, on each architecture."""

import shutil
import subprocess

import pytest

from scripts import check_spills

KERNEL = """
using Vec = float __attribute__((vector_size(16)));
void kernel(const Vec* in, int n, Vec* out) {
  Vec sums[SUMS];
  _Pragma("GCC unroll 64") for (int i = 0; i < SUMS; ++i) sums[i] = out[i];
  for (int k = 0; k < n; ++k, in += SUMS) {
    _Pragma(UNROLL) for (int i = 0; i < SUMS; ++i) sums[i] = in[i] * in[0] + sums[i];
  }
  _Pragma("GCC unroll 64") for (int i = 0; i < SUMS; ++i) out[i] = sums[i];
}
"""


@pytest.mark.parametrize("architecture", [check_spills.X86, check_spills.ARM], ids=["x86", "arm"])
@pytest.mark.parametrize(
    ("sums", "unroll", "spills"),
    [(8, 64, False), (48, 64, True), (8, 1, True)],
    ids=["fits", "too many sums", "not unrolled"],
)
def test_the_check_finds_spills(tmp_path, architecture, sums, unroll, spills):
    if not (compiler := shutil.which(f"{architecture.tool_prefix}g++")):
        pytest.skip("needs that architecture's compiler")
    file = tmp_path / "kernel.o"
    flags = ["-O2", f"-DSUMS={sums}", f'-DUNROLL="GCC unroll {unroll}"', "-xc++", "-c"]
    subprocess.run([compiler, *flags, "-", "-o", file], input=KERNEL, text=True, check=True)
    ((_, code),) = check_spills.functions(architecture, file)
    (loop,) = check_spills.inner_loops(architecture, code)
    assert bool(check_spills.spills(architecture, loop)) == spills
