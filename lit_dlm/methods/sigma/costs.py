"""What Sigma's training costs, and the parts of that which its student shares."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_dlm.costs.method import Costs
from lit_dlm.costs.work import Weights, Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.methods.shared.blocks import Answers
from lit_dlm.methods.sigma.denoiser import FREQUENCIES
from lit_dlm.methods.sigma.inherited import given_or_stored, inherit
from lit_dlm.methods.sigma.schedule import UNITS
from lit_dlm.methods.sigma.susreg import CHUNK_TENSORS, NODES


class Noisy(NamedTuple):
    """One copy of every block."""

    rows: int
    scored: int
    own_pairs: int  # of a query and a key within a block
    prefix_pairs: int


class ContinuousCosts(Costs):
    def resolve(self, stored: Mapping[str, Any]) -> None:
        name = "has_autoregressive_mode"
        self.settings.has_autoregressive_mode = given_or_stored(name, getattr(self.settings, name, None), stored)

    def next_token_targets(self, documents: Documents) -> int:
        return len(documents.next_token_targets) if self.settings.has_autoregressive_mode else 0

    def noisy(self, documents: Documents) -> Noisy:
        size = self.settings.block_size
        blocks = Answers.find(documents, stop_token_ids=()).blocks(size, from_answer_start=True)
        rows = size * len(blocks)
        return Noisy(rows, int(blocks.scored_count.sum()), size * rows, size * int(blocks.start.sum()))

    def geometry_size(self) -> int:
        return self.backbone.vocab_size * self.settings.latent_size + 3 * UNITS + 2

    def projections_size(self) -> int:
        """The ways into the noisy stream, and its head."""
        return self.backbone.width * (self._input_features + self.backbone.vocab_size)

    def inputs(self, rows: float, *, trained: bool) -> Work:
        flops = 2 * rows * self._input_features * self.backbone.width * (3 if trained else 1)
        return Work(flops, fp32_flops=flops)

    def means(self, rows: float, *, gradient: bool, trained: bool = False) -> Work:
        """The head, the output prior and the expected embedding."""
        head = self.logits(
            rows,
            self.backbone.width,
            gradient=gradient,
            trained=trained,
            tensors=5 if gradient else 3,
            kernel_tensors=1.5,
        )
        return head + self.by_table(rows, 2 + gradient * (4 if trained else 1))

    def by_table(self, rows: float, matmuls: int) -> Work:
        """Matmuls between the vocabulary and the latent's few dimensions."""
        flops = matmuls * 2 * rows * self.settings.latent_size * self.backbone.vocab_size
        return Work(flops, fp32_flops=flops)

    @property
    def _input_features(self) -> int:
        return 2 * self.settings.latent_size + 2 * FREQUENCIES


class SigmaCosts(ContinuousCosts):
    counts = ("block_size", "latent_size")

    def resolve(self, stored: Mapping[str, Any]) -> None:
        super().resolve(stored)
        own = self.settings
        own.block_size, own.latent_size, own.freeze_geometry = inherit(
            stored, own.block_size, own.latent_size, own.freeze_geometry
        )

    def weights(self) -> list[Weights]:
        geometry = Weights(self.geometry_size(), "frozen" if self.settings.freeze_geometry else "trained")
        return [*super().weights(), geometry, Weights(self.projections_size(), "trained")]

    def work(self, documents: Documents, stage: str) -> Work:
        """A pass without gradient for the self-conditioned share, then one over both streams."""
        noisy, targets = self.noisy(documents), self.next_token_targets(documents)
        rows, conditional = len(documents.token_ids) + noisy.rows, 1 - self.settings.prefix_dropout
        pairs = self.causal_pairs(documents) + noisy.own_pairs + conditional * noisy.prefix_pairs
        share = self.settings.self_conditioning
        estimated = share * conditional * noisy.rows
        return (
            self.inputs(estimated, trained=False)
            + self.backbone_pass(share * len(documents.token_ids) + estimated, estimated, share * pairs, gradient=False)
            + self.means(estimated, gradient=False)
            + self.inputs(noisy.rows, trained=True)
            + self.backbone_pass(rows, noisy.rows + targets, pairs)
            + self.means(noisy.scored, gradient=True, trained=True)
            + self.head(targets)
            + self._susreg()
        )

    def _susreg(self) -> Work:
        """Its FLOPs are next to none, but a chunk holds angles, sines, cosines and their gradients."""
        susreg = self.settings.susreg
        if self.settings.freeze_geometry or not susreg.weight:
            return Work()
        angles = susreg.directions * NODES * self.backbone.vocab_size
        return Work(passing_bytes=4 * min(self.logits_per_chunk, CHUNK_TENSORS * angles))
