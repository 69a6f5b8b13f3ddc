"""What distilling a student costs."""

from collections.abc import Mapping
from typing import Any

from lit_dlm.costs.work import Weights, Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.errors import require
from lit_dlm.methods.sigma.costs import ContinuousCosts
from lit_dlm.methods.sigma.inherited import is_sigma


class StudentCosts(ContinuousCosts):
    counts = ("steps", "fine_steps", "nodes", "head_size", "block_size")
    freezes_backbone = True

    def resolve(self, stored: Mapping[str, Any]) -> None:
        super().resolve(stored)
        own = self.settings
        require(is_sigma(stored), "PDDStudent's backbone must be a SigmaContinuous: name its run or its config.")
        require(
            own.fine_steps % own.steps == 0, f"fine_steps ({own.fine_steps}) must be a multiple of steps ({own.steps})."
        )
        own.block_size, own.latent_size = own.block_size or stored["block_size"], stored["latent_size"]

    def weights(self) -> list[Weights]:
        own = self.settings
        heads = own.fine_steps * (self._head_matrices + own.head_size + 2 * own.latent_size)
        denoiser = self.geometry_size() + self.projections_size()
        return [*super().weights(), Weights(denoiser, "frozen"), Weights(heads, "trained")]

    def work(self, documents: Documents, stage: str) -> Work:
        """The student reads two copies of each block. The teacher reads one for each node and branch, and a readout."""
        own, noisy, targets = self.settings, self.noisy(documents), self.next_token_targets(documents)
        nodes = min(own.nodes, own.fine_steps // own.steps)
        asked = nodes * (1 if own.guidance == 1 else 2)

        def reading(copies: int, with_prefix: int, *, gradient: bool) -> Work:
            rows = copies * noisy.rows
            pairs = self.causal_pairs(documents) + copies * noisy.own_pairs + with_prefix * noisy.prefix_pairs
            passed = self.backbone_pass(len(documents.token_ids) + rows, rows + targets, pairs, gradient=gradient)
            # Inputs and outputs of both passes stay until the losses are known.
            return self.inputs(rows, trained=False) + passed + Work(saved_bytes=2 * 4 * rows * self.backbone.width)

        kept_logits = 4 * noisy.rows * self.backbone.vocab_size / self.ranks_per_sequence
        return (
            reading(2, 2, gradient=True)
            + self.means(noisy.rows, gradient=True)
            + Work(saved_bytes=kept_logits)
            + self._heads(noisy.rows)
            + reading(asked + 1, nodes + 1, gradient=False)
            + self.means(asked * noisy.rows, gradient=False)
            + self._divergence(noisy.scored)
            + self.by_table(noisy.scored, 2)
            + self._divergence(targets)
        )

    def _heads(self, rows: int) -> Work:
        """A block needs its own segment's heads. A GPU runs them all."""
        own = self.settings
        every = 3 * 2 * rows * own.fine_steps * self._head_matrices
        saved = 4 * rows * (2 * own.fine_steps * own.head_size + own.steps * self.backbone.width)
        return Work(every / own.steps, every - every / own.steps, every, saved_bytes=saved)

    def _divergence(self, rows: int) -> Work:
        width = self.backbone.width
        return self.logits(rows, width, trained=False, tensors=6) + self.teacher_logits(rows, width)

    @property
    def _head_matrices(self) -> int:
        return self.settings.head_size * (self.backbone.width + 2 * self.settings.latent_size)
