"""The tested families' pass on the CPU, in C. Activations, sums and the cache are fp32, whatever the weights are."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_dlm.backbone.compact import compact
from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm.backbone.decoders.cpu_torch import TorchDecoder
from lit_dlm.backbone.decoders.cpu_weights import CpuWeights
from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.backbone.kv.paged import PagedLayout
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.linear import has_kernels
from lit_dlm_kernels import cpu


def cpu_decoder(transformer: PreTrainedModel, *, lora_scale: float, int8: bool) -> Decoder | None:
    if not can_fuse(transformer) or torch.is_autocast_enabled("cpu"):
        return None
    if has_kernels():
        return CpuDecoder(transformer, CpuWeights(transformer, lora_scale=lora_scale, int8=int8, narrow=True))
    if transformer.dtype != torch.float32:
        return None
    return TorchDecoder(transformer, CpuWeights(transformer, lora_scale=lora_scale, int8=int8, narrow=False))


def can_fuse(transformer: PreTrainedModel) -> bool:
    return (
        transformer.config.model_type in TESTED_FAMILIES
        and transformer.config.hidden_act == "silu"
        and transformer.device.type == "cpu"
        and transformer.dtype in (torch.float32, torch.bfloat16)
    )


def compact_for_decoding(transformer: PreTrainedModel) -> None:
    """Halve the memory of a model that was just loaded from bf16 into fp32, if `CpuDecoder` will run it."""
    if can_fuse(transformer) and has_kernels():
        compact(transformer)


class CpuDecoder(Decoder):
    """A pass over pages is one call into C. Any other layout does its own attention, between calls."""

    runs_modules = False
    reads_pages_in_place = True

    def __init__(self, transformer: PreTrainedModel, weights: CpuWeights) -> None:
        super().__init__(transformer)
        self._weights, self._dtype = weights, transformer.dtype
        self._run = cpu.Transformer(weights.architecture, weights.layers, weights.final_norm)
        self._key_like = weights.final_norm.new_empty(0, weights.architecture.kv_heads, weights.architecture.head_dim)
        rotary = transformer.model.rotary_emb
        self._rotary = rotary.inv_freq.to(torch.float32, copy=True), float(rotary.attention_scaling)

    def embed(self, token_ids: Tensor) -> Tensor:
        return _cast(torch.embedding(self._weights.embeddings, token_ids), self._dtype)

    def __call__(self, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None) -> Tensor:
        if outputs is not None and outputs.dtype != torch.int64:
            outputs = torch.arange(len(hidden))[outputs]
        states = self._run(
            _cast(hidden, torch.float32).contiguous(),
            layout.positions.contiguous(),
            self._rotary,
            self._pages(layout) if isinstance(layout, PagedLayout) else partial(self._attend, layout),
            None if outputs is None else outputs.contiguous(),
            None if layers is None else layers[:-1],
        )
        return _cast(states, self._dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return cpu.matmul(_cast(hidden, torch.float32), self._weights.head)

    def most_likely(self, logits: Tensor, banned: int) -> tuple[Tensor, Tensor]:
        if logits.dtype != torch.float32 or banned < 0:
            return super().most_likely(logits, banned)
        return cpu.most_likely(logits.contiguous(), banned)

    def _pages(self, layout: PagedLayout) -> cpu.Pages:
        storage = [x for layer in range(len(self._weights.layers)) for x in layout.pool.storage(layer, self._key_like)]
        return cpu.Pages(
            layout.ranges, layout.second_positions, layout.places, layout.table, layout.row_starts, storage
        )

    def _attend(self, layout: Layout, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A layout may keep the keys and values, and the next layer writes over these.
        return layout.attend(q, k.clone(), v.clone(), layer=layer, scale=1.0, window=self._weights.layers[layer].window)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without its microseconds when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)
