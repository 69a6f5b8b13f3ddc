"""What BlockDLM's training costs."""

from collections.abc import Mapping
from typing import Any

import torch

from lit_dlm.costs.method import Costs
from lit_dlm.costs.work import Weights, Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.block_dlm.attention import CausalPrefix
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.masking import DecodeOrderMasking
from lit_dlm.methods.shared.blocks import Answers
from lit_dlm.seeds import seeded_generator

MASKED_SHARE = 0.5  # the mean of t


class BlockCosts(Costs):
    counts = ("block_size", "draft_rank")

    def __init__(
        self, settings: Mapping[str, Any], backbone: Any, stored: Mapping[str, Any], precision: str, device_type: str
    ) -> None:
        self.freezes_backbone = bool(settings.get("draft_rank"))
        super().__init__(
            {"draft_rank": None, "distilling": None, "masking": None, **settings},
            backbone,
            stored,
            precision,
            device_type,
        )

    def weights(self) -> list[Weights]:
        size = self._draft_adapters
        return super().weights() + [Weights(size + self.backbone.width, "trained", cast=size)] * bool(size)

    def work(self, documents: Documents, stage: str) -> Work:
        """One pass over both streams, and logits for the masked positions."""
        if isinstance(self.settings.attention, CausalPrefix):
            return self._causal_work(documents)
        size = self.settings.block_size
        blocks = self.settings.attention.cut(Answers.find(documents, stop_token_ids=()), size)
        seen = blocks.start - blocks.noisy_prefix
        clean = torch.zeros_like(documents.lengths).scatter_reduce(0, blocks.document, seen, "amax")
        return self._passes(blocks, int(clean.sum()), int((clean * (clean + size)).sum()) / 2, self._masked_share, 0)

    def _causal_work(self, documents: Documents) -> Work:
        """With logits for the next tokens too, unless only adapters train. One draw of offsets stands for all."""
        attention, adapters = self.settings.attention, self._draft_adapters
        answers = Answers.find(documents, stop_token_ids=())
        blocks = attention.cut_for_training(answers, self.settings.block_size, seeded_generator("offsets"))
        clean = torch.zeros_like(documents.lengths).scatter_reduce(0, blocks.document, blocks.answer_end - 1, "amax")
        share = 1 if adapters else self._masked_share + (1 - self._masked_share) * attention.fully_masked
        following = 0 if adapters else len(documents.next_token_targets)
        work = self._passes(blocks, int(clean.sum()), int((clean * (clean + 1)).sum()) / 2, share, following)
        if not adapters:
            return work
        rows = int(clean.sum() + blocks.width.sum())
        weight_gradients = self.backbone_pass(rows, int(blocks.scored_count.sum()), 0, gradient=False).flops
        return work + Work(6 * adapters * rows - weight_gradients)

    def _passes(self, blocks: MaskedBlocks, clean: int, clean_pairs: float, share: float, following: int) -> Work:
        """The pass that trains, and any that find the decoding order. `share` of the scored positions are masked."""
        noisy, pairs = int(blocks.width.sum()), int((blocks.width * (blocks.start + blocks.width)).sum())
        scored, copies = int(blocks.scored_count.sum()), 1 + getattr(self.settings.distilling, "complement", False)
        outputs = (share if copies == 1 else 1) * scored + following
        work = self.backbone_pass(clean + copies * noisy, outputs, clean_pairs + copies * pairs)
        if self.settings.distilling:  # whose entropy has no kernel
            work += self.logits(outputs, self.backbone.width, trained=not self.freezes_backbone, tensors=7)
        else:
            work += self.head(outputs)
        passes = masking.passes if isinstance(masking := self.settings.masking, DecodeOrderMasking) else 0
        for left in (scored * (1 - done / passes) for done in range(passes)):
            work += self.backbone_pass(clean + noisy, left, clean_pairs + pairs, gradient=False)
            work += self.head(left, gradient=False)
        return work

    @property
    def _masked_share(self) -> float:
        share = getattr(self.settings.distilling, "masked_share", None)
        return MASKED_SHARE if share is None else share

    @property
    def _draft_adapters(self) -> int:
        return 2 * self.backbone.depth * self.backbone.layer.queries * (self.settings.draft_rank or 0)
