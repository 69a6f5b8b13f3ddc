"""Launch the decoding kernels. Everything here follows from shapes, so a CUDA graph can replay it on new ranges."""

import torch
import triton
from torch import Tensor

from lit_dlm_kernels.tensors import empty_by_token
from lit_dlm_kernels.triton_backend import configs, decode_kernels


def decode_attention(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, scale: float) -> Tensor:
    """The output for ranges [B, Tq, 4]. The last axis of q, k and v has stride 1."""
    batch, heads, query_length, head_size = q.shape
    _, kv_heads, key_length, _ = k.shape
    group_size, width = heads // kv_heads, configs.padded_width(head_size)
    pairs = query_length * group_size
    config = configs.choose_decode_config(q.element_size(), head_size, pairs, configs.shared_memory(q.device))
    programs = batch * kv_heads * triton.cdiv(pairs, config.query_tile)
    key_tiles = triton.cdiv(key_length, config.key_tile)
    splits = configs.choose_splits(programs, key_tiles, configs.multiprocessors(q.device))

    out = empty_by_token(q)
    part_count = batch * heads * query_length * splits if splits > 1 else 1  # A lone split writes no parts.
    parts = q.new_empty(part_count, width, dtype=torch.float32), q.new_empty(part_count, dtype=torch.float32)
    with torch.cuda.device_of(q):
        decode_kernels.decode[(programs * splits,)](
            q,
            k,
            v,
            out,
            *(x.stride()[:3] for x in (q, k, v, out)),
            *parts,
            ranges.contiguous(),
            float(scale),
            heads,
            group_size,
            query_length,
            key_length,
            splits,
            HEAD_SIZE=head_size,
            WIDTH=width,
            QUERY_TILE=config.query_tile,
            KEY_TILE=config.key_tile,
            num_warps=config.warps,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )
        if splits > 1:
            decode_kernels.merge[(batch * heads * query_length,)](
                out,
                out.stride()[:3],
                *parts,
                heads,
                query_length,
                splits,
                HEAD_SIZE=head_size,
                WIDTH=width,
                MAX_SPLITS=configs.MAX_SPLITS,
                num_warps=configs.MERGE_WARPS,
                enable_fp_fusion=True,
            )
    return out
