"""The Triton kernels of a decoder layer. Only `options` and `tiles` can be imported without Triton.

No kernel uses atomics, and no tile or split along a summed axis depends on the number of tokens or on a length.
A token's result therefore has the same bits whichever other tokens are in its pass.
"""

from lit_dlm_kernels.decoder.options import Options

__all__ = ["Options"]
