"""The input of a training pass: the clean stream, then the noisy blocks, at the same positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.shared.clean_stream import clean_stream


class Streams(NamedTuple):
    token_ids: Tensor  # [N]
    layout: Layout
    clean_length: int
    clean_starts: Tensor  # [D] where each document begins
    outputs: Tensor  # [K] the row that predicts each masked position
    targets: Tensor  # [K]
    block: Tensor  # [K] the block of each masked position


def lay_out_streams(
    documents: Documents,
    blocks: MaskedBlocks,
    masked: Tensor,
    *,
    block_size: int,
    mask_token_id: int,
    token_shift: bool,
    causal: bool,
) -> Streams:
    """`masked` is [M, W]. A `causal` clean stream goes on until it has predicted all of its answers."""
    seen = blocks.start - blocks.noisy_prefix
    extent = (blocks.answer_end - 1, 1) if causal else (seen, block_size)
    clean_ids, clean, clean_starts = clean_stream(documents, blocks.document, *extent)

    block, column = (torch.arange(masked.shape[1]) < blocks.width[:, None]).nonzero(as_tuple=True)
    positions = blocks.start[block] + column
    truth = blocks.token_ids(documents, masked.shape[1])[block, column]
    is_masked = masked[block, column]
    noisy_ids = truth.masked_fill(is_masked | (positions >= blocks.scored_end[block]), mask_token_id)
    prefix_start = clean_starts[blocks.document]
    own_end = len(clean_ids) + blocks.width.cumsum(0)
    own_start = own_end - blocks.width - blocks.noisy_prefix
    ranges = torch.stack([prefix_start, prefix_start + seen, own_start, own_end], dim=-1)
    noisy = Layout(positions, ranges[block], seen[block])

    outputs = len(clean_ids) + torch.arange(len(block))
    if token_shift:
        last_clean = (prefix_start + seen - 1)[block]
        outputs = torch.where(outputs == own_start[block], last_clean, outputs - 1)
    return Streams(
        token_ids=torch.cat([clean_ids, noisy_ids]),
        layout=Layout.concatenate(clean, noisy),
        clean_length=len(clean_ids),
        clean_starts=clean_starts,
        outputs=outputs[is_masked],
        targets=truth[is_masked],
        block=block[is_masked],
    )
