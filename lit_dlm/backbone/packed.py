"""Matrix products for the few rows of a decoding step on the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many weights, a call into oneDNN costs more than its layout saves.
SMALLEST_PACKED = 2**17
TYPICAL_ROWS = 16


def can_pack() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


class PackedLinear:
    """x Wᵀ + b without gradients. `F.linear` rearranges W on every call of 2–32 rows; this does so once."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.packed = weight.numel() >= SMALLEST_PACKED and can_pack()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS) if self.packed else weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed and x.numel():
            return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        if self.packed:
            return x.new_empty(*x.shape[:-1], self.weight.shape[0])
        return F.linear(x, self.weight, self.bias)
