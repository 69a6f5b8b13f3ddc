"""The input of a training pass: the clean stream, then the noisy blocks, at the same positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.data.batch import Documents
from lit_dlm.methods.block_dlm.blocks import Blocks


class Streams(NamedTuple):
    token_ids: Tensor  # [N]
    layout: Layout
    clean_length: int
    outputs: Tensor  # [K] the row that predicts each masked position
    targets: Tensor  # [K]
    block: Tensor  # [K] the block of each masked position


def lay_out_streams(
    documents: Documents,
    blocks: Blocks,
    masked: Tensor,
    *,
    block_size: int,
    mask_token_id: int,
    token_shift: bool,
) -> Streams:
    """`masked` is [M, W]. The clean stream holds only as much of each document as some block sees."""
    seen = blocks.start - blocks.noisy_prefix
    lengths = torch.zeros_like(documents.lengths).scatter_reduce(0, blocks.document, seen, "amax")
    clean_starts = lengths.cumsum(0) - lengths
    document = torch.repeat_interleave(lengths)
    clean_positions = torch.arange(len(document)) - clean_starts[document]
    block_ends = (clean_positions // block_size + 1) * block_size
    clean = Layout.one_range(clean_positions, clean_starts[document], clean_starts[document] + block_ends)
    clean_ids = documents.token_ids[documents.starts[document] + clean_positions]

    block, column = (torch.arange(masked.shape[1]) < blocks.width[:, None]).nonzero(as_tuple=True)
    positions = blocks.start[block] + column
    # Past its end an answer repeats its last token, which is the EOS of the fill.
    truth = documents.token_ids[
        documents.starts[blocks.document[block]] + positions.minimum(blocks.answer_end[block] - 1)
    ]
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
        outputs=outputs[is_masked],
        targets=truth[is_masked],
        block=block[is_masked],
    )
