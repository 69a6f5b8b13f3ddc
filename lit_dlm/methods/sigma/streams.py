"""A training pass: the token-causal clean stream, then blocks of latents at the positions of their tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.data.batch import Documents
from lit_dlm.data.blocks import Blocks
from lit_dlm.training.clean_stream import CachedCleanStream, clean_stream


class Hidden(NamedTuple):
    noisy: Tensor  # [M, B, H]
    next_token: Tensor  # [K, H] the clean states before `documents.next_token_targets`, if they were asked for


def read_streams(
    backbone: Backbone,
    documents: Documents,
    blocks: Blocks,
    inputs: Tensor,
    *,
    conditional: Tensor | None = None,
    next_token: bool = False,
    cache: CachedCleanStream | None = None,
) -> Hidden:
    """`inputs` is [M, B, H]. A block sees itself and, unless `conditional` [M] is false, the text before it."""
    count, size = inputs.shape[:2]
    seen = blocks.start if conditional is None else blocks.start * conditional
    whole = torch.arange(len(documents.lengths)), documents.lengths
    clean = clean_stream(documents, *(whole if next_token else (blocks.document, seen)))
    length = len(clean.token_ids)
    prefix, own = clean.starts[blocks.document], length + size * torch.arange(count)
    ranges = torch.stack([prefix, prefix + seen, own, own + size], dim=-1).repeat_interleave(size, dim=0)
    noisy = Layout(blocks.positions(size).flatten(), ranges, blocks.start.repeat_interleave(size))
    layout = Layout.concatenate(clean.layout, noisy)
    embeddings = torch.cat([backbone.embed(clean.token_ids), inputs.flatten(0, 1).to(backbone.dtype)])
    outputs = torch.arange(length, length + count * size)
    if next_token:
        outputs = torch.cat([outputs, documents.next_token_targets - 1])
    hidden = backbone(embeddings, layout, outputs) if cache is None else cache(embeddings, layout, outputs, length)
    return Hidden(hidden[: count * size].view_as(inputs), hidden[count * size :])
