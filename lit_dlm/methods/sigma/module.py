"""The continuous block diffusion model."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_dlm.backbone.transfer import upload
from lit_dlm.data.batching.batch import Batch
from lit_dlm.data.module import DataModule
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import UserError, require
from lit_dlm.evaluation.metrics import Fraction, perplexity
from lit_dlm.methods.exporting import Export, causal_export
from lit_dlm.methods.shared.blocks import Blocks
from lit_dlm.methods.shared.noise import stratified_uniform
from lit_dlm.methods.sigma.bound import route_gradients
from lit_dlm.methods.sigma.continuous import ContinuousModel, Draws, normal_by_document
from lit_dlm.methods.sigma.costs import SigmaCosts
from lit_dlm.methods.sigma.diagnostics import describe_geometry
from lit_dlm.methods.sigma.inherited import given_or_stored, inherit, is_sigma
from lit_dlm.methods.sigma.samplers import DiffusionSampler, SpeculativeSampler
from lit_dlm.methods.sigma.schedule import precise
from lit_dlm.methods.sigma.solvers import Renoise
from lit_dlm.methods.sigma.steppers.blocks import DiffusionStepper, OnePassStepper, SpeculativeStepper
from lit_dlm.methods.sigma.susreg import SUSReg
from lit_dlm.seeds import seeded_generator
from lit_dlm.storage.sources import ModelName

log = logging.getLogger(__name__)

RECONSTRUCTION_SHARE = 0.1
# One backward pass cannot tell the extra cross-entropy's gradient from the bound's. So with that option, this share
# of the diffusion blocks goes without it and alone trains the schedule. Both sides are reweighted to stay unbiased.
SCHEDULE_SHARE = 0.25
SHARES = ("late_from", "self_conditioning", "prefix_dropout")
LOSS_WEIGHTS = ("diffusion_weight", "late_diffusion_weight", "cross_entropy_weight")


class SigmaContinuous(ContinuousModel):
    """Continuous diffusion over learned token embeddings, block by block, after Sigma. It stays an AR model too."""

    costs = SigmaCosts
    changeable = (*ContinuousModel.changeable, "block_size", "susreg", *SHARES, *LOSS_WEIGHTS)

    def __init__(
        self,
        backbone: ModelName,
        *,
        block_size: int | None = None,
        latent_size: int | None = None,
        initial_endpoints: tuple[float, float] = (-3.0, 6.0),
        diffusion_weight: float = 1.0,
        late_diffusion_weight: float = 0.3,
        late_from: float = 2 / 3,
        self_conditioning: float = 0.25,
        prefix_dropout: float = 0.1,
        cross_entropy_weight: float = 0.0,
        susreg: SUSReg = SUSReg(),
        freeze_geometry: bool | None = None,
        geometry_learning_rate: float = 1e-2,
        input_learning_rate: float = 1e-4,
        head_learning_rate: float = 1e-3,
        distilled_steps: int | None = None,
        sampler: Sampler = DiffusionSampler(),
        **kwargs: Any,
    ) -> None:
        """
        Args:
            block_size: Tokens in a block. By default 32, or the backbone's if that is a Sigma.
            latent_size: d, the size of the embeddings that are noised. By default 16, or the backbone's.
            initial_endpoints: Where γ₀ and γ₁ start. A short run with a large vocabulary needs γ₀ near −5.
            diffusion_weight: The weight of the bound beside the autoregressive loss.
            late_diffusion_weight: That weight after `late_from` of the steps.
            late_from: A share of the run.
            self_conditioning: The share of documents that get the model's own first estimate as an input.
            prefix_dropout: The share of blocks that see no prefix, which trains the second branch of guidance.
                Plain text can do without: there, each document's first block has none.
            cross_entropy_weight: Plain cross-entropy, evenly over γ. Not in the paper; it speeds up short runs.
            susreg: The regulariser of the embeddings.
            freeze_geometry: Keep the embeddings and the schedule as they are. By default only when the backbone is
                a Sigma already, as in the paper's fine-tuning.
            geometry_learning_rate: For the embeddings and the schedule, which have no weight decay.
            input_learning_rate: For the noisy stream's input projections. Too high a rate drowns z in their noise.
            head_learning_rate: For the diffusion head.
            distilled_steps: The `Renoise` steps that the backbone was distilled for, or 0. By default as it says.
            sampler: DiffusionSampler, SpeculativeSampler, or a plain Sampler for autoregressive decoding.
        """
        self.check_settings(
            block_size=block_size,
            late_from=late_from,
            self_conditioning=self_conditioning,
            prefix_dropout=prefix_dropout,
            diffusion_weight=diffusion_weight,
            late_diffusion_weight=late_diffusion_weight,
            cross_entropy_weight=cross_entropy_weight,
        )
        require(
            min(geometry_learning_rate, input_learning_rate, head_learning_rate) > 0,
            "Every learning rate must be positive.",
        )
        require(
            initial_endpoints[0] < initial_endpoints[1], f"initial_endpoints must rise, unlike {initial_endpoints}."
        )
        require(latent_size is None or latent_size >= 2, f"latent_size must be at least 2, not {latent_size}.")
        require((distilled_steps or 0) >= 0, f"distilled_steps must be 0 or more, not {distilled_steps}.")
        super().__init__(backbone, **kwargs)
        self.block_size, self.latent_size, self.freeze_geometry = inherit(
            self.stored_settings, block_size, latent_size, freeze_geometry
        )
        self.initial_endpoints = (initial_endpoints[0], initial_endpoints[1])
        self.diffusion_weight = diffusion_weight
        self.late_diffusion_weight = late_diffusion_weight
        self.late_from = late_from
        self.self_conditioning = self_conditioning
        self.prefix_dropout = prefix_dropout
        self.cross_entropy_weight = cross_entropy_weight
        self.susreg = susreg
        self.geometry_learning_rate = geometry_learning_rate
        self.input_learning_rate = input_learning_rate
        self.head_learning_rate = head_learning_rate
        self.distilled_steps = given_or_stored("distilled_steps", distilled_steps, self.stored_settings)
        self.sampler = sampler
        self._check_decodable(sampler)
        self._used_tokens: Tensor | None = None
        self.denoiser = self.new_denoiser(self.latent_size, self.initial_endpoints)
        if is_sigma(self.stored_settings):
            self.restore_own_weights()
        self.denoiser.geometry.requires_grad_(not self.freeze_geometry)

    @staticmethod
    def check_settings(*, block_size: int | None, **others: Any) -> None:  # type: ignore[override]
        require(block_size is None or block_size >= 1, f"block_size must be at least 1, not {block_size}.")
        for name in SHARES:
            require(0 <= others[name] <= 1, f"{name} must be between 0 and 1, not {others[name]}.")
        require(min(others[name] for name in LOSS_WEIGHTS) >= 0, "No loss weight may be negative.")

    def change(self, name: str, value: Any) -> None:
        require(
            name != "susreg" or not self.freeze_geometry,
            "The geometry is frozen, so susreg would do nothing: set model.freeze_geometry to false.",
        )
        super().change(name, value)

    @property
    def takes_own_estimate(self) -> bool:
        return self.self_conditioning > 0

    def prepare_for(self, data: DataModule) -> None:
        self._used_tokens = None

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.distilled_steps:
            log.warning(
                f"{self.backbone_name} was distilled for {self.distilled_steps} steps, and training on the bound "
                "undoes that. For an ordinary Sigma, set distilled_steps to 0 and the sampler's solver to DDIM."
            )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """L_ar + w_diff L_BD + λ s(E), where each block takes one branch of the bound."""
        blocks, documents = self.cut(batch.whole), batch.local
        draws, shapes_schedule = self._draw(batch, blocks)
        levels, scored = self.denoiser.geometry.schedule(draws.t), max(1, int(blocks.scored_count.sum()))
        per_block = (draws.t == 0, draws.conditional, shapes_schedule, draws.blocks.scored_count)
        reconstructs, conditional, shapes_schedule, tokens = (precise(x, levels.gamma.device) for x in per_block)
        diffuses, share = 1 - reconstructs, self._schedule_share

        # Each block's weights of its cross-entropy and its diffusion term.
        in_bound = (
            torch.stack([reconstructs / RECONSTRUCTION_SHARE, diffuses / (1 - RECONSTRUCTION_SHARE)], -1) / scored
        )
        weight = self.diffusion_weight if self.progress < self.late_from else self.late_diffusion_weight
        weights = weight * in_bound
        if self.cross_entropy_weight:
            # f′ spreads it evenly over γ: the learned schedule dwells on low noise, where the context hardly matters.
            extra = in_bound[:, 1] * conditional * (1 - shapes_schedule) / (1 - share) * levels.shape_slope.detach()
            weights[:, 0] += self.cross_entropy_weight * extra
        terms, noisy, clean = self._weighted_terms(
            documents, draws, levels, weights, next_token=self.has_autoregressive_mode
        )
        route_gradients(
            levels,
            diffusion=diffuses * conditional * terms.diffusion / tokens,
            weight=reconstructs + diffuses * shapes_schedule / share,
        )

        prior = self.prior() * tokens.sum() / scored
        losses = {
            "ar": clean.total / max(1, len(batch.whole.next_token_targets)),
            "block_diffusion": prior + in_bound[:, 0] @ terms.cross_entropy + in_bound[:, 1] @ terms.diffusion,
        }
        total = losses["ar"] + weight * prior + noisy
        if not self.has_autoregressive_mode:
            del losses["ar"]  # a sum over no targets
        if self.cross_entropy_weight:
            losses["cross_entropy"] = extra @ terms.cross_entropy
        if self.susreg.weight and not self.freeze_geometry:
            part = batch.part_of(self.susreg.directions)
            losses["susreg"] = self.susreg.statistic(self._regularised(), batch.generator("susreg"), part)
            total = total + self.susreg.weight * losses["susreg"]
        return {name: loss.float() for name, loss in {"loss": total, **losses}.items()}

    def _regularised(self) -> Tensor:
        """The rows of E that SUSReg acts on."""
        table = self.denoiser.geometry.table()
        if self.susreg.tokens == "all":
            return table
        if self._used_tokens is None:
            pieces = self.data.train_documents() if self.data.train is not None else [self.data.val_documents()]
            counts = sum((piece.count_supervised(len(table)) for piece in pieces), torch.tensor(0))
            self._used_tokens = counts.nonzero()[:, 0]
        return table[upload(self._used_tokens, table.device)]

    @property
    def _schedule_share(self) -> float:
        return SCHEDULE_SHARE if self.cross_entropy_weight else 1.0

    def _draw(self, batch: Batch, blocks: Blocks) -> tuple[Draws, Tensor]:
        """This share's draws, in which t = 0 stands for reconstruction, and which blocks may train the schedule."""
        mine, own = self.own_blocks(batch, blocks)
        generator = batch.generator("blocks")
        # One stratified number decides the branch, and then the time.
        uniform = stratified_uniform(len(blocks), generator)[mine]
        t = ((uniform - RECONSTRUCTION_SHARE) / (1 - RECONSTRUCTION_SHARE)).clamp(min=0)
        dropout, side = torch.rand(2, len(blocks), generator=generator)[:, mine]
        conditional = dropout >= self.prefix_dropout
        by_document = torch.rand(len(batch.whole.lengths), generator=generator)[blocks.document[mine]]
        noise = normal_by_document(batch, blocks.document[mine], (self.block_size, self.latent_size), "latents")
        draws = Draws(own, t, noise, conditional, self_conditioned=conditional & (by_document < self.self_conditioning))
        return draws, side < self._schedule_share

    def measures(self, batch: Batch) -> dict[str, Fraction]:
        """Every block takes both branches, and the fill is left out."""
        blocks, documents = self.cut(batch.whole).for_likelihood(), batch.local
        mine, own = self.own_blocks(batch, blocks)
        t = stratified_uniform(len(blocks), batch.generator("blocks"))[mine]
        noise = normal_by_document(batch, blocks.document[mine], (2, self.block_size, self.latent_size), "latents")
        twice = own[torch.arange(len(own)).repeat_interleave(2)]
        draws = self.likelihood_draws(
            twice, torch.stack([torch.zeros_like(t), t], dim=1).flatten(), noise.flatten(0, 1)
        )
        terms, next_token = self.terms(documents, draws, next_token=self.has_autoregressive_mode)
        count = int(own.scored_count.sum())
        parts = {
            "prior": self.prior() * count,
            "reconstruction": terms.cross_entropy[0::2].sum(),
            "diffusion": terms.diffusion[1::2].sum(),
        }
        return {
            "bound": (sum(parts.values()), count),
            **{name: (total, count) for name, total in parts.items()},
            **({"ar_loss": (next_token.sum(), len(next_token))} if self.has_autoregressive_mode else {}),
        }

    def derived_measures(self, measures: dict[str, float]) -> dict[str, float]:
        return {
            "perplexity_bound": perplexity(measures["bound"]),
            **({"ar_perplexity": perplexity(measures["ar_loss"])} if self.has_autoregressive_mode else {}),
            "susreg": float(self.susreg.statistic(self._regularised(), seeded_generator("susreg"))),
            **describe_geometry(self.denoiser.geometry, self.token_use()),
        }

    def parameter_groups(self) -> list[dict[str, Any]]:
        inputs = [p for name, p in self.denoiser.named_parameters() if name.startswith("from_")]
        geometry = self.denoiser.geometry.parameters()
        return [
            *self.optimizer.groups("backbone", self.backbone.parameters()),
            *self.optimizer.groups("inputs", inputs, learning_rate=self.input_learning_rate),
            *self.optimizer.groups("head", self.denoiser.head.parameters(), learning_rate=self.head_learning_rate),
            *self.optimizer.groups("geometry", geometry, learning_rate=self.geometry_learning_rate, decay=False),
        ]

    def as_export(self) -> Export:
        self.require_next_token_head("an export")
        return causal_export(
            self.sampler,
            "The autoregressive mode of a Sigma model. The denoiser is left out, so it decodes one token at a time.",
        )

    def stepper(self, sampler: Sampler) -> Stepper:
        self._check_decodable(sampler)
        if type(sampler) is Sampler:
            return NextTokenStepper(self.backbone, sampler)
        stepper = DiffusionStepper
        if isinstance(sampler, SpeculativeSampler):
            stepper, sampler = OnePassStepper if sampler.one_pass else SpeculativeStepper, sampler.as_diffusion()
            sampler = replace(sampler, solver=Renoise()) if self.distilled_steps else sampler
        if not isinstance(sampler, DiffusionSampler):
            raise UserError(f"Sigma cannot decode with a {type(sampler).__name__}.")
        if self.distilled_steps and stepper is DiffusionStepper:
            self._warn_unless_as_distilled(sampler)
        if sampler.guide_against == "no_prefix":
            self.warn_of_untrained_guidance(sampler.guidance, self.prefix_dropout)
        sampler = replace(sampler, self_conditioning=sampler.self_conditioning and self.takes_own_estimate)
        return stepper(self.backbone, sampler, self.denoiser, self.block_size)

    def _check_decodable(self, sampler: Sampler) -> None:
        if type(sampler) is Sampler or isinstance(sampler, SpeculativeSampler):
            self.require_next_token_head(f"a {type(sampler).__name__}")

    def _warn_unless_as_distilled(self, sampler: DiffusionSampler) -> None:
        native = {"solver": Renoise(), "steps": self.distilled_steps, "guidance": 1, "score_temperature": 1}
        if others := [f"{name} {value}" for name, value in native.items() if getattr(sampler, name) != value]:
            log.warning(f"This model was distilled for {', '.join(others)}, which the sampler does not have.")
