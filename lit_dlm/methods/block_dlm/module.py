"""The block diffusion model."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.backbone.transfer import upload
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Fraction, perplexity
from lit_dlm.methods.base import Method
from lit_dlm.methods.block_dlm.adapters import DraftAdapters
from lit_dlm.methods.block_dlm.attention import Attention, Bidirectional, CausalPrefix, CleanPrefix
from lit_dlm.methods.block_dlm.blocks import MaskedBlocks
from lit_dlm.methods.block_dlm.costs import BlockCosts
from lit_dlm.methods.block_dlm.decoding import DenoiserSettings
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
from lit_dlm.methods.block_dlm.nemotron import NemotronExporter
from lit_dlm.methods.block_dlm.samplers import BlockSampler, SelfSpeculativeSampler, ThresholdSampler
from lit_dlm.methods.block_dlm.speculation import MaskDraftStepper
from lit_dlm.methods.block_dlm.streams import Streams, lay_out_streams
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.next_token import next_token_log_likelihoods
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
CAUSAL_NOTICE = """\
# An autoregressive model that also fills in blocks

transformers and servers open this folder as a causal model, and rightly: they give the tokens of a plain `Sampler`.
For several tokens a pass, open it with `lit_dlm.load`.
"""
MASK_PLACE = -1  # in a training pass, where the adapters' own input goes


class BlockDLM(Method):
    """Masked block diffusion, after Efficient-DLM: each block is denoised from the clean blocks before it."""

    costs = BlockCosts
    export_layouts: ClassVar[Mapping[str, str]] = {
        "causal": "as_causal_export",
        "nemotron": "as_nemotron_export",
        "sdar": "as_sdar_export",
        "transformers": "as_transformers_export",
    }
    saved_if_changed = (*Method.saved_if_changed, "draft_rank")
    has_autoregressive_mode, folder_notice = False, NOTICE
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
        sampler: Sampler = ThresholdSampler(),
        draft_rank: int | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            block_size: Tokens in a block.
            attention: CleanPrefix, NoisyPrefix or Bidirectional, or CausalPrefix to stay an autoregressive model too.
            token_shift: Predict a masked token from the position before it, as an autoregressive model does.
            masking: TiltedMasking, UniformMasking or RightmostMasking.
            mask_token_id: By default the backbone's, else the tokenizer's, which is added if there is none.
            sampler: ThresholdSampler or FixedCountSampler. With CausalPrefix also SelfSpeculativeSampler, or a plain
                Sampler for autoregressive decoding.
            draft_rank: With CausalPrefix, freeze the backbone, and train adapters of this rank that only drafts use.
        """
        self.check_settings(block_size=block_size, attention=attention, draft_rank=draft_rank, sampler=sampler)
        require(not (draft_rank and kwargs.get("lora")), "draft_rank freezes the backbone, so lora does not apply.")
        super().__init__(backbone, **kwargs)
        if mask_token_id is None:
            mask_token_id = self.stored_settings.get("mask_token_id")
        if mask_token_id is None and not draft_rank:  # a new row would change the frozen model's logits
            mask_token_id = ensure_mask_token(self.tokenizer, self.backbone.transformer)
            self.filled_in = ("mask_token_id",)
        if mask_token_id is not None:
            self.backbone.check_token_ids([mask_token_id], "mask_token_id")
        require(
            mask_token_id not in self.codec.stop_token_ids,
            "mask_token_id is a stop token, so no answer could end.",
        )
        if self.stored_settings.get("token_shift") and not token_shift:
            log.warning(f"{self.backbone_name} was trained with token_shift, and is now used without.")
        self.block_size = block_size
        self.attention = attention
        if isinstance(attention, CausalPrefix):
            self._follow_attention()
        self.token_shift = token_shift
        self.masking = masking
        self.mask_token_id = mask_token_id
        self.sampler = sampler
        self.draft_rank = draft_rank
        self.adapters = DraftAdapters(self.backbone, draft_rank, mask_token_id) if draft_rank else None
        self._start_from_stored()

    def change(self, name: str, value: Any) -> None:
        super().change(name, value)
        if name == "attention":
            self._follow_attention()

    def _follow_attention(self) -> None:
        self.has_autoregressive_mode = isinstance(self.attention, CausalPrefix)
        self.folder_notice = CAUSAL_NOTICE if self.has_autoregressive_mode else NOTICE

    def _start_from_stored(self) -> None:
        stored, name = self.stored_settings, self.backbone_name
        if self.draft_rank:
            require(
                self.is_autoregressive_with(stored)
                if "token_shift" in stored
                else stored.get("has_autoregressive_mode") is not False,
                f"{name} does not decode token by token, so there is nothing to draft for: leave draft_rank out.",
            )
            self.backbone.requires_grad_(False)
        if stored.get("draft_rank") and self.draft_rank:
            self.restore_own_weights()
        elif stored.get("draft_rank"):
            log.warning(f"{name} has adapters for drafting, which are left out: set draft_rank to keep them.")
        if self.is_autoregressive_with(stored) and not self.has_autoregressive_mode:
            log.warning(f"{name} was trained with CausalPrefix, and is now used with {type(self.attention).__name__}.")

    @staticmethod
    def check_settings(  # type: ignore[override]
        *,
        block_size: int,
        attention: Attention | None = None,
        draft_rank: int | None = None,
        sampler: Sampler | None = None,
        **_: Any,
    ) -> None:
        require(block_size >= 1, f"block_size must be at least 1, not {block_size}.")
        rank, is_causal = draft_rank, isinstance(attention, CausalPrefix)
        require(rank is None or rank >= 1, f"draft_rank must be at least 1, not {rank}.")
        require(is_causal or not rank, "draft_rank needs a causal clean stream: set attention to CausalPrefix.")
        if sampler is not None:
            _check_sampler(sampler, is_causal=is_causal, only_drafts=bool(rank))

    @staticmethod
    def is_autoregressive_with(stored: Mapping[str, Any]) -> bool:
        """`has_autoregressive_mode` of a model that was saved with these settings."""
        # By its fields, so that a subclass counts without being imported.
        return {"diffusion_weight", "random_offset"} <= stored.get("attention", {}).get("init_args", {}).keys() or (
            stored.get("attention", {}).get("class_path", "").endswith(".CausalPrefix")
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Σ over masked positions of CE / t, over the number of supervised tokens."""
        if isinstance(self.attention, CausalPrefix):
            return self._joint_loss(batch, self.attention)
        blocks = self._cut(batch.whole)
        mine, uniform, noise = self._draw(batch, blocks)
        masks = training_masks(self.masking, blocks[mine], MIN_NOISE + (1 - MIN_NOISE) * uniform, noise)
        return {"loss": self._weighted_loss(batch.whole, blocks[mine], masks) / max(1, int(blocks.scored_count.sum()))}

    def _joint_loss(self, batch: Batch, attention: CausalPrefix) -> dict[str, Tensor]:
        """L_ar + w L_diffusion. Adapters cannot move the first, and only ever meet blocks that are all masks."""
        blocks = attention.cut_for_training(self._answers(batch.whole), self.block_size, batch.generator("offsets"))
        mine, uniform, noise = self._draw(batch, blocks)
        partly = 0.0 if self.draft_rank else 1 - attention.fully_masked
        level = torch.where(uniform < partly, uniform / partly, 1.0)
        masks = training_masks(self.masking, blocks[mine], MIN_NOISE + (1 - MIN_NOISE) * level, noise)
        scored = max(1, int(blocks.scored_count.sum()))
        if self.adapters is not None:
            # An empty share meets no adapter, and the other ranks wait for a gradient of each.
            idle = 0 * sum(weight.sum() for weight in self.adapters.parameters()) if not len(batch.share) else 0
            return {"loss": self._weighted_loss(batch.whole, blocks[mine], masks) / scored + idle}
        masked, next_token = self._both_losses(batch, blocks[mine], masks)
        terms = {"ar": next_token.sum() / max(1, len(batch.whole.next_token_targets)), "diffusion": masked / scored}
        return {"loss": terms["ar"] + attention.diffusion_weight * terms["diffusion"], **terms}

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """With tilted masks the loss bounds nothing, so validation has the uniform estimator."""
        blocks = self._cut(batch.whole).for_likelihood()
        mine, uniform, noise = self._draw(batch, blocks)
        masks, count = self._validation_masks(blocks[mine], uniform, noise), blocks[mine].scored_count.sum()
        if not self.has_autoregressive_mode:
            return {"bound": (self._weighted_loss(batch.whole, blocks[mine], masks), count)}
        total, next_token = self._both_losses(batch, blocks[mine], masks)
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
        losses = self.launch(self._losses, streams.token_ids, streams.layout, streams.outputs, streams.targets)
        weighted = losses.cpu() * masks.weight[streams.block]
        # A canvas comes after a copy of its prompt, and is decoded in blocks from there.
        position = (torch.arange(blocks.max_width) - (own.width - own.size)[:, None]) % self.block_size
        totals = weighted.new_zeros(self.block_size).index_add(0, position[masks.masked], weighted)
        counts = position[own.scored(blocks.max_width)].bincount(minlength=self.block_size)
        return dict(enumerate(zip(totals.tolist(), counts.tolist(), strict=True)))

    def stepper(self, sampler: Sampler) -> Stepper:
        _check_sampler(sampler, is_causal=self.has_autoregressive_mode, only_drafts=bool(self.draft_rank))
        if isinstance(sampler, BlockSampler):
            return self.attention.stepper(self.backbone, sampler, self._denoiser())
        if isinstance(sampler, SelfSpeculativeSampler):
            return MaskDraftStepper(self.backbone, sampler, self._denoiser(), self.adapters)
        return NextTokenStepper(self.backbone, sampler)

    def log_likelihoods(  # type: ignore[override]
        self, context: list[int], continuations: list[list[int]], *, draws: int = 128, seed: int = 0
    ) -> Tensor:
        """Minus the bound, block by block. The clean stream stays in a cache, so the context is read once.

        With `CausalPrefix` it is exact, by the chain rule, and takes no draws.
        """
        require(draws >= 1, f"draws must be at least 1, not {draws}.")
        if self.has_autoregressive_mode:
            return next_token_log_likelihoods(self.backbone, context, continuations)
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
        if self.has_autoregressive_mode:
            return Layout.causal(documents.positions)
        return Layout.bidirectional(documents.positions, documents.lengths)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if getattr(self.sampler, "whole_prompt", False) and not isinstance(self.attention, Bidirectional):
            log.warning(
                "Training reads prompts in blocks, and sampler.whole_prompt reads them in one piece. "
                "To decode as this run trains, set it to false."
            )

    def as_export(self) -> Export:
        """In a layout in which servers decode by blocks, if one can express the model."""
        if self.has_autoregressive_mode:
            return self.as_causal_export() if self._nemotron().obstacles() else self.as_nemotron_export()
        return self.as_transformers_export() if self._exporter().sdar_obstacles() else self.as_sdar_export()

    def as_causal_export(self) -> Export:
        require(self.has_autoregressive_mode, "Only a model that was trained with CausalPrefix is a causal one too.")
        return causal_export(self.sampler, "The autoregressive mode of a BlockDLM. It decodes one token at a time.")

    def as_nemotron_export(self) -> Export:
        return self._nemotron().export()

    def as_sdar_export(self) -> Export:
        return self._exporter().sdar()

    def as_transformers_export(self) -> Export:
        return self._exporter().transformers()

    def _nemotron(self) -> NemotronExporter:
        settings = self._denoiser(), self.attention, self.sampler, self.codec.stop_token_ids
        return NemotronExporter(self.backbone, *settings, has_adapters=bool(self.draft_rank))

    def _exporter(self) -> Exporter:
        if self.has_autoregressive_mode or not isinstance(self.sampler, BlockSampler):
            ways = "causal" if self._nemotron().obstacles() else "causal or nemotron"
            raise UserError(f"That layout reads clean text in blocks, unlike CausalPrefix: use --layout {ways}.")
        is_chat = bool(self.tokenizer.chat_template)
        return Exporter(self.backbone.transformer.config, self._denoiser(), self.attention, self.sampler, is_chat)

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

    def _streams(self, documents: Documents, blocks: MaskedBlocks, masked: Tensor) -> Streams:
        settings = self._denoiser()._asdict()
        return lay_out_streams(documents, blocks, masked, causal=self.has_autoregressive_mode, **settings)

    def _both_losses(self, batch: Batch, blocks: MaskedBlocks, masks: Masks) -> tuple[Tensor, Tensor]:
        """From one pass: `_weighted_loss`, and the cross-entropy of each of this share's next tokens."""
        whole, streams = batch.whole, self._streams(batch.whole, blocks, masks.masked)
        following = whole.next_token_targets[batch.owns(whole.document_index[whole.next_token_targets])]
        before = streams.clean_starts[whole.document_index[following]] + whole.positions[following] - 1
        scored = torch.cat([streams.outputs, before]), torch.cat([streams.targets, whole.token_ids[following]])
        losses = self.launch(self._losses, streams.token_ids, streams.layout, *scored)
        masked, next_token = losses.split([len(streams.outputs), len(before)])
        return (masked * upload(masks.weight[streams.block].float(), losses.device)).sum(), next_token

    def _weighted_loss(self, documents: Documents, blocks: MaskedBlocks, masks: Masks) -> Tensor:
        streams = self._streams(documents, blocks, masks.masked)
        weights = masks.weight[streams.block].float()
        return self.launch(self._loss, streams.token_ids, streams.layout, streams.outputs, streams.targets, weights)

    def _loss(self, token_ids: Tensor, layout: Layout, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (self._losses(token_ids, layout, outputs, targets) * weights).sum()

    def _losses(self, token_ids: Tensor, layout: Layout, outputs: Tensor, targets: Tensor) -> Tensor:
        inputs = token_ids
        if self.adapters is not None:
            is_mask, clean = token_ids == MASK_PLACE, self.backbone.embed(token_ids.clamp(min=0))
            inputs = torch.where(is_mask[:, None], self.adapters.mask.to(clean.dtype), clean)
            layout = self.adapters.at(is_mask, layout)
        return self.backbone.cross_entropy(self.backbone(inputs, layout, outputs), targets)


def _check_sampler(sampler: Sampler, *, is_causal: bool, only_drafts: bool) -> None:
    require(
        not (is_causal and getattr(sampler, "whole_prompt", False)),
        "CausalPrefix reads a prompt causally: set sampler.whole_prompt to false.",
    )
    name, is_lossless = type(sampler).__name__, type(sampler) is Sampler or isinstance(sampler, SelfSpeculativeSampler)
    if only_drafts:
        require(is_lossless, f"With draft_rank, masks only draft: set sampler to SelfSpeculativeSampler, not {name}.")
    elif is_lossless:
        require(is_causal, f"BlockDLM needs a BlockSampler, not a {name}, unless its attention is CausalPrefix.")
    else:
        require(isinstance(sampler, BlockSampler), f"BlockDLM needs a BlockSampler, not a {name}.")
