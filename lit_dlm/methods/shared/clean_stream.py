"""The clean stream, which precedes the noisy blocks in a diffusion model's pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.kv.cache import CachedLayout, KVCache
from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.data.batching.batch import Documents


class CleanStream(NamedTuple):
    token_ids: Tensor  # [C]
    layout: Layout
    starts: Tensor  # [D] where each document begins in the stream


def clean_stream(documents: Documents, document: Tensor, seen: Tensor, block_size: int = 1) -> CleanStream:
    """The token ids, layout and document starts of the text that noisy blocks see. It is causal in blocks.

    Block i sees `seen[i]` tokens of `document[i]`, and the rest of each document is left out.
    """
    lengths = torch.zeros_like(documents.lengths).scatter_reduce(0, document, seen, "amax")
    starts = lengths.cumsum(0) - lengths
    owner = torch.repeat_interleave(lengths)
    positions = torch.arange(len(owner)) - starts[owner]
    layout = Layout.one_range(positions, starts[owner], starts[owner] + (positions // block_size + 1) * block_size)
    return CleanStream(documents.token_ids[documents.starts[owner] + positions], layout, starts)


class CachedCleanStream:
    """Stands in for the backbone in scoring, where many passes begin with the same clean tokens: it reads them once."""

    #: How many noisy tokens to put into one pass.
    tokens_per_pass = 2048

    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self._cache, self._length = backbone, KVCache(slots=1, capacity=0), 0

    def keep(self, length: int) -> None:
        """Read the tokens from `length` on again: they have changed, or their outputs are wanted."""
        self._length = max(0, min(self._length, length))

    def __call__(self, inputs: Tensor, layout: Layout, outputs: Tensor, clean_length: int) -> Tensor:
        """As `Backbone.forward`, for inputs of which the first `clean_length` are the clean stream."""
        first, length = min(self._length, clean_length), len(inputs)
        self._cache.reserve(length)
        self._length = clean_length
        rest = CachedLayout.over(self._cache, layout[first:], torch.arange(first, length), [0], [length - first])
        return self._backbone(inputs[first:], rest, outputs - first)
