"""How much memory a model's pages get."""

import sys

import torch

from lit_dlm.backbone.kv.pages import PAGE, PagePool, pages_for
from lit_dlm.backbone.model import Backbone

# The size at the start, which is what finished requests may leave in the prefix cache.
HOST_BYTES = 2**30
GPU_SHARE = 1 / 8  # of the free memory
MOST_TOKENS = 2**16
# Running rows that need more make the pool grow. The rest of a GPU is for activations and a drafter's history.
LARGEST_GPU_SHARE = 0.8


def pool_for(backbone: Backbone, tokens: int | None) -> PagePool:
    """With room for exactly so many `tokens`, or by default sized by the device's memory."""
    if tokens is not None:
        return PagePool(pages_for(tokens))
    page_bytes, device = PAGE * _bytes_per_token(backbone), backbone.device
    start, most = HOST_BYTES, sys.maxsize
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + unused
        start, most = int(GPU_SHARE * free), int(LARGEST_GPU_SHARE * free)
    return PagePool(max(1, min(start // page_bytes, MOST_TOKENS // PAGE)), most // page_bytes)


def _bytes_per_token(backbone: Backbone) -> int:
    config = backbone.transformer.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    dtype = torch.float32 if backbone.device.type == "cpu" else backbone.dtype  # as the CPU decoder keeps them
    return 2 * config.num_hidden_layers * heads * head_size * dtype.itemsize
