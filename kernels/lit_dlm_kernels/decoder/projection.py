"""Linear layers that take one input, with their biases and adapters, through Triton or cuBLAS."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm_kernels.decoder.matmul import Matrices, multiply
from lit_dlm_kernels.decoder.options import Options
from lit_dlm_kernels.decoder.parts import add_parts
from lit_dlm_kernels.sizes import cdiv

#: Who multiplies. cuBLAS chooses its kernel by the shape, so "cublas_blocks" always gives it `BLOCK_ROWS` tokens.
Matmuls = Literal["triton", "cublas", "cublas_blocks"]
BLOCK_ROWS = 256


class Adapters(NamedTuple):
    """LoRA: each weight W stands for W + scale · up · down."""

    downs: Sequence[Tensor]  # each [rank, inputs]
    ups: Sequence[Tensor]  # each [outputs, rank]
    scale: float


def round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] → integers, and an fp32 scale for each output that takes its largest weight to ±127."""
    scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


class Projection:
    """Up to three weights [outputs, inputs], which are read where they lie unless they are rounded to `int8`.

    Their outputs lie side by side. If `gated`, there are two, and the result is silu(gate) · up.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        options: Options,
        *,
        bias: Tensor | None = None,
        adapters: Adapters | None = None,
        gated: bool = False,
        int8: bool = False,
    ) -> None:
        self.options, self.adapters, self.gated, self.dtype = options, adapters, gated, weights[0].dtype
        weights, scales = [weight.contiguous() for weight in weights], None
        if int8:
            rounded = [round_to_int8(weight) for weight in weights]
            weights, scales = [integers for integers, _ in rounded], torch.cat([scale for _, scale in rounded])
        # The adapters' share has to be added before the gate.
        self.matrices = Matrices.of(weights, options, scales=scales, bias=bias, gated=gated and adapters is None)
        self._adapter_matrices = [Matrices.of(half, options) for half in adapters[:2]] if adapters else []

    def __call__(self, x: Tensor, matmuls: Matmuls, dtype: torch.dtype) -> Tensor:
        """[tokens, inputs] → [tokens, outputs] in `dtype`."""
        parts = self.parts(x, matmuls)
        needs_gate = self.gated and not (matmuls == "triton" and self.matrices.shape.gated)
        if len(parts) == 1 and not needs_gate:
            return parts[0].to(dtype)
        return add_parts(parts, dtype, self.options, gated=needs_gate)

    def parts(self, x: Tensor, matmuls: Matmuls) -> Tensor:
        """[parts, tokens, outputs], for a kernel that adds them up as it reads them."""
        if matmuls != "triton":
            return self._through_cublas(x, BLOCK_ROWS if matmuls == "cublas_blocks" else len(x))[None]
        if self.adapters is None:
            return multiply(x, self.matrices, self.matrices.empty_output(x), self.options)
        down, up = self._adapter_matrices
        out = multiply(x, self.matrices, self.matrices.empty_output(x, spare_parts=up.splits), self.options)
        low_rank = multiply(x, down, down.empty_output(x), self.options)
        low_rank = add_parts(low_rank, x.dtype, self.options, scale=self.adapters.scale)
        return multiply(low_rank, up, out, self.options, first_part=self.matrices.splits)

    def weight(self, index: int) -> Tensor:
        """One of the weights in 16 bits: itself, or a temporary copy of what its integers stand for."""
        weight, scales = self.matrices.weights[index], self.matrices.scales
        if scales is None:
            return weight
        own_scales = scales.split(self.matrices.shape.outputs)[index]
        return torch.mul(weight, own_scales[:, None], out=torch.empty_like(weight, dtype=self.dtype))

    def _through_cublas(self, x: Tensor, rows: int) -> Tensor:
        tokens, outputs, bias = len(x), self.matrices.shape.outputs, self.matrices.bias
        blocks = list(x.split(rows))
        if tokens % rows:
            blocks[-1] = F.pad(blocks[-1], (0, 0, 0, -tokens % rows))
        out = x.new_empty(cdiv(tokens, rows) * rows, sum(outputs))
        for index, columns in enumerate(out.split(outputs, dim=1)):
            weight = self.weight(index)
            for block, target in zip(blocks, columns.split(rows), strict=True):
                if bias is None:
                    torch.mm(block, weight.T, out=target)
                else:
                    torch.addmm(bias.split(outputs)[index], block, weight.T, out=target)
                if self.adapters is not None:
                    downs, ups, scale = self.adapters
                    target.addmm_(block @ downs[index].T, ups[index].T, alpha=scale)
        return out[:tokens]
