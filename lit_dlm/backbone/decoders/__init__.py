"""The bodies of a pass without gradients: transformers' layers, the CPU's, and Triton's."""

from typing import Literal

from transformers import PreTrainedModel

from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm.backbone.decoders.cpu import cpu_decoder
from lit_dlm.backbone.decoders.gpu import gpu_decoder
from lit_dlm.errors import require
from lit_dlm_kernels import Backend

#: What inference runs on: transformers' modules, or a fused decoder where there is one, on exact or 8-bit weights.
Weights = Literal["plain", "packed", "int8"]


def build_decoder(transformer: PreTrainedModel, weights: Weights, *, lora_scale: float, backend: Backend) -> Decoder:
    fused, int8 = None, weights == "int8"
    if weights != "plain":
        fused = gpu_decoder(transformer, lora_scale=lora_scale, int8=int8, backend=backend)
        fused = fused or cpu_decoder(transformer, lora_scale=lora_scale, int8=int8)
    require(fused or not int8, INT8_NEEDS)
    return fused or Decoder(transformer)


INT8_NEEDS = "int8 decoding needs a fused decoder: a whole model of a tested family, on the CPU or in 16 bits on CUDA."
