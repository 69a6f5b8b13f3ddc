"""Matrix products for decoding on the CPU, where few rows meet large weights that do not change."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_dlm.backbone.linear import has_few_rows, has_one_dnn, product
from lit_dlm_kernels.few_rows import few_rows_product

SMALLEST_PACKED = 2**17  # weights. Smaller ones stay in the processor's cache, and `F.linear` is best
TYPICAL_ROWS = 16
MOST_INT8_ROWS = 2  # with more, arithmetic and not memory is the limit


class FrozenLinear:
    """[N, in] → [N, out], without gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.is_large = weight.numel() >= SMALLEST_PACKED
        self.packs = self.is_large and has_one_dnn()
        self._slabs = weight.view(math.gcd(len(weight), torch.get_num_threads()), -1, weight.shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows == 1 and self.is_large:
            # BLAS streams a matrix at the speed of memory, but may use one thread. A batch gives each a slab.
            return self._add_bias(torch.bmm(self._slabs, x.T.expand(len(self._slabs), -1, -1)).view(1, -1))
        if has_few_rows(x, self.weight):
            return self._add_bias(few_rows_product(x, self.weight))
        return product(x, self._packed, self.bias) if rows and self.packs else F.linear(x, self.weight, self.bias)

    @cached_property
    def _packed(self) -> Tensor:
        """`F.linear` rearranges the weights on every call of several rows. This does so once."""
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROWS)

    def _add_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y.add_(self.bias)


class Int8Linear(FrozenLinear):
    """Weights rounded to 8 bits, with a scale for each output. Many rows meet the same weights in fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-30).bfloat16()
        self.integers = (weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        super().__init__(self.integers * self.scales[:, None].float(), bias)

    def __call__(self, x: Tensor) -> Tensor:
        # torch's kernel is vectorised for bf16 only, and reads whole vectors.
        if not 0 < x.shape[0] <= MOST_INT8_ROWS or x.shape[1] % 16:
            return super().__call__(x)
        return self._add_bias(torch._weight_int8pack_mm(x.bfloat16(), self.integers, self.scales).float())
