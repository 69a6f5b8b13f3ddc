# mypy: allow-untyped-defs, allow-incomplete-defs
"""What all launches share.

With OVERLAP a kernel starts while the one before it still runs. Every program must `wait`, and may touch only the
model's parameters before it does.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lit_dlm_kernels.decoder.options import Options


def launch_settings(options: Options) -> dict[str, Any]:
    # Left free to fuse multiplies and adds, the compiler might round differently for each size of tile.
    return {"OVERLAP": options.overlap, "launch_pdl": options.overlap, "enable_fp_fusion": False}


def aligned(x: Tensor) -> Tensor:
    """Contiguous and at a multiple of 16 bytes, since Triton would compile another kernel for any other address."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


@triton.jit
def wait(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
