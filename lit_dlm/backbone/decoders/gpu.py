"""Where the Triton decoder serves. Triton itself is imported only then, so the package works without it."""

import importlib.util
import warnings

import torch
from transformers import PreTrainedModel

from lit_dlm.backbone.decoders.base import Decoder
from lit_dlm.backbone.families import TESTED_FAMILIES
from lit_dlm_kernels import Backend
from lit_dlm_kernels.decoder import Options
from lit_dlm_kernels.triton_backend import MAX_HEAD_SIZE

# The others change their frequencies with the length of the text.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def gpu_decoder(
    transformer: PreTrainedModel, *, lora_scale: float, int8: bool, backend: Backend, options: Options = Options()
) -> Decoder | None:
    """The Triton decoder, if it serves this model on this device and passes its check. A failure gives a warning."""
    device = transformer.get_input_embeddings().weight.device
    if backend not in ("auto", "triton") or not runs_triton(device) or not is_supported(transformer):
        return None
    try:
        from lit_dlm.backbone.decoders.gpu_check import check_decoder
        from lit_dlm.backbone.decoders.gpu_layers import TritonDecoder

        decoder = TritonDecoder(transformer, lora_scale=lora_scale, int8=int8, options=options)
        check_decoder(decoder)
    except Exception as error:  # A driver, compiler or GPU that we have not met may raise anything.
        warnings.warn(
            f"The Triton decoder failed its check on {device}, so transformers' slower layers are used. "
            f"{type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return decoder


def runs_triton(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and bool(importlib.util.find_spec("triton"))


def is_supported(transformer: PreTrainedModel) -> bool:
    """Whether the kernels compute this architecture, and its weights are on one device in one 16-bit dtype."""
    config, embeddings = transformer.config, transformer.get_input_embeddings().weight
    if config.model_type not in TESTED_FAMILIES or embeddings.dtype not in (torch.bfloat16, torch.float16):
        return False
    model = transformer.base_model
    return (
        config.hidden_act == "silu"
        and model.rotary_emb.rope_type in FIXED_ROPE_TYPES
        and 2 * len(model.rotary_emb.inv_freq) == model.layers[0].self_attn.head_dim <= MAX_HEAD_SIZE
        and all(
            weight.device == embeddings.device and (weight.dtype == embeddings.dtype or ".lora_" in name)
            for name, weight in transformer.named_parameters()
        )
    )
