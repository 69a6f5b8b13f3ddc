"""The Triton kernels of a decoder layer. Only `options` and `tiles` can be imported without Triton.

No kernel uses atomics, and no tile or split along a summed axis depends on the number of tokens or on a length.
A token's result therefore has the same bits whichever other tokens are in its pass.

A pass of a few tokens waits for memory, so a layer is only nine launches: norm, QKV, rotation and cache write,
attention, merge of its splits, output, norm, gate and up, down. LoRA adds 13.

- The weights are the left operand, since `wgmma` multiplies 64 rows and there may be one token.
- A matmul takes up to three weight pointers, so that Q, K and V share a launch without a merged copy.
- The summed axis is split, and the next kernel adds the parts: 4,096 outputs are only 64 tiles for 132 multiprocessors.
- Split s of attention takes pages s, s + splits, …, so that one graph serves all lengths with the same bits.
- The residual stream is fp32, which is small beside the weights.
- Passes of more than 128 tokens use cuBLAS. So do prompts, in padded blocks of 256 tokens, so that their keys are the
  same however they are chunked, as far as cuBLAS computes every row of one shape alike.
"""

from lit_dlm_kernels.decoder.options import Options

__all__ = ["Options"]
