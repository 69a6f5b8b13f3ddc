"""The tested families' forward pass, rewritten for decoding on the CPU.

Adapters and norm weights are folded into the projections, Q, K and V are one matrix, and gate and up another.
This takes copies of the weights. Tests hold it equal to the plain model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm.backbone.frozen_linear import FrozenLinear, Int8Linear
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.lora import merge_adapters


def cpu_decoder(transformer: PreTrainedModel, *, lora_scale: float, int8: bool) -> Decoder | None:
    if not can_fuse(transformer) or torch.is_autocast_enabled("cpu"):
        return None
    weights = merge_adapters(transformer.state_dict(), lora_scale)
    return FusedDecoder(transformer, weights, Int8Linear if int8 else FrozenLinear)


def can_fuse(transformer: PreTrainedModel) -> bool:
    return (
        transformer.config.model_type in TESTED_FAMILIES
        and transformer.config.hidden_act == "silu"
        and transformer.device.type == "cpu"
        and transformer.dtype == torch.float32
    )


class FusedDecoder(Decoder):
    """A snapshot of `weights`, a plain state dict, in the architecture of `transformer`."""

    runs_modules = False

    def __init__(self, transformer: PreTrainedModel, weights: Mapping[str, Tensor], linear: type[FrozenLinear]) -> None:
        super().__init__(transformer)
        self.config = transformer.config
        self.rotary = transformer.model.rotary_emb
        self.layers = [
            _Layer(layer.self_attn, _below(weights, f"model.layers.{index}."), linear)
            for index, layer in enumerate(transformer.model.layers)
        ]
        self.norm_weight = weights["model.norm.weight"]
        self.head = linear(weights["lm_head.weight"])

    def __call__(self, hidden: Tensor, layout: Layout, outputs: Tensor | None, layers: Sequence[int] | None) -> Tensor:
        """As `Backbone.forward`, from embeddings."""
        cos, sin = (table[0, :, None] for table in self.rotary(hidden, layout.positions[None]))
        half = sin.shape[-1] // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        query_scale = self._query_scale(layout.positions)
        tapped, inner = [], (layers or ())[:-1]
        for layer in self.layers:
            attended = layer.attend(hidden, layout, cos, signed_sin, query_scale)
            if layer is self.layers[-1] and outputs is not None:
                # The other rows were needed only for their keys.
                hidden, attended = hidden[outputs], attended[outputs]
            hidden = layer.finish(hidden, attended)
            if layer.index in inner:
                tapped.append(hidden if outputs is None else hidden[outputs])
        hidden = _normalise(hidden, self.config.rms_norm_eps) * self.norm_weight
        return hidden if layers is None else torch.stack([*tapped, hidden], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def _query_scale(self, positions: Tensor) -> Tensor | None:
        """Ministral 3 sharpens attention beyond the length it was first trained at."""
        if self.config.model_type != "ministral3":
            return None
        rope = self.config.rope_parameters
        lengths = positions // rope["original_max_position_embeddings"]
        return (1 + rope["llama_4_scaling_beta"] * lengths.log1p())[:, None, None]


class _Layer:
    def __init__(self, attention: Any, weights: Mapping[str, Tensor], linear: type[FrozenLinear]) -> None:
        config = attention.config
        self.index, self.scale, self.eps = attention.layer_idx, attention.scaling, config.rms_norm_eps
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim = attention.head_dim
        self.least_norm = torch.tensor(config.hidden_size * self.eps).sqrt()
        # Qwen sets the window by layer, Mistral for the whole model, and Llama has none.
        whole_model = None if config.model_type == "llama" else config.sliding_window
        self.window = getattr(attention, "sliding_window", whole_model)
        projections = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
        self.qkv = linear(*_merge(weights, projections, "input_layernorm"))
        self.out = linear(*_merge(weights, ["self_attn.o_proj"]))
        self.gate_up = linear(*_merge(weights, ["mlp.gate_proj", "mlp.up_proj"], "post_attention_layernorm"))
        self.down = linear(*_merge(weights, ["mlp.down_proj"]))
        self.qk_norm = None
        if "self_attn.q_norm.weight" in weights:
            q_norm, k_norm = weights["self_attn.q_norm.weight"], weights["self_attn.k_norm.weight"]
            self.qk_norm = torch.stack([q_norm] * self.heads + [k_norm] * self.kv_heads)

    def attend(
        self, hidden: Tensor, layout: Layout, cos: Tensor, signed_sin: Tensor, query_scale: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(self._unit(hidden)).view(len(hidden), -1, self.head_dim)
        qk, v = qkv.split_with_sizes([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.qk_norm is not None:
            qk = _normalise(qk, self.eps) * self.qk_norm
        qk = torch.addcmul(qk * cos, qk.roll(self.head_dim // 2, dims=-1), signed_sin)
        q, k = qk.split_with_sizes([self.heads, self.kv_heads], dim=1)
        if query_scale is not None:
            q = q * query_scale
        return layout.attend(q, k, v, layer=self.index, scale=self.scale, window=self.window).flatten(1)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self.out(attended).add_(hidden)
        gate, up = self.gate_up(self._unit(hidden)).chunk(2, dim=-1)
        return self.down(F.silu(gate).mul_(up)).add_(hidden)

    def _unit(self, hidden: Tensor) -> Tensor:
        """RMSNorm / √H, in three operations where torch takes eight. √H is in the next weights."""
        return hidden / torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(self.least_norm)


def _normalise(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def _below(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _merge(
    weights: Mapping[str, Tensor], projections: list[str], norm: str | None = None
) -> tuple[Tensor, Tensor | None]:
    parts = [weights[f"{name}.weight"] for name in projections]
    weight = parts[0] if len(parts) == 1 else torch.cat(parts)
    if norm is not None:
        weight = weight * (weights[f"{norm}.weight"] * weight.shape[1] ** 0.5)
    has_bias = f"{projections[0]}.bias" in weights
    return weight, torch.cat([weights[f"{name}.bias"] for name in projections]) if has_bias else None
