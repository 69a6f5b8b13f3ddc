"""BlockDLM's losses and validation measures."""

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.losses import map_chunks
from lit_dlm.backbone.scaling.fused_loss import Loss, fused_loss
from lit_dlm.backbone.transfer import upload
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.evaluation.metrics import Fraction, perplexity
from lit_dlm.methods.base import Method
from lit_dlm.methods.block_dlm.adapters import DraftAdapters
from lit_dlm.methods.block_dlm.attention import Attention, CausalPrefix
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.decoding import DenoiserSettings
from lit_dlm.methods.block_dlm.distilling import Distilling, Forcing, forced_losses
from lit_dlm.methods.block_dlm.masking import (
    MIN_NOISE,
    Masking,
    Masks,
    bound_masks,
    gumbel_noise,
    training_masks,
)
from lit_dlm.methods.block_dlm.streams import Streams, lay_out_streams
from lit_dlm.methods.shared.blocks import Answers
from lit_dlm.methods.shared.noise import stratified_uniform

MASK_PLACE = -1  # in a training pass, where the adapters' own input goes


class MaskedTraining(Method):
    """One pass reads a clean and a noisy stream, and the masks of the second are scored."""

    block_size: int
    attention: Attention
    token_shift: bool
    masking: Masking
    mask_token_id: int | None
    draft_rank: int | None
    distilling: Distilling | None
    adapters: DraftAdapters | None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Σ over masked positions of CE / t, over the number of supervised tokens."""
        if isinstance(self.attention, CausalPrefix):
            return self._joint_loss(batch, self.attention)
        blocks = self._cut(batch.whole)
        total = self._weighted_loss(batch.whole, *self._noised(batch, blocks), self.distilling)
        return {"loss": total / max(1, int(blocks.scored_count.sum()))}

    def _joint_loss(self, batch: Batch, attention: CausalPrefix) -> dict[str, Tensor]:
        """L_ar + w L_diffusion. Adapters cannot move the first, and only ever meet blocks that are all masks."""
        blocks = attention.cut_for_training(self._answers(batch.whole), self.block_size, batch.generator("offsets"))
        own, masks = self._noised(batch, blocks, fully_masked=1.0 if self.draft_rank else attention.fully_masked)
        scored = max(1, int(blocks.scored_count.sum()))
        if self.adapters is not None:
            # An empty share meets no adapter, and the other ranks wait for a gradient of each.
            idle = 0 * sum(weight.sum() for weight in self.adapters.parameters()) if not len(batch.share) else 0
            return {"loss": self._weighted_loss(batch.whole, own, masks) / scored + idle}
        following = max(1, len(batch.whole.next_token_targets))
        shares = attention.diffusion_weight / scored, 1 / following
        total, masked, next_token = self._both_losses(batch, own, masks, self.distilling, shares)
        return {"loss": total, "ar": next_token.sum() / following, "diffusion": masked / scored}

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """With tilted masks the loss bounds nothing, so validation has the uniform estimator."""
        blocks = self._cut(batch.whole).for_likelihood()
        mine, uniform, noise = self._draw(batch, blocks)
        masks, count = self._validation_masks(blocks[mine], uniform, noise), blocks[mine].scored_count.sum()
        if not self.has_autoregressive_mode:
            return {"bound": (self._weighted_loss(batch.whole, blocks[mine], masks), count)}
        _, total, next_token = self._both_losses(batch, blocks[mine], masks)
        return {
            "draft_loss" if self.draft_rank else "bound": (total, count),
            "ar_loss": (next_token.sum(), len(next_token)),
        }

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        names = {"bound": "perplexity_bound", "ar_loss": "ar_perplexity"}
        return {name: perplexity(measures[loss]) for loss, name in names.items() if loss in measures}

    def losses_by_position(self, batch: Batch) -> dict[int, Fraction]:
        """The `bound` or `draft_loss` of `measures`, apart for each position in the block."""
        blocks = self._cut(batch.whole).for_likelihood()
        mine, uniform, noise = self._draw(batch, blocks)
        own = blocks[mine]
        masks = self._validation_masks(own, uniform, noise)
        streams = self._streams(batch.whole, own, masks.masked)
        loss = self.launch(self._loss, streams.token_ids, streams.layout, streams.outputs, streams.targets, 0.0)
        weighted = loss.terms.cpu() * masks.weight[streams.block]
        # A canvas comes after a copy of its prompt, and is decoded in blocks from there.
        position = (torch.arange(blocks.max_width) - (own.width - own.size)[:, None]) % self.block_size
        totals = weighted.new_zeros(self.block_size).index_add(0, position[masks.masked], weighted)
        counts = position[own.scored(blocks.max_width)].bincount(minlength=self.block_size)
        return dict(enumerate(zip(totals.tolist(), counts.tolist(), strict=True)))

    def _denoiser(self) -> DenoiserSettings:
        mask = MASK_PLACE if self.draft_rank or self.mask_token_id is None else self.mask_token_id
        return DenoiserSettings(self.block_size, mask, self.token_shift)

    def _answers(self, documents: Documents) -> Answers:
        return Answers.find(documents, self.codec.stop_token_ids, skip_first_token=self.token_shift)

    def _cut(self, documents: Documents) -> MaskedBlocks:
        return self.attention.cut(self._answers(documents), self.block_size)

    def _validation_masks(self, blocks: MaskedBlocks, uniform: Tensor, noise: Tensor) -> Masks:
        if self.draft_rank:
            return Masks(blocks.scored(noise.shape[1]), torch.ones_like(uniform))
        return bound_masks(blocks, uniform, noise)

    def _draw(self, batch: Batch, blocks: MaskedBlocks) -> tuple[Tensor, Tensor, Tensor]:
        """Which blocks are this share's, and their draws: a level, stratified over the step, and Gumbel noise."""
        generator, mine = batch.generator("masks"), batch.owns(blocks.document)
        uniform = stratified_uniform(len(blocks), generator)
        return mine, uniform[mine], gumbel_noise((len(blocks), blocks.max_width), generator)[mine]

    def _noised(self, batch: Batch, blocks: MaskedBlocks, fully_masked: float = 0.0) -> tuple[MaskedBlocks, Masks]:
        """This share's blocks, as they are trained on."""
        (mine, uniform, noise), partly = self._draw(batch, blocks), 1 - fully_masked
        own = blocks[mine]
        level = MIN_NOISE + (1 - MIN_NOISE) * torch.where(uniform < partly, uniform / partly, 1.0)
        if self.distilling and self.distilling.masked_share is not None:
            level = torch.where(uniform < partly, self.distilling.level(own.scored_count), level)

        @torch.no_grad()
        def confidence(masked: Tensor) -> Tensor:
            streams = self._streams(batch.whole, own, masked)
            return self.launch(self._confidence, streams.token_ids, streams.layout, streams.outputs).cpu().double()

        noise = self.masking.noise_for(noise, own.scored(noise.shape[1]), confidence)
        masks = training_masks(self.masking, own, level, noise)
        return self.distilling.copies(own, masks) if self.distilling else (own, masks)

    def _streams(self, documents: Documents, blocks: MaskedBlocks, masked: Tensor) -> Streams:
        settings = self._denoiser()._asdict()
        return lay_out_streams(documents, blocks, masked, causal=self.has_autoregressive_mode, **settings)

    def _both_losses(
        self,
        batch: Batch,
        blocks: MaskedBlocks,
        masks: Masks,
        distilling: Distilling | None = None,
        shares: tuple[float, float] = (1, 1),
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From one pass: the sum of the next two by `shares`, `_weighted_loss`, and each next token's cross-entropy."""
        whole, streams = batch.whole, self._streams(batch.whole, blocks, masks.masked)
        following = whole.next_token_targets[batch.owns(whole.document_index[whole.next_token_targets])]
        before = streams.clean_starts[whole.document_index[following]] + whole.positions[following] - 1
        scored = torch.cat([streams.outputs, before]), torch.cat([streams.targets, whole.token_ids[following]])
        # Under the shift a clean token predicts a block's first mask, and the AR mode is not to be sharpened.
        forcing = distilling and distilling.forcing(scored[0] >= streams.clean_length)
        by_mask = masks.weight[streams.block].float()
        weights = torch.cat([shares[0] * by_mask, torch.full((len(before),), float(shares[1]))])
        total, terms = self.launch(self._loss, streams.token_ids, streams.layout, *scored, weights, forcing)
        masked, next_token = terms.split([len(streams.outputs), len(before)])
        return total, (masked * upload(by_mask, terms.device)).sum(), next_token

    def _weighted_loss(
        self, documents: Documents, blocks: MaskedBlocks, masks: Masks, distilling: Distilling | None = None
    ) -> Tensor:
        streams = self._streams(documents, blocks, masks.masked)
        forcing = distilling and distilling.forcing(torch.ones_like(streams.outputs))
        scored = streams.outputs, streams.targets, masks.weight[streams.block].float()
        return self.launch(self._loss, streams.token_ids, streams.layout, *scored, forcing).total

    def _loss(
        self,
        token_ids: Tensor,
        layout: Layout,
        outputs: Tensor,
        targets: Tensor,
        weights: Tensor | float,
        forcing: Forcing | None = None,
    ) -> Loss:
        hidden, backbone = self._read(token_ids, layout, outputs), self.backbone
        if forcing is None:
            return backbone.weighted_cross_entropy(hidden, targets, weights)
        return fused_loss([backbone.head_product(hidden)], forced_losses, targets, *forcing, weights=weights)

    def _confidence(self, token_ids: Tensor, layout: Layout, outputs: Tensor) -> Tensor:
        hidden, backbone = self._read(token_ids, layout, outputs), self.backbone
        return map_chunks(lambda rows: backbone.logits(rows).softmax(-1).amax(-1), hidden, width=backbone.vocab_size)

    def _read(self, token_ids: Tensor, layout: Layout, outputs: Tensor) -> Tensor:
        inputs = token_ids
        if self.adapters is not None:
            is_mask, clean = token_ids == MASK_PLACE, self.backbone.embed(token_ids.clamp(min=0))
            inputs = torch.where(is_mask[:, None], self.adapters.mask.to(clean.dtype), clean)
            layout = self.adapters.at(is_mask, layout)
        return self.backbone(inputs, layout, outputs)
