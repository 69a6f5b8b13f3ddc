"""The Triton decoder."""

from transformers import PreTrainedModel

from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm_kernels import Backend


def gpu_decoder(transformer: PreTrainedModel, *, lora_scale: float, int8: bool, backend: Backend) -> Decoder | None:
    return None
