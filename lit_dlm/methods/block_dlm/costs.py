"""What BlockDLM's training costs."""

import torch

from lit_dlm.costs.method import Costs
from lit_dlm.costs.work import Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.shared.blocks import Answers

MASKED_SHARE = 0.5  # the mean of t


class BlockCosts(Costs):
    counts = ("block_size",)

    def work(self, documents: Documents, stage: str) -> Work:
        """One pass over both streams, and logits for the masked positions."""
        size = self.settings.block_size
        blocks = self.settings.attention.cut(Answers.find(documents, stop_token_ids=()), size)
        seen = blocks.start - blocks.noisy_prefix
        clean = torch.zeros_like(documents.lengths).scatter_reduce(0, blocks.document, seen, "amax")
        pairs = int((clean * (clean + size)).sum()) / 2 + int((blocks.width * (blocks.start + blocks.width)).sum())
        masked = MASKED_SHARE * int(blocks.scored_count.sum())
        return self.backbone_pass(int(clean.sum() + blocks.width.sum()), masked, pairs) + self.head(masked)
