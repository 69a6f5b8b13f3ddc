"""What Sigma and its student have in common: the denoiser, its bound, and scoring by it."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_dlm.backbone.scaling.fused_loss import Loss
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.errors import require
from lit_dlm.methods.base import Method
from lit_dlm.methods.shared.blocks import Answers, Blocks
from lit_dlm.methods.shared.clean_stream import CachedCleanStream
from lit_dlm.methods.shared.noise import stratified_uniform
from lit_dlm.methods.sigma.bound import Terms, diffusion_term, prior_term
from lit_dlm.methods.sigma.denoiser import Denoiser, evidence
from lit_dlm.methods.sigma.diagnostics import nearest_neighbour_distances
from lit_dlm.methods.sigma.inherited import USUAL, given_or_stored
from lit_dlm.methods.sigma.schedule import Levels, alpha, precise, sigma
from lit_dlm.methods.sigma.streams import Streams, Truth
from lit_dlm.seeds import seeded_generator
from lit_dlm.storage.sources import ModelName
from lit_dlm.training.lightning_internals import has_trainer

log = logging.getLogger(__name__)

NO_HEAD_NOTICE = """\
# A Sigma model without an autoregressive head

transformers opens this folder without complaint, and so may a server. Both then predict the next token with a head
that was not trained for it: the answers and scores are wrong. Open it with `lit_dlm.load`.
"""


class Draws(NamedTuple):
    """M noisy blocks, and all that is random about them."""

    blocks: Blocks
    t: Tensor  # [M]
    noise: Tensor  # [M, B, d]
    conditional: Tensor  # [M] bool: it sees the text before it
    self_conditioned: Tensor  # [M] bool


class ContinuousModel(Method):
    block_size: int
    denoiser: Denoiser
    saved_if_changed = (*Method.saved_if_changed, *USUAL)

    def __init__(
        self,
        backbone: ModelName,
        *,
        has_autoregressive_mode: bool | None = None,
        output_prior: bool | None = None,
        time_conditioning: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            has_autoregressive_mode: Whether it has a next-token head, and trains it. By default true, or as a Sigma
                backbone has it, like the next two.
            output_prior: Add the log-likelihood of the latent under each token to the logits.
            time_conditioning: Give the noisy stream the features of γ.
        """
        super().__init__(backbone, **kwargs)
        stored = self.stored_settings
        require(
            not has_autoregressive_mode or stored.get("has_autoregressive_mode") is not False,
            f"{self.backbone_name} has no autoregressive head, so has_autoregressive_mode cannot be true.",
        )
        self.has_autoregressive_mode = given_or_stored("has_autoregressive_mode", has_autoregressive_mode, stored)
        self.output_prior = given_or_stored("output_prior", output_prior, stored)
        self.time_conditioning = given_or_stored("time_conditioning", time_conditioning, stored)
        if not self.has_autoregressive_mode:
            self.folder_notice = NO_HEAD_NOTICE
            head = self.backbone.transformer.get_output_embeddings()
            if head.weight is not self.backbone.token_embeddings:
                head.requires_grad_(False)

    def settings(self) -> dict[str, Any]:
        # None stands for the backbone's value, so it is the usual one that stored runs leave out.
        settings = super().settings()
        for name, usual in USUAL.items():
            if settings["init_args"].get(name) == usual:
                del settings["init_args"][name]
        return settings

    def new_denoiser(self, latent_size: int, endpoints: tuple[float, float]) -> Denoiser:
        """With the kind of schedule that the stored weights are of."""
        return Denoiser(
            self.backbone.token_embeddings,
            latent_size,
            endpoints,
            bernstein_degree=len(self.stored_weights.get("denoiser.geometry.schedule.increments", ())),
            output_prior=self.output_prior,
            time_conditioning=self.time_conditioning,
        )

    def require_next_token_head(self, purpose: str) -> None:
        require(
            self.has_autoregressive_mode,
            f"This model has no autoregressive head (ar_head), which {purpose} needs: it decodes only by diffusion. "
            "Start from a model that has one.",
        )

    @property
    def takes_own_estimate(self) -> bool:
        """Whether the model was trained with self-conditioning."""
        return False

    def latent_embeddings(self) -> tuple[Tensor, Tensor]:
        """On the host: E as [V, d], and the distances from a sample of its rows to their nearest neighbours.

        In a run, the sample and the neighbours are the validation data's tokens.
        """
        table = self.denoiser.geometry.table().detach().cpu()
        use = self.token_use() if has_trainer(self) else torch.ones(len(table), dtype=torch.int64)
        with torch.autocast("cpu", enabled=False):
            return table, nearest_neighbour_distances(table[use > 0], use[use > 0])

    def token_use(self) -> Tensor:
        """[V] how often each token occurs in the validation data's answers."""
        return self.data.val_documents().count_supervised(self.denoiser.vocab_size)

    def noise_levels(self, t: Tensor) -> Tensor:
        """γ(t), on the host."""
        return self.denoiser.geometry.schedule(t).gamma.detach().cpu()

    def warn_of_untrained_guidance(self, guidance: float, prefix_dropout: float | None) -> None:
        if guidance != 1 and prefix_dropout == 0:
            log.warning(
                "Guidance needs a model that has seen blocks without a prefix. With prefix_dropout 0, only plain text "
                "has such blocks: after training on chat data, set guidance to 1."
            )

    def cut(self, documents: Documents) -> Blocks:
        return Answers.find(documents, self.codec.stop_token_ids).blocks(self.block_size, from_answer_start=True)

    def own_blocks(self, batch: Batch, blocks: Blocks) -> tuple[Tensor, Blocks]:
        """Which of the step's blocks are this share's, and those blocks as they lie in `batch.local`."""
        mine = batch.owns(blocks.document)
        return mine, replace(blocks[mine], document=blocks.document[mine] - batch.share.start)

    def noised(self, truth: Truth, gamma: Tensor, noise: Tensor) -> Tensor:
        """z = α e_x + σ ε, as [M, B, d]. Where a block has no token to score, z is noise alone."""
        signal = self.denoiser.geometry.table()[truth.token_ids] * truth.scored[..., None]
        return alpha(gamma) * signal + sigma(gamma) * noise

    def prior(self) -> Tensor:
        gamma_1 = precise(self.denoiser.geometry.schedule.endpoints[1], self.backbone.device)
        return prior_term(gamma_1, self.denoiser.latent_size)

    def terms(
        self, documents: Documents, draws: Draws, *, next_token: bool = False, cache: CachedCleanStream | None = None
    ) -> tuple[Terms, Tensor]:
        """The bound's terms for each block and, if `next_token`, the clean stream's cross-entropy on each target."""
        levels = self.denoiser.geometry.schedule(draws.t)
        terms, _, clean = self._weighted_terms(documents, draws, levels, None, next_token=next_token, cache=cache)
        return terms, clean.terms

    def _weighted_terms(
        self,
        documents: Documents,
        draws: Draws,
        levels: Levels,
        weights: Tensor | None,
        *,
        next_token: bool,
        cache: CachedCleanStream | None = None,
    ) -> tuple[Terms, Tensor, Loss]:
        """`terms`, and between its two results their sum by `weights` [M, 2], whose gradients are ready."""
        blocks, size = draws.blocks, self.block_size
        chosen = draws.self_conditioned.nonzero()[:, 0]
        # Also when no block is chosen, so that all ranks make the same number of passes.
        first = Streams.of(documents, blocks[chosen], size, next_token=False) if self.takes_own_estimate else None
        streams = Streams.of(documents, blocks, size, conditional=draws.conditional, next_token=next_token)
        targets = documents.token_ids[documents.next_token_targets if next_token else slice(0)]
        truth = Truth.of(documents, blocks, size)
        if weights is not None:  # from those of the diffusion term to those of the squared error
            weights = torch.stack([weights[:, 0], diffusion_term(levels, weights[:, 1])], dim=-1)
        (total, errors), clean = self.launch(
            self._errors, truth, levels.gamma, draws.noise, chosen, first, streams, targets, weights, cache
        )
        return Terms(errors[:, 0], diffusion_term(levels, errors[:, 1]), levels), total, clean

    def _errors(
        self,
        truth: Truth,
        gamma: Tensor,
        noise: Tensor,
        chosen: Tensor,
        first: Streams | None,
        streams: Streams,
        targets: Tensor,
        weights: Tensor | None,
        cache: CachedCleanStream | None,
    ) -> tuple[Loss, Loss]:
        """`Denoiser.errors` summed over each block, and the next-token losses. `first` reads the `chosen` blocks."""
        denoiser, gamma = self.denoiser, gamma[:, None, None]
        z = self.noised(truth, gamma, noise)
        estimate = torch.zeros_like(z)
        if first is not None:
            with torch.no_grad():
                states = first.read(self.backbone, denoiser.inputs(z[chosen], gamma[chosen]), cache).noisy
                estimate[chosen] = denoiser.mean(states, z[chosen], gamma[chosen], head=denoiser.rounded_head()).to(
                    z.dtype
                )
        hidden = streams.read(self.backbone, denoiser.inputs(z, gamma, estimate), cache)
        noisy, seen, token_ids = map(truth.at_scored, (hidden.noisy, evidence(z, gamma), truth.token_ids))
        by_token = None if weights is None else weights[truth.cells // self.block_size]
        total, errors = denoiser.errors(noisy, seen, token_ids, by_token)
        by_cell = z.new_zeros(truth.scored.numel(), 2).index_put((truth.cells,), errors.to(z.dtype))
        clean = self.backbone.weighted_cross_entropy(hidden.next_token, targets, weights=1.0)
        return Loss(total, by_cell.view(-1, self.block_size, 2).sum(1)), clean

    def likelihood_draws(self, blocks: Blocks, t: Tensor, noise: Tensor) -> Draws:
        """As a bound needs them: every block sees its prefix, and gets all the help the model can take."""
        everywhere = torch.ones(len(blocks), dtype=torch.bool)
        return Draws(blocks, t, noise, conditional=everywhere, self_conditioned=everywhere)

    def log_likelihoods(  # type: ignore[override]
        self,
        context: list[int],
        continuations: list[list[int]],
        *,
        draws: int = 128,
        reconstruction_draws: int = 8,
        seed: int = 0,
    ) -> Tensor:
        """−(prior + mean reconstruction + mean diffusion). The n-th block of any continuation gets the same draws."""
        require(min(draws, reconstruction_draws) >= 1, "draws and reconstruction_draws must be at least 1.")
        cache, totals, count = CachedCleanStream(self.backbone), [], reconstruction_draws + draws
        for continuation in continuations:
            document = Documents.of_answer(context, continuation)
            blocks = self.cut(document).for_likelihood()
            total = self.prior() * len(continuation)
            cache.keep(len(context))
            for index in range(len(blocks)):
                generator = seeded_generator(seed, "score", index)
                t = torch.cat([torch.zeros(reconstruction_draws), stratified_uniform(draws, generator)])
                noise = torch.randn(count, self.block_size, self.denoiser.latent_size, generator=generator)
                parts = []
                for chunk in torch.arange(count).split(max(1, CachedCleanStream.tokens_per_pass // self.block_size)):
                    copies = self.likelihood_draws(blocks[torch.full_like(chunk, index)], t[chunk], noise[chunk])
                    parts.append(torch.stack(self.terms(document, copies, cache=cache)[0][:2]))
                cross_entropy, diffusion = torch.cat(parts, dim=1)
                total = total + cross_entropy[:reconstruction_draws].mean() + diffusion[reconstruction_draws:].mean()
            totals.append(-total)
        return torch.stack(totals)


def normal_by_document(batch: Batch, document: Tensor, shape: tuple[int, ...], purpose: str) -> Tensor:
    """[len(document), *shape], for `document` in rising order. A share need not draw the other shares' noise."""
    owners, counts = document.unique_consecutive(return_counts=True)
    draws = [
        torch.randn(count, *shape, generator=batch.generator(purpose, owner))
        for owner, count in zip(owners.tolist(), counts.tolist(), strict=True)
    ]
    return torch.cat(draws) if draws else torch.empty(0, *shape)
