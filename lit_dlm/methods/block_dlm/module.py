"""The block diffusion model."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.errors import require
from lit_dlm.evaluation.metrics import Fraction, perplexity
from lit_dlm.methods.base import Method
from lit_dlm.methods.block_dlm.attention import Attention, Bidirectional, CleanPrefix
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.costs import BlockCosts
from lit_dlm.methods.block_dlm.decoding import BlockStepper, DenoiserSettings
from lit_dlm.methods.block_dlm.exports import Exporter
from lit_dlm.methods.block_dlm.likelihood import likelihood_draws
from lit_dlm.methods.block_dlm.mask_token import ensure_mask_token
from lit_dlm.methods.block_dlm.masking import (
    MIN_NOISE,
    Masking,
    Masks,
    TiltedMasking,
    bound_masks,
    gumbel_noise,
    training_masks,
)
from lit_dlm.methods.block_dlm.samplers import BlockSampler, ThresholdSampler
from lit_dlm.methods.block_dlm.streams import Streams, lay_out_streams
from lit_dlm.methods.exporting import Export
from lit_dlm.methods.shared.blocks import Answers
from lit_dlm.methods.shared.clean_stream import CachedCleanStream
from lit_dlm.methods.shared.noise import stratified_uniform
from lit_dlm.storage.sources import ModelName

log = logging.getLogger(__name__)

NOTICE = """\
# A block diffusion model, not a causal one

transformers opens this folder without complaint, and so may a server. Both then run it as an autoregressive model,
which it no longer is: the answers and scores are wrong.

