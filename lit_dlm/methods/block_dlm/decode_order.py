"""An answer's loss in the order in which a sampler would fill in its tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.model import Backbone
from lit_dlm.methods.block_dlm.samplers import BlockSampler
from lit_dlm.methods.block_dlm.streams import Streams
from lit_dlm.methods.shared.clean_stream import CachedCleanStream


def decode_order_losses(
    backbone: Backbone, sampler: BlockSampler, mask_token_id: int, masked: Tensor, lay_out: Callable[[Tensor], Streams]
) -> Tensor:
    """Σ −log p of each of M blocks, as [M], from its `masked` [M, W] positions.

    At each step the sampler chooses positions by its confidence in its best tokens, and the true tokens are filled in.
    The choice depends only on what is known by then, so exp(−loss) adds up to 1 over a block's possible tokens.
    """

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = backbone.logits(hidden)
        logits[:, mask_token_id] = -torch.inf
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return torch.stack([sampler.confidence_of(logits, logits.argmax(-1)), loss], dim=-1)

    cache, totals = CachedCleanStream(backbone), torch.zeros(len(masked))
    figures, first_new = torch.zeros(*masked.shape, 2), 0
    while masked.any():
        streams = lay_out(masked)
        # Under a token shift the clean stream predicts a block's first token, the same at every step.
        is_new = streams.outputs >= first_new
        hidden = cache(streams.token_ids, streams.layout, streams.outputs[is_new], streams.clean_length)
        found = map_chunks(of_chunk, hidden, streams.targets[is_new].to(hidden.device), width=backbone.vocab_size)
        figures[masked.masked_scatter(masked, is_new)], first_new = found.cpu(), streams.clean_length
        confidence = figures[..., 0].where(masked, -1)
        accepted = sampler.accept(confidence).scatter(-1, confidence.argmax(-1, keepdim=True), True) & masked
        totals += figures[..., 1].where(accepted, 0).sum(-1)
        masked = masked & ~accepted
    return totals
