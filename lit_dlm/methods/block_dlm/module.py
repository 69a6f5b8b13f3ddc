"""The block diffusion model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_dlm.backbone.layout import Layout
from lit_dlm.data.batching.batch import Documents
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Fraction
from lit_dlm.methods.base import Method
from lit_dlm.methods.block_dlm.adapters import DraftAdapters
from lit_dlm.methods.block_dlm.attention import Attention, Bidirectional, CausalPrefix, CleanPrefix
from lit_dlm.methods.block_dlm.costs import BlockCosts
from lit_dlm.methods.block_dlm.decode_order import decode_order_losses
from lit_dlm.methods.block_dlm.distilling import Distilling
from lit_dlm.methods.block_dlm.layouts.exports import Exporter
from lit_dlm.methods.block_dlm.layouts.nemotron import NemotronExporter
from lit_dlm.methods.block_dlm.likelihood import likelihood_draws
from lit_dlm.methods.block_dlm.mask_token import ensure_mask_token
from lit_dlm.methods.block_dlm.masking import (
    Masking,
    TiltedMasking,
)
from lit_dlm.methods.block_dlm.samplers import BlockSampler, SelfSpeculativeSampler, ThresholdSampler
from lit_dlm.methods.block_dlm.speculation import MaskDraftStepper
from lit_dlm.methods.block_dlm.streams import lay_out_streams
from lit_dlm.methods.block_dlm.training import MaskedTraining
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.next_token import next_token_log_likelihoods
from lit_dlm.methods.shared.clean_stream import CachedCleanStream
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


class BlockDLM(MaskedTraining):
    """Masked block diffusion, after Efficient-DLM: each block is denoised from the clean blocks before it."""

    costs = BlockCosts
    export_layouts: ClassVar[Mapping[str, str]] = {
        "causal": "as_causal_export",
        "nemotron": "as_nemotron_export",
        "sdar": "as_sdar_export",
        "transformers": "as_transformers_export",
    }
    saved_if_changed = (*Method.saved_if_changed, "draft_rank", "distilling")
    has_autoregressive_mode, folder_notice = False, NOTICE
    changeable = (*Method.changeable, "block_size", "attention", "token_shift", "masking", "distilling")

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
        distilling: Distilling | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            block_size: Tokens in a block.
            attention: CleanPrefix, NoisyPrefix or Bidirectional, or CausalPrefix to stay an autoregressive model too.
            token_shift: Predict a masked token from the position before it, as an autoregressive model does.
            masking: TiltedMasking, UniformMasking, RightmostMasking or DecodeOrderMasking.
            mask_token_id: By default the backbone's, else the tokenizer's, which is added if there is none.
            sampler: ThresholdSampler, EntropySampler or FixedCountSampler. With CausalPrefix also
                SelfSpeculativeSampler, or a plain Sampler for autoregressive decoding.
            draft_rank: With CausalPrefix, freeze the backbone, and train adapters of this rank that only drafts use.
            distilling: Train a converted model, on its own answers, to be sure of more tokens in a pass.
        """
        self.check_settings(
            block_size=block_size, attention=attention, draft_rank=draft_rank, sampler=sampler, distilling=distilling
        )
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
        self.distilling = distilling
        self.adapters = DraftAdapters(self.backbone, draft_rank, mask_token_id) if draft_rank else None
        self._start_from_stored()

    def change(self, name: str, value: Any) -> None:
        super().change(name, value)
        if name == "attention":
            self._follow_attention()

    def _follow_attention(self) -> None:
        self.has_autoregressive_mode = self.scores_exactly = isinstance(self.attention, CausalPrefix)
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
        distilling: Distilling | None = None,
        **_: Any,
    ) -> None:
        require(block_size >= 1, f"block_size must be at least 1, not {block_size}.")
        rank, is_causal = draft_rank, isinstance(attention, CausalPrefix)
        require(rank is None or rank >= 1, f"draft_rank must be at least 1, not {rank}.")
        require(is_causal or not rank, "draft_rank needs a causal clean stream: set attention to CausalPrefix.")
        require(not (rank and distilling), "Drafts are verified whatever their confidence: leave distilling out.")
        if sampler is not None:
            _check_sampler(sampler, is_causal=is_causal, only_drafts=bool(rank))

    @classmethod
    def is_autoregressive_with(cls, stored: Mapping[str, Any]) -> bool:
        # By its fields, so that a subclass counts without being imported.
        return {"diffusion_weight", "random_offset"} <= stored.get("attention", {}).get("init_args", {}).keys() or (
            stored.get("attention", {}).get("class_path", "").endswith(".CausalPrefix")
        )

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

    def answer_measures(self, prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> list[dict[str, Fraction]]:
        """`decode_order_loss`, if the sampler's blocks lie where those of training would."""
        sampler = self.sampler
        if (
            not isinstance(sampler, BlockSampler)
            or isinstance(self.attention, Bidirectional)
            or (sampler.sliding or sampler.whole_prompt or sampler.blocks_from_prompt_end)
        ):
            return super().answer_measures(prompts, answers)
        ended = [[*answer, self.codec.eos_token_id] for answer in answers]
        documents = Documents.from_lists(
            [prompt + answer for prompt, answer in zip(prompts, ended, strict=True)],
            [[False] * len(prompt) + [True] * len(answer) for prompt, answer in zip(prompts, ended, strict=True)],
        )
        denoiser = self._denoiser()._replace(block_size=sampler.block_size or self.block_size)
        blocks = self.attention.cut(self._answers(documents), denoiser.block_size)
        blocks = replace(blocks, noisy_prefix=torch.zeros_like(blocks.noisy_prefix))
        lay_out = partial(lay_out_streams, documents, blocks, causal=self.has_autoregressive_mode, **denoiser._asdict())
        with self.backbone.inference():
            masked = blocks.scored(blocks.max_width)
            losses = decode_order_losses(self.backbone, sampler, denoiser.mask_token_id, masked, lay_out)
        totals = torch.zeros(len(ended)).index_add(0, blocks.document, losses).tolist()
        return [{"decode_order_loss": (total, len(answer))} for total, answer in zip(totals, ended, strict=True)]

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


def _check_sampler(sampler: Sampler, *, is_causal: bool, only_drafts: bool) -> None:
    require(
        not (is_causal and getattr(sampler, "whole_prompt", False)),
        "CausalPrefix reads a prompt causally: set sampler.whole_prompt to false.",
    )
    require(
        is_causal or not getattr(sampler, "sliding", False),
        "sampler.sliding needs CausalPrefix: with another attention, blocks have fixed places.",
    )
    name, is_lossless = type(sampler).__name__, type(sampler) is Sampler or isinstance(sampler, SelfSpeculativeSampler)
    if only_drafts:
        require(is_lossless, f"With draft_rank, masks only draft: set sampler to SelfSpeculativeSampler, not {name}.")
    elif is_lossless:
        require(is_causal, f"BlockDLM needs a BlockSampler, not a {name}, unless its attention is CausalPrefix.")
    else:
        require(isinstance(sampler, BlockSampler), f"BlockDLM needs a BlockSampler, not a {name}.")
