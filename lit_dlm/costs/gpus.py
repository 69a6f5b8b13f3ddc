"""The GPUs whose peak speeds we know."""

import re
from typing import NamedTuple

import torch

from lit_dlm.costs.work import Work


class GPU(NamedTuple):
    """The makers' figures: dense bf16 with fp32 accumulation, and fp32 without tensor cores."""

    bf16_teraflops: float
    fp32_teraflops: float
    memory_gib: float

    def seconds_at_peak(self, work: Work, *, all_fp32: bool) -> float:
        total = work.flops + work.repeated_flops
        in_fp32 = total if all_fp32 else work.fp32_flops
        return ((total - in_fp32) / self.bf16_teraflops + in_fp32 / self.fp32_teraflops) / 1e12


GPUS = {
    "B200": GPU(2250, 75, 180),
    "H200": GPU(989, 67, 140),
    "H200-NVL": GPU(835, 60, 140),
    "H100": GPU(989, 67, 80),
    "H100-NVL": GPU(835, 60, 94),
    "H100-PCIe": GPU(756, 51, 80),
    "H800": GPU(989, 67, 80),
    "H800-PCIe": GPU(756, 51, 80),
    "A100": GPU(312, 19.5, 80),
    "A100-40GB": GPU(312, 19.5, 40),
    "L40S": GPU(362, 91.6, 45),
    "L4": GPU(121, 30.3, 22.5),
    "A10": GPU(125, 31.2, 22.5),
    "RTX-5090": GPU(209.5, 104.8, 32),
    "RTX-4090": GPU(165, 82.6, 24),
    "RTX-3090": GPU(71, 35.6, 24),
}
# Words that make another product of a known name, or a slice of one.
VARIANTS = {"laptop", "ti", "d", "mig"}


def gpu_of(device: torch.device) -> GPU | None:
    return gpu_named(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def gpu_named(device_name: str) -> GPU | None:
    """From CUDA's name for a device, such as `NVIDIA A100-SXM4-40GB`."""
    words = _words(device_name)
    matches = [name for name in GPUS if _words(name) <= words]
    return GPUS[max(matches, key=len)] if matches and not words & VARIANTS else None


def _words(name: str) -> set[str]:
    return set(re.split(r"[ -]", name.lower()))
