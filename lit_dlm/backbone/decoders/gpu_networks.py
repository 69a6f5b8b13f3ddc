"""A method's own fp32 network, with its large matmuls in 16 bits."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_dlm.backbone.decoders.base import Network
from lit_dlm_kernels.decoder import Options
from lit_dlm_kernels.decoder.projection import Matmuls, Projection

# Weights. Reading fewer takes less time than the launches that convert the input and add up the parts.
SMALLEST_COPIED = 2**20
FP16_HEADROOM = 2.0**15


def with_16_bit_matmuls(network: Network, dtype: torch.dtype, matmuls: Matmuls, options: Options) -> Network:
    """A copy of the tree of modules, which shares their parameters and buffers."""

    def convert(module: nn.Module | None) -> Any:
        if module is None:
            return None
        if isinstance(module, nn.Linear) and module.weight.numel() >= SMALLEST_COPIED:
            return HalfLinear(module, dtype, matmuls, options)
        twin = copy.copy(module)
        twin._parameters, twin._buffers = module._parameters.copy(), module._buffers.copy()
        twin._modules = {name: convert(child) for name, child in module._modules.items()}
        return twin

    return convert(network)


class HalfLinear(nn.Module):
    """[..., inputs] → [..., outputs] in fp32, from a 16-bit copy of a layer's weight. It has no backward pass."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, matmuls: Matmuls, options: Options) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias
        self.matmuls: Matmuls = matmuls
        self.projection = Projection([linear.weight.detach().to(dtype)], options)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        if self.projection.dtype == torch.float16:
            # A row that would overflow is scaled down, and its result up again.
            scales = (rows.float().abs().amax(-1, keepdim=True) / FP16_HEADROOM).clamp(min=1)
            out = self._multiply(rows / scales) * scales
        else:
            out = self._multiply(rows)
        return (out if self.bias is None else out + self.bias).view(*x.shape[:-1], self.out_features)

    def _multiply(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.projection.dtype)
        if torch.compiler.is_compiling() or not len(rows):
            return F.linear(rows, self.projection.weight(0)).float()
        with torch.cuda.device_of(rows):
            return self.projection(rows, self.matmuls, torch.float32)
