"""The CPU's decoder where there is no C compiler: the same pass in torch's operators, on fp32 weights."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm.backbone.decoders.cpu_weights import CpuWeights
from lit_dlm.backbone.layout import Layout
from lit_dlm_kernels.cpu import Architecture, Layer, Matrix

MOST_INT8_ROWS = 2  # with more, torch's int8 kernel is slower than its fp32 one


class TorchDecoder(Decoder):
    runs_modules = False

    def __init__(self, transformer: PreTrainedModel, weights: CpuWeights) -> None:
        super().__init__(transformer)
        self._weights, self._head = weights, _linear(weights.head)
        self._layers = [_Layer(index, layer, weights.architecture) for index, layer in enumerate(weights.layers)]

    def __call__(self, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None) -> Tensor:
        architecture, positions = self._weights.architecture, layout.positions
        cos, sin = (table[0, :, None] for table in self.transformer.model.rotary_emb(hidden, positions[None]))
        half = architecture.head_dim // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        query_scale = 1 + architecture.sharpening * (positions // architecture.first_length).log1p()[:, None, None]
        rotations = (cos * query_scale, signed_sin * query_scale), (cos, signed_sin)
        tapped, inner = [], (layers or ())[:-1]
        for layer in self._layers:
            attended = layer.attend(hidden, layout, *rotations)
            if layer is self._layers[-1] and outputs is not None:
                # The other rows were needed only for their keys.
                hidden, attended = hidden[outputs], attended[outputs]
            hidden = layer.finish(hidden, attended)
            if layer.index in inner:
                tapped.append(hidden if outputs is None else hidden[outputs])
        hidden = _norm(hidden, self._weights.final_norm, architecture.eps)
        return hidden if layers is None else torch.stack([*tapped, hidden], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)


class _Layer:
    def __init__(self, index: int, layer: Layer, architecture: Architecture) -> None:
        self.index, self.weights, self.head_dim, self.eps = index, layer, architecture.head_dim, architecture.eps
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = map(_linear, layer[:7])

    def attend(self, hidden: Tensor, layout: Layout, for_q: Sequence[Tensor], for_k: Sequence[Tensor]) -> Tensor:
        weights, normed = self.weights, _norm(hidden, self.weights.attention_norm, self.eps)
        q, k, v = (project(normed).view(len(hidden), -1, self.head_dim) for project in (self.q, self.k, self.v))
        q, k = self._rotate(q, weights.q_norm, *for_q), self._rotate(k, weights.k_norm, *for_k)
        return layout.attend(q, k, v, layer=self.index, scale=weights.scale, window=weights.window).flatten(1)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self.out(attended).add_(hidden)
        normed = _norm(hidden, self.weights.mlp_norm, self.eps)
        return self.down(F.silu(self.gate(normed)).mul_(self.up(normed))).add_(hidden)

    def _rotate(self, heads: Tensor, norm: Tensor | None, cos: Tensor, signed_sin: Tensor) -> Tensor:
        heads = heads if norm is None else _norm(heads, norm, self.eps)
        return torch.addcmul(heads * cos, heads.roll(self.head_dim // 2, dims=-1), signed_sin)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _linear(matrix: Matrix) -> Callable[[Tensor], Tensor]:
    if matrix.scales is None:
        return partial(F.linear, weight=matrix.weight, bias=matrix.bias)
    rounded, scales = matrix.weight * matrix.scales[:, None], matrix.scales.bfloat16()

    def multiply(x: Tensor) -> Tensor:
        # torch's kernel is vectorised for bf16 only, and reads whole vectors.
        if x.ndim != 2 or not 0 < len(x) <= MOST_INT8_ROWS or matrix.inputs % 16:
            return F.linear(x, rounded, matrix.bias)
        y = torch._weight_int8pack_mm(x.bfloat16(), matrix.weight, scales).float()
        return y if matrix.bias is None else y.add_(matrix.bias)

    return multiply