- In lit-dlm, open it with `lit_dlm.load`.
- For transformers, export it first: `lit-dlm export path/to/this/folder path/to/a/new/folder`.
"""


class BlockDLM(Method):
    """Masked block diffusion, after Efficient-DLM: each block is denoised from the clean blocks before it."""

    sampler: BlockSampler
    costs = BlockCosts
    has_autoregressive_mode = False
    folder_notice = NOTICE
    export_layouts: ClassVar[Mapping[str, str]] = {"sdar": "as_sdar_export", "transformers": "as_transformers_export"}
    changeable = (*Method.changeable, "block_size", "attention", "token_shift", "masking")

    def __init__(
        self,
        backbone: ModelName,
        *,
        block_size: int = 16,
        attention: Attention = CleanPrefix(),
        token_shift: bool = False,
        masking: Masking = TiltedMasking(),
        mask_token_id: int | None = None,
        sampler: BlockSampler = ThresholdSampler(),
        **kwargs: Any,
    ) -> None:
        """
        Args:
            block_size: Tokens in a block.
            attention: CleanPrefix, NoisyPrefix or Bidirectional.
            token_shift: Predict a masked token from the position before it, as an autoregressive model does.
            masking: TiltedMasking, UniformMasking or RightmostMasking.
            mask_token_id: By default the backbone's, else the tokenizer's, which is added if there is none.
            sampler: ThresholdSampler or FixedCountSampler.
        """
        self.check_settings(block_size=block_size)
        super().__init__(backbone, **kwargs)
        if mask_token_id is None:
            mask_token_id = self.stored_settings.get("mask_token_id")
        if mask_token_id is None:
            mask_token_id = ensure_mask_token(self.tokenizer, self.backbone.transformer)
            self.filled_in = ("mask_token_id",)
        self.backbone.check_token_ids([mask_token_id], "mask_token_id")
        require(
            mask_token_id not in self.codec.stop_token_ids,
            "mask_token_id is a stop token, so no answer could end.",
        )
        if self.stored_settings.get("token_shift") and not token_shift:
            log.warning(f"{self.backbone_name} was trained with token_shift, and is now used without.")
        self.block_size = block_size
        self.attention = attention
        self.token_shift = token_shift
        self.masking = masking
        self.mask_token_id = mask_token_id
        self.sampler = sampler

    @staticmethod
    def check_settings(*, block_size: int, **_: Any) -> None:  # type: ignore[override]
        require(block_size >= 1, f"block_size must be at least 1, not {block_size}.")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Σ over masked positions of CE / t, over the number of supervised tokens."""
        blocks = self._cut(batch.whole)
        mine, uniform, noise = self._draw(batch, blocks)
        masks = training_masks(self.masking, blocks[mine], MIN_NOISE + (1 - MIN_NOISE) * uniform, noise)
        return {"loss": self._weighted_loss(batch.whole, blocks[mine], masks) / max(1, int(blocks.scored_count.sum()))}

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """With tilted masks the loss bounds nothing, so validation has the uniform estimator."""
        blocks = self._cut(batch.whole).for_likelihood()
        mine, uniform, noise = self._draw(batch, blocks)
        total = self._weighted_loss(batch.whole, blocks[mine], bound_masks(blocks[mine], uniform, noise))
        return {"bound": (total, blocks[mine].scored_count.sum())}

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        return {"perplexity_bound": perplexity(measures["bound"])}

    def losses_by_position(self, batch: Batch) -> dict[int, Fraction]:
        """The `bound` of `measures`, apart for each position in the block."""
        blocks = self._cut(batch.whole).for_likelihood()
        mine, uniform, noise = self._draw(batch, blocks)
        own = blocks[mine]
        masks = bound_masks(own, uniform, noise)
        streams = self._streams(batch.whole, own, masks.masked)
        losses = self.launch(self._losses, streams.token_ids, streams.layout, streams.outputs, streams.targets)
        weighted = losses.cpu() * masks.weight[streams.block]
        # A canvas comes after a copy of its prompt, and is decoded in blocks from there.
        position = (torch.arange(blocks.max_width) - (own.width - own.size)[:, None]) % self.block_size
        totals = weighted.new_zeros(self.block_size).index_add(0, position[masks.masked], weighted)
        counts = position[own.scored(blocks.max_width)].bincount(minlength=self.block_size)
        return dict(enumerate(zip(totals.tolist(), counts.tolist(), strict=True)))

    def stepper(self, sampler: BlockSampler) -> BlockStepper:
        require(
            isinstance(sampler, BlockSampler),
            f"BlockDLM needs a BlockSampler, not a {type(sampler).__name__}.",
        )
        denoiser = DenoiserSettings(self.block_size, self.mask_token_id, self.token_shift)
        return self.attention.stepper(self.backbone, sampler, denoiser)

    def log_likelihoods(  # type: ignore[override]
        self, context: list[int], continuations: list[list[int]], *, draws: int = 128, seed: int = 0
    ) -> Tensor:
        """Minus the bound, block by block. The clean stream stays in a cache, so the context is read once."""
        require(draws >= 1, f"draws must be at least 1, not {draws}.")
        cache, totals = CachedCleanStream(self.backbone), []
        for continuation in continuations:
            document = Documents.of_answer(context, continuation)
            blocks, masks = likelihood_draws(self._cut(document).for_likelihood(), draws=draws, seed=seed)
            total = torch.zeros((), device=self.backbone.device)
            for chunk in torch.arange(len(blocks)).split(max(1, CachedCleanStream.tokens_per_pass // blocks.max_width)):
                streams = self._streams(document, blocks[chunk], masks.masked[chunk])
                cache.keep(int(blocks.start[chunk[0]]) - self.token_shift)
                hidden = cache(streams.token_ids, streams.layout, streams.outputs, streams.clean_length)
                weights = masks.weight[chunk][streams.block].float().to(hidden.device)
                total -= (self.backbone.cross_entropy(hidden, streams.targets) * weights).sum()
            totals.append(total)
        return torch.stack(totals)

    def embedding_layout(self, documents: Documents) -> Layout:
        return Layout.bidirectional(documents.positions, documents.lengths)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.sampler.whole_prompt and not isinstance(self.attention, Bidirectional):
            log.warning(
                "Training reads prompts in blocks, and sampler.whole_prompt reads them in one piece. "
                "To decode as this run trains, set it to false."
            )

    def as_export(self) -> Export:
        """In the SDAR layout, which servers read too, if that can express the model."""
        return self.as_transformers_export() if self._exporter().sdar_obstacles() else self.as_sdar_export()

    def as_sdar_export(self) -> Export:
        return self._exporter().sdar()

    def as_transformers_export(self) -> Export:
        return self._exporter().transformers()

    def _exporter(self) -> Exporter:
        denoiser = DenoiserSettings(self.block_size, self.mask_token_id, self.token_shift)
        is_chat = bool(self.tokenizer.chat_template)
        return Exporter(self.backbone.transformer.config, denoiser, self.attention, self.sampler, is_chat)

    def _cut(self, documents: Documents) -> MaskedBlocks:
        answers = Answers.find(documents, self.codec.stop_token_ids, skip_first_token=self.token_shift)
        return self.attention.cut(answers, self.block_size)

    def _draw(self, batch: Batch, blocks: MaskedBlocks) -> tuple[Tensor, Tensor, Tensor]:
        """Which blocks are this share's, and their draws: a level, stratified over the step, and Gumbel noise."""
        generator, mine = batch.generator("masks"), batch.owns(blocks.document)
        uniform = stratified_uniform(len(blocks), generator)
        return mine, uniform[mine], gumbel_noise((len(blocks), blocks.max_width), generator)[mine]

    def _streams(self, documents: Documents, blocks: MaskedBlocks, masked: Tensor) -> Streams:
        return lay_out_streams(
            documents,
            blocks,
            masked,
            block_size=self.block_size,
            mask_token_id=self.mask_token_id,
            token_shift=self.token_shift,
        )

    def _weighted_loss(self, documents: Documents, blocks: MaskedBlocks, masks: Masks) -> Tensor:
        streams = self._streams(documents, blocks, masks.masked)
        weights = masks.weight[streams.block].float()
        return self.launch(self._loss, streams.token_ids, streams.layout, streams.outputs, streams.targets, weights)

    def _loss(self, token_ids: Tensor, layout: Layout, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (self._losses(token_ids, layout, outputs, targets) * weights).sum()

    def _losses(self, token_ids: Tensor, layout: Layout, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.backbone.cross_entropy(self.backbone(token_ids, layout, outputs), targets)
