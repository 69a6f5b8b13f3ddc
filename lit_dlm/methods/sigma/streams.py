"""A training pass: the token-causal clean stream, then blocks of latents at the positions of their tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.model import Backbone
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.shared.blocks import Blocks
from lit_dlm.methods.shared.clean_stream import CachedCleanStream, clean_stream


class Hidden(NamedTuple):
    noisy: Tensor  # [M, B, H]
    next_token: Tensor  # [K, H] the clean states before `documents.next_token_targets`, if they were asked for


class Streams(NamedTuple):
    clean_ids: Tensor  # [C]
    layout: Layout
    outputs: Tensor  # the noisy queries, then the clean ones of `Hidden.next_token`

    @classmethod
    def of(
        cls, documents: Documents, blocks: Blocks, size: int, *, conditional: Tensor | None = None, next_token: bool
    ) -> "Streams":
        """A block sees itself and, unless `conditional` [M] is false, the text before it."""
        seen = blocks.start if conditional is None else blocks.start * conditional
        whole = torch.arange(len(documents.lengths)), documents.lengths
        clean = clean_stream(documents, *(whole if next_token else (blocks.document, seen)))
        length = len(clean.token_ids)
        prefix, own = clean.starts[blocks.document], length + size * torch.arange(len(blocks))
        ranges = torch.stack([prefix, prefix + seen, own, own + size], dim=-1).repeat_interleave(size, dim=0)
        noisy = Layout(blocks.positions(size).flatten(), ranges, blocks.start.repeat_interleave(size))
        outputs = torch.arange(length, length + len(blocks) * size)
        if next_token:
            outputs = torch.cat([outputs, documents.next_token_targets - 1])
        return cls(clean.token_ids, Layout.concatenate(clean.layout, noisy), outputs)

    def read(self, backbone: Backbone, inputs: Tensor, cache: CachedCleanStream | None = None) -> Hidden:
        """`inputs` is [M, B, H]."""
        noisy = inputs.flatten(0, 1).to(backbone.dtype)
        arguments = torch.cat([backbone.embed(self.clean_ids), noisy]), self.layout, self.outputs
        hidden = backbone(*arguments) if cache is None else cache(*arguments, len(self.clean_ids))
        return Hidden(hidden[: noisy.shape[0]].view_as(inputs), hidden[noisy.shape[0] :])


class Truth(NamedTuple):
    """The tokens of M blocks."""

    token_ids: Tensor  # [M, B]
    scored: Tensor  # [M, B] bool
    cells: Tensor  # [K] where the scored ones are among the M · B

    @classmethod
    def of(cls, documents: Documents, blocks: Blocks, size: int) -> "Truth":
        scored = blocks.scored(size)
        return cls(blocks.token_ids(documents, size), scored, scored.flatten().nonzero()[:, 0])

    def at_scored(self, values: Tensor) -> Tensor:
        """[M, B, ...] → [K, ...]"""
        return values.flatten(0, 1)[self.cells]
