"""A transformer's weights as the CPU's decoders read them: in place, unless adapters or rounding make new ones."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_dlm.backbone.compact import gains_from_bf16, stored
from lit_dlm_kernels.cpu import Architecture, Layer, Matrix


class CpuWeights:
    """Matrices are rounded with `int8`, or else in bf16 with `narrow` where that is exact, or else in fp32."""

    def __init__(self, transformer: PreTrainedModel, *, lora_scale: float, int8: bool, narrow: bool) -> None:
        self._lora_scale, self._int8, self._narrow = lora_scale, int8, narrow
        model = transformer.model
        self.architecture = _architecture(transformer.config, model.layers[0].self_attn.head_dim)
        self.embeddings = stored(transformer.get_input_embeddings().weight)
        self.layers = [self._layer(layer) for layer in model.layers]
        self.final_norm = _in_fp32(model.norm.weight)
        self.head = self._matrix(transformer.get_output_embeddings())

    def _layer(self, layer: Any) -> Layer:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        has_qk_norm = hasattr(attention, "q_norm")
        # Qwen sets the window by layer, Mistral for the whole model, and Llama has none.
        whole_model = None if config.model_type == "llama" else config.sliding_window
        return Layer(
            q=self._matrix(attention.q_proj),
            k=self._matrix(attention.k_proj),
            v=self._matrix(attention.v_proj),
            out=self._matrix(attention.o_proj),
            gate=self._matrix(mlp.gate_proj),
            up=self._matrix(mlp.up_proj),
            down=self._matrix(mlp.down_proj),
            attention_norm=_in_fp32(layer.input_layernorm.weight),
            mlp_norm=_in_fp32(layer.post_attention_layernorm.weight),
            q_norm=_in_fp32(attention.q_norm.weight) if has_qk_norm else None,
            k_norm=_in_fp32(attention.k_norm.weight) if has_qk_norm else None,
            window=getattr(attention, "sliding_window", whole_model),
            scale=attention.scaling,
        )

    def _matrix(self, linear: Any) -> Matrix:
        base = getattr(linear, "base_layer", linear)
        weight, bias = stored(base.weight).contiguous(), None if base.bias is None else _in_fp32(base.bias)
        if base is not linear:
            down, up = (_in_fp32(half["default"].weight) for half in (linear.lora_A, linear.lora_B))
            weight = weight.float() + self._lora_scale * (up @ down)
        if self._int8:
            integers, scales = round_to_int8(weight.float())
            return Matrix(integers, bias, scales)
        if self._narrow and (weight.dtype == torch.bfloat16 or gains_from_bf16(weight)):
            return Matrix(weight.bfloat16(), bias)
        return Matrix(weight.float(), bias)


def round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] → integers and a scale for each output. The scales are exactly bf16, which torch's kernel needs."""
    scales = (weight.abs().amax(1) / 127).clamp(min=1e-30).bfloat16().float()
    return (weight / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8), scales


def _architecture(config: Any, head_dim: int) -> Architecture:
    plain = Architecture(config.num_attention_heads, config.num_key_value_heads, head_dim, config.rms_norm_eps)
    if config.model_type != "ministral3":
        return plain
    # Ministral 3 sharpens attention beyond the length it was first trained at.
    rope = config.rope_parameters
    return plain._replace(
        sharpening=rope["llama_4_scaling_beta"], first_length=rope["original_max_position_embeddings"]
    )


def _in_fp32(parameter: Tensor) -> Tensor:
    return stored(parameter).float().contiguous()
